"""Damaged exports, odd places and a machine that runs out."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import OrtDiffusionError, Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.paths import SUNSET, read_json, snapshot, write_json
from tests.support.processes import full_disk, linux_only, run_with_little_memory

pytestmark = pytest.mark.slow

QUICK = ("--steps", 1, "--seed", 1, "--provider", "cpu", "--width", 64, "--height", 64)
FILES = ("unet/stage.deep.onnx", "unet/model.onnx.data", "tokenizer/tokenizer.json")


def assert_one_line(outcome, status, words):
    assert outcome[0] == status and len(outcome[2].splitlines()) == 1
    assert words in outcome[2] and "--debug" not in outcome[2]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["cut", "swapped", "missing"])
def test_a_damaged_file_is_named_on_every_load(cli, demo_copy, name, fault):
    path = demo_copy / name
    if fault == "missing":
        path.unlink()
    else:
        other = demo_copy / "vae_decoder" / "model.onnx"
        path.write_bytes(path.read_bytes()[:-1] if fault == "cut" else other.read_bytes())
    assert_one_line(cli("generate", "a dog", "-m", demo_copy, *QUICK), 2, str(path))


@pytest.mark.parametrize("name", FILES)
def test_damage_of_the_same_size_is_found_by_verify(cli, demo_copy, name):
    (path := demo_copy / name).write_bytes(b"\xff" * path.stat().st_size)
    assert_one_line(cli("info", demo_copy, "--verify"), 2, f"{path} has changed")
    status, _, messages = cli("generate", "a dog", "-m", demo_copy, *QUICK)
    assert status and "--debug" not in messages


def edits(value, path=()):
    """Each place in a manifest that generation reads, with values of the right type."""
    if isinstance(value, dict):
        for key in value.keys() - {"files", "validation", "vae_encoder", "weight_bytes"}:
            yield from edits(value[key], (*path, key))
    odd = {int: (0, -1, 10**9), float: (0.0, -1.0), str: ("",), list: ([],), dict: ({},)}
    for replacement in (not value,) if isinstance(value, bool) else odd.get(type(value), ()):
        yield path, replacement
    yield path, None


def test_no_edit_of_the_manifest_gives_a_raw_error(demo_copy):
    original, outcomes, sessions = read_json(demo_copy / "ortdiffusion.json"), set(), {}
    for path, value in sorted(edits(original), key=str):
        if path[:1] not in (("recipe",), ("parts",), ("providers",), ("family",)):
            continue
        edited = owner = copy.deepcopy(original)
        for key in path[:-1]:
            owner = owner[key]
        owner[path[-1]] = value
        write_json(demo_copy / "ortdiffusion.json", edited)
        try:
            pipe = Pipeline(demo_copy, provider="cpu", low_memory=False)
            pipe._pool._sessions = sessions  # loading is most of the time
            pipe.generate("a dog", steps=1, width=16, height=16)
            outcomes.add("drawn")
        except OrtDiffusionError:
            outcomes.add("refused")
        except Exception as error:
            outcomes.add(f"{path} = {value}: {error!r}")
    assert outcomes == {"drawn", "refused"}


@pytest.mark.parametrize("name", ["/etc/passwd", "C:\\x", "unet/../../x", "..\\x", ""])
def test_a_manifest_cannot_point_outside(cli, demo_copy, name):
    manifest = read_json(demo_copy / "ortdiffusion.json")
    manifest["parts"]["text_encoder"]["tokenization"]["folder"] = name
    write_json(demo_copy / "ortdiffusion.json", manifest)
    assert_one_line(cli("generate", "a dog", "-m", demo_copy, *QUICK), 2, "points outside")


@linux_only
def test_a_read_only_folder_through_links_with_odd_names(cli, demo_copy):
    assert cli("generate", "a dog", "-m", "demo", "--lora", SUNSET, "-o", "a.png", *QUICK)[0] == 0
    folder = demo_copy.rename("ein Modell é 模型")
    Path("link ü").symlink_to(folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    flags = ("-m", "link ü", "--lora", SUNSET, "-o", "Bilder für dich/犬.png", *QUICK)
    assert cli("generate", "a dog", *flags)[0] == 0
    assert Image.open("Bilder für dich/犬.png").tobytes() == Image.open("a.png").tobytes()
    assert before == {path: path.stat().st_mtime_ns for path in before}
    for path in before:
        path.chmod(0o755)


@linux_only
def test_a_linked_data_file_gets_its_own_remedy(cli, demo_copy):
    data = demo_copy / "unet" / "model.onnx.data"
    data.symlink_to(data.rename("elsewhere").absolute())
    assert_one_line(cli("generate", "a dog", "-m", demo_copy, *QUICK), 2, "link the folder")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_terminal_that_is_not_utf8(demo_copy, encoding):
    folder = demo_copy.rename("模型")
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    for arguments in (
        ("generate", "a café 犬", "-m", folder, "--json", *QUICK),
        ("info", "samples/a-café-犬-1.png"),
    ):
        command = [sys.executable, "-m", "ortdiffusion", *map(str, arguments)]
        output = subprocess.check_output(command, env=environment).decode(encoding)
        assert "\\u72ac" in output
        if "--json" in arguments:
            assert json.loads(output)["request"]["prompt"] == "a café 犬"


@linux_only
@pytest.mark.parametrize("output", ["a.png", "folder/"])
def test_a_full_disk_while_saving_keeps_the_old_image(cli, output):
    Path("a.png").write_text("old")
    with full_disk(after=2000):
        outcome = cli("generate", "a dog", "-m", "demo", "-o", output, *QUICK)
    assert_one_line(outcome, 1, "Make room")
    assert snapshot(Path()) == {Path("a.png"): b"old"}


@pytest.mark.parametrize("output", ["a.png", "folder/"])
def test_a_kill_while_saving_leaves_no_half_image(output):
    Path("a.png").write_text("old")
    script = (
        "import os, ortdiffusion.cli; os.fsync = lambda _: os._exit(9); ortdiffusion.cli.main()"
    )
    arguments = ("generate", "a dog", "-m", "demo", "-o", output, *map(str, QUICK))
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 9
    assert [path.read_text() for path in Path().rglob("*.png")] == ["old"]


@linux_only
def test_running_out_of_memory_is_explained_and_survived():
    printed = run_with_little_memory(
        """
