"""`generate` keeps its finished images, and no command overwrites its own input."""

import json
import os
import signal
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import files
from ortdiffusion.cli import images
from ortdiffusion.errors import GenerationError, InputError
from ortdiffusion.runtime.generation import loop

TINY = ("--provider", "cpu", "--size", "32x32", "--steps", 2)
FIVE = ("generate", "a dog", *TINY, "--seed", 7, "--count", 5)


def on_call(monkeypatch, module, name, number, act):
    """Have `act` happen as the function is called for that time."""
    function, calls = getattr(module, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            act()
        return function(*arguments)

    monkeypatch.setattr(module, name, counted)


@pytest.mark.parametrize("more", [(), ("--low-memory",), ("--hires", 2, "--upscaler", "latent")])
def test_an_error_keeps_the_finished_images_and_says_how_to_go_on(cli, monkeypatch, more):
    def fail():
        raise GenerationError("The decoder broke.")

    whole = cli(*FIVE, *more, "-o", "whole/")[1].split()
    on_call(monkeypatch, loop, "_decode", 3, fail)
    status, out, err = cli(*FIVE, *more)
    assert status == 1 and "decoder broke" in err and len(out.split()) == 2
    assert "Saved 2 of 5 images. For the rest, give --seed 9 --count 3." in err
    paths = out.split() + cli(*FIVE, *more, "--seed", 9, "--count", 3)[1].split()
    assert [Path(p).read_bytes() for p in paths] == [Path(p).read_bytes() for p in whole]


def test_ctrl_c_while_an_image_is_written_keeps_that_one_too(cli, monkeypatch):
    usual = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a job in the background has none
    on_call(monkeypatch, images, "save_as_new_png", 2, lambda: signal.raise_signal(signal.SIGINT))
    try:
        status, out, _ = cli(*FIVE, "--json")
    finally:
        signal.signal(signal.SIGINT, usual)
    summary = json.loads(out)
    assert (status, summary["seeds"]) == (130, [7, 8])
    assert sorted(Path("samples").iterdir()) == list(map(Path, summary["images"]))


def test_a_preview_in_the_output_file_gives_way_to_the_image(cli):
    assert cli("generate", "a dog", *TINY, "--preview", "a.png", "-o", "a.png")[0] == 0
    assert "a dog" in cli("info", "a.png")[1]


@pytest.mark.parametrize("output", ["in.png", "folder/../in.png", "linked/in.png"])
@pytest.mark.parametrize(
    "command",
    [
        ("upscale", "in.png"),
        ("generate", "--from", "in.png"),
        ("generate", "a", "--image", "other.png", "--mask", "in.png"),
        ("generate", "a", "--reference", "other.png", "--reference", "in.png"),
        ("generate", "a", "--controlnet", "demo-canny", "--control-image", "in.png"),
        ("generate", "a", "--ip-adapter", "style", "--ip-image", "in.png"),
    ],
)
def test_the_output_may_not_be_an_input(cli, demo, command, output):
    Path("folder").mkdir()
    Path("linked").symlink_to(".")
    before = demo.generate("a", steps=1, width=32, height=32).save("in.png").read_bytes()
    Image.new("RGB", (32, 32)).save("other.png")
    status, _, err = cli(*command, "-o", output)
    assert status == 2 and "which is an input" in err
    assert Path("in.png").read_bytes() == before


def test_a_folder_that_denies_new_files_is_tried_once(monkeypatch):
    tries = []

    def deny(path, *arguments, **keywords):
        tries.append(path)
        raise PermissionError(13, "Access is denied")

    files.check_writable(Path("new/folder"))
    assert not list(Path().iterdir())
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Access is denied"):
        patch.setattr(os, "open", deny)
        files.check_writable(Path("new/folder"))
    assert len(tries) == 1 and Path(tries[0]).match(files.PARTIAL_FILES)
