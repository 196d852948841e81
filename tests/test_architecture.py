"""The rules of docs/development.md that import-linter can't hold."""

import ast
import collections
import re
import traceback

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.format_1 import PARTS
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.providers.selection import onnxruntime
from ortdiffusion.runtime.sampling import samplers
from tests.support.paths import ROOT

PACKAGE = ROOT / "ortdiffusion"
SOURCES = sorted(PACKAGE.rglob("*.py"))
NAME = re.compile(rf"({'|'.join([*PARTS, *FAMILIES])})/?")
# These only translate other people's words to ours, or define a name for looking a part up.
TABLES = {"export/sources/presets.py", "runtime/adapters/keys.py", "manifest.py"}


def uses_of_names(tree, is_table):
    for node in ast.walk(tree):
        is_test = isinstance(node, ast.Compare | ast.MatchValue) or (
            isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("swith")
        )
        for each in ast.walk(node) if is_test else [] if is_table else [node]:
            text = each.value if isinstance(each, ast.Constant) else None
            is_prefix = isinstance(node, ast.Call) and text == "vae"
            if isinstance(text, str) and (NAME.fullmatch(text) or is_prefix):
                yield each.lineno


def test_shared_code_never_tests_a_parts_or_familys_name():
    found = set()
    for path in SOURCES:
        name = path.relative_to(PACKAGE).as_posix()
        if not re.search(r"/families/|/networks/|^format_1\.py", name):
            lines = uses_of_names(ast.parse(path.read_bytes()), name in TABLES)
            found |= {f"{name}:{line}" for line in lines}
    assert sorted(found) == []


def test_no_folder_has_over_15_modules():
    counts = collections.Counter(path.parent for path in SOURCES)
    assert [folder for folder, count in counts.items() if count > 15] == []


@pytest.mark.parametrize("provider", ["cpu", "webgpu"])
def test_at_most_8_frames_lie_between_a_sampler_and_onnx_runtime(provider, request, monkeypatch):
    if provider == "webgpu":
        request.getfixturevalue(provider)
    session, depths = onnxruntime().InferenceSession, []
    name = "run" if provider == "cpu" else "run_with_iobinding"
    run = getattr(session, name)

    def counted(*arguments):
        files = [frame.filename for frame in traceback.extract_stack()[:-1]]
        if samplers.__file__ in files:
            depths.append(len(files) - 1 - files.index(samplers.__file__))
        return run(*arguments)

    with Pipeline("demo", provider=provider) as pipe:
        pipe.generate("a dog", steps=1, width=32, height=32)  # loading may run a probe
        monkeypatch.setattr(session, name, counted)
        for sampler in samplers.SAMPLERS:
            pipe.generate("a dog", steps=2, sampler=sampler, width=32, height=32)
    assert 0 < max(depths) <= 8