attempt(lambda: pipe.generate("a dog", steps=1, width=8192, height=8192))
print(pipe.generate("a dog", steps=1, width=64, height=64).image.size)
"""
    )
    assert printed[0].startswith("OutOfMemoryError: There isn't enough memory")
    assert printed[1] == "(64, 64)"


@linux_only
def test_past_each_limit_the_refusal_needs_no_memory():
    Image.new("1", (12_000, 12_000)).save("huge.png")
    for name, size in (("huge.safetensors", 5e9), ("huge.txt", 3e8)):
        with Path(name).open("wb") as file:
            file.truncate(int(size))
    printed = run_with_little_memory(
        """
from ortdiffusion.batch import run_batch
for prompt in ("a" * 100_001, "(" * 50 + "a" + ")" * 50, "a BREAK " * 201, "<lora:a>" * 65):
    attempt(lambda: pipe.generate(prompt))
for options in (
    {"width": 8200}, {"steps": 501}, {"count": 1001}, {"count": 16, "width": 8192, "height": 8192},
    {"image": "huge.png"}, {"lora": "huge.safetensors"}, {"embedding": "huge.safetensors"},
):
    attempt(lambda: pipe.generate("a dog", **options))
attempt(lambda: run_batch("huge.txt", "out", "demo"))
"""
    )
    assert len(printed) == 12 and all(line.startswith("InputError") for line in printed)


def test_a_cut_or_limited_download_is_finished_by_the_next_try(hub, cli):
    hub.repositories["someone/demo"] = DEMO_FOLDER
    command = ("generate", "a dog", "-m", "someone/demo", *QUICK)
    hub.refusals = 10**6
    status, _, messages = cli(*command)
    assert status == 1 and "limiting requests" in messages
    hub.refusals, hub.cut_always = 0, {"unet/model.onnx.data"}
    status, _, messages = cli(*command)
    assert status == 1 and "run the same command again" in messages
    hub.refusals, hub.cut_always, before = 2, set(), len(hub.downloads)
    assert cli(*command)[0] == 0
    assert len(hub.downloads) - before < len(Manifest.read(DEMO_FOLDER).files)
