import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.cli import make_app
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.sampling.samplers import SAMPLERS
from tests.support.paths import edit_json

QUICK = ("--steps", 2, "--provider", "cpu")


def test_with_no_export_the_demo_draws_and_says_so(cli):
    status, out, err = cli("generate", "Draw a dog", "--steps", 2, "--seed", 1)
    assert (status, Path(out.strip())) == (0, Path("samples/draw-a-dog-1.png"))
    assert "demo" in err and "ortdiffusion export sd15" in err and "Provider:" in err


def test_the_newest_export_is_taken_and_named(cli):
    shutil.copytree(DEMO_FOLDER, "models/mine")
    assert "Model: mine" in cli("generate", "a dog", *QUICK)[2]
    assert [line.split()[0] for line in cli("models")[1].splitlines()[1:3]] == ["mine", "demo"]


@pytest.mark.parametrize("prompt", ["../../x [/bold] :dog: con", "", "犬" * 500])
def test_new_files_never_overwrite_and_stay_in_their_folder(cli, prompt):
    paths = [Path(cli("generate", prompt, "--seed", 1, *QUICK)[1].strip()) for _ in range(2)]
    assert sorted(Path("samples").iterdir()) == sorted(paths)


def test_json_and_count(cli):
    status, out, _ = cli(
        "generate", "a dog", "--json", "--count", 2, "--seed", 5, "-o", "out", *QUICK
    )
    summary = json.loads(out)
    assert (status, summary["seeds"], summary["request"]["steps"]) == (0, [5, 6], 2)
    assert sorted(map(Path, summary["images"])) == sorted(Path("out").iterdir())


@pytest.mark.parametrize(
    ("name", "kind"), [("a/b.png", "PNG"), ("b.JPG", "JPEG"), ("b.webp", "WEBP")]
)
def test_an_output_file_is_written_exactly_there(cli, name, kind):
    assert cli("generate", "a dog", "-o", name, *QUICK)[0] == 0
    with Image.open(name) as image:
        assert image.format == kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "x", "-m", "dmeo"], "Did you mean 'demo'"),
        (["generate", "x", "-m", "demo", "--sampler", "ddmi"], "Did you mean 'ddim'"),
        (["generate", "x", "-m", "demo", "--provider", "cdua"], "Did you mean 'cuda'"),
        (["generate", "x", "--guidance", "nan"], "guidance"),
        (["generate", "x", "-o", "file/x.png"], "Can't write"),
        (["generate", "x", "-o", "file"], "Can't write"),
        (["generate", "x", "-o", "x.gif"], ".png"),
        (["generate", "x", "-o", "x.png", "--count", "2"], "Give -o a folder"),
        (["export", "sd15", "--precision", "fp61"], "fp16"),
        (["info", "[red]"], "[red]"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, message):
    Path("file").touch()
    status, out, err = cli(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, _, err = cli("export", "sd15")
    assert status == 2 and "[export]" in err


@pytest.mark.parametrize(("raised", "expected"), [(KeyboardInterrupt, 130), (RuntimeError, 1)])
def test_other_endings_have_no_traceback(cli, monkeypatch, raised, expected):
    def fail(*arguments):
        raise raised

    monkeypatch.setattr(Pipeline, "stream", fail)
    status, _, err = cli("generate", "a dog")
    assert status == expected and "Traceback" not in err
    if raised is RuntimeError:
        with pytest.raises(RuntimeError):
            cli("generate", "a dog", "--debug")


def test_info_lists_subjects_and_verifies(cli, demo_copy):
    status, out, _ = cli("info", "demo", "--verify")
    assert status == 0 and "dog, cat" in out and "relative error" in out
    data = demo_copy / "unet" / "model.onnx.data"
    data.write_bytes(data.read_bytes()[::-1])
    assert cli("info", demo_copy)[0] == 0
    assert "has changed" in cli("info", demo_copy, "--verify")[2]


def test_help_names_every_sampler_and_imports_nothing_heavy(cli):
    words = "".join(cli("generate", "--help")[1].split())  # a line may end at a hyphen
    assert all(name in words for name in SAMPLERS)
    script = "import sys, ortdiffusion.cli; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_pipeline_loads_without_the_slow_libraries_that_few_runs_need():
    script = "from ortdiffusion import Pipeline; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "numpy" in loaded and not {"ml_dtypes", "chardet"} & set(loaded)


@pytest.mark.parametrize("command", ["generate", "batch", "serve", "export", "compare"])
def test_help_shows_every_option_in_a_group_of_readable_size(cli, command):
    groups = re.findall(r"^[A-Z].*:\n((?:  .*\n)+)", cli(command, "--help")[1], re.MULTILINE)
    sizes = [len(re.findall(r"^  \S", group, re.MULTILINE)) for group in groups]
    assert len(sizes) >= 3 and max(sizes) <= 12
    assert (
        sum(sizes) == len(typer.main.get_command(make_app()).commands[command].params) + 1
    )  # --help


def test_a_models_text_cannot_steer_the_terminal(cli, demo_copy):
    edit_json(demo_copy / "ortdiffusion.json", description="\x1b[2Jcafé\nSource")
    assert "\\x1b[2Jcafé\\nSource" in cli("info", demo_copy)[1]
