"""The rules of docs/development.md that import-linter can't hold."""

import ast
import re

from ortdiffusion.manifest import IMPLIED_FIELDS
from ortdiffusion.runtime.models import FAMILIES
from tests.support.paths import ROOT

PACKAGE = ROOT / "ortdiffusion"
SOURCES = sorted(PACKAGE.rglob("*.py"))
NAME = re.compile(rf"({'|'.join([*IMPLIED_FIELDS, *FAMILIES])})/?")
# These only translate other people's words to ours, or define a name for looking a part up.
TABLES = {
    "export/networks/text_encoder.py",
    "export/sources/presets.py",
    "runtime/adapters/keys.py",
    "interop/prompts.py",
    "manifest.py",
}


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
        if "/models/" not in name:
            lines = uses_of_names(ast.parse(path.read_bytes()), name in TABLES)
            found |= {f"{name}:{line}" for line in lines}
    assert sorted(found) == []
