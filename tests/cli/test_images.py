"""`--from`, `info IMAGE`, `--grid` and `--preview`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin
from safetensors.numpy import save_file

from ortdiffusion import model_info
from ortdiffusion.cli import images
from ortdiffusion.runtime.library import DEMO_FOLDER

CPU = ("--provider", "cpu")


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_from_gives_the_same_pixels_and_flags_override(cli):
    flags = ("--sampler", "Euler a", "--rng", "cuda", "--clip-skip", 2, "--no-weighting", "--fast")
    prompt = "a (cat)\nSteps: 3, Seed: 4, Size: 8x8"
    out = cli("generate", prompt, *flags, "--steps", 10, "--width", 64, "--count", 2, *CPU)[1]
    second = out.split()[1]
    assert cli("generate", "--from", second, "-o", "again.png", *CPU)[0] == 0
    assert np.array_equal(pixels("again.png"), pixels(second))
    assert r"a (cat)\nSteps: 3" in cli("info", second)[1]

    changes = ("a dog", "--steps", 2, "--no-fast", "--sampler", "DPM++ 2M Karras", "--json")
    request = json.loads(cli("generate", "--from", second, *changes, *CPU)[1])["request"]
    kept = {"width": 64, "clip_skip": 2, "weighting": False, "rng": "cuda"}
    changed = {"prompt": "a dog", "steps": 2, "fast": False, "schedule": "karras"}
    assert request == request | kept | changed


def test_a_record_names_only_the_models_that_are_here(cli):
    change(shutil.copytree(DEMO_FOLDER, "elsewhere"), "steps")
    cli("generate", "a dog", "-m", "elsewhere", "--steps", 1, "-o", "a.png", *CPU)
    status, _, err = cli("generate", "--from", "a.png", *CPU)
    assert status == 2 and "made with 'elsewhere'" in err
    assert cli("generate", "--from", "a.png", "-m", "elsewhere", *CPU)[0] == 0
    shutil.copytree("elsewhere", "models/elsewhere")
    assert json.loads(cli("generate", "--from", "a.png", "--json", *CPU)[1])["model"] == "elsewhere"


def change(folder, key):
    """Make it another export, by one of its defaults."""
    manifest = json.loads((path := Path(folder, "ortdiffusion.json")).read_text())
    (manifest["add_on"] if key == "scale" else manifest["recipe"]["defaults"])[key] = 2
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(("name", "key"), [("base", "steps"), ("last", "steps"), ("net", "scale")])
def test_from_knows_each_export_by_its_fingerprint(cli, name, key):
    for copy, source in (("base", "demo"), ("last", "demo"), ("net", "demo-canny")):
        shutil.copytree(DEMO_FOLDER.with_name(source), f"models/{copy}")
    change(f"models/{name}", key)
    ImageOps.expand(Image.new("RGB", (30, 30)), 1, "white").save("edges.png")
    both = ("--control-image", "edges.png", *CPU)
    exports = ("-m", "base", "--refiner", "last", "--controlnet", "net")
    assert cli("generate", "a dog", *exports, "--steps", 5, *both, "-o", "a.png")[0] == 0
    facts = json.loads(cli("info", "a.png", "--json")[1])["fingerprints"]
    assert facts["base"] == model_info("base").fingerprint and len(facts) == 3
    assert facts[name] in cli("info", name)[1] and facts[name] in cli("info", "a.png")[1]
    assert "Warning" not in cli("generate", "--from", "a.png", *both)[2]

    shutil.move(f"models/{name}", "models/kept")
    shutil.copytree(
        DEMO_FOLDER.with_name("demo-canny" if name == "net" else "demo"), f"models/{name}"
    )
    status, _, err = cli("generate", "--from", "a.png", *both)
    assert status == 0 and f"kept is the export that a.png calls '{name}'" in err
    assert "Warning" not in err

    shutil.rmtree("models/kept")
    status, _, err = cli("generate", "--from", "a.png", *both)
    assert status == 0 and err.count("another export") == 1
    assert f"Warning: a.png: It was made with another export named '{name}'" in err


def test_the_web_uis_png(cli, hub):
    info = PngImagePlugin.PngInfo()
    settings = "Steps: 2, Sampler: Euler a, Seed: 3, Size: 64x32, Model: a/b, Tiling size: 2"
    info.add_text("parameters", f"a fox\n{settings}")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    status, out, err = cli("generate", "--from", "theirs.png", *CPU)
    assert (status, pixels(out.strip()).shape) == (0, (32, 64, 3))
    assert "can't be honoured: Tiling size: 2, Model: a/b" in err
    assert "2 (can't be honoured)" in cli("info", "theirs.png")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a prompt"),
        (("a", "--image", "p.png", "--preview", "./p.png"), "--preview would overwrite"),
        (("--from", "no.png"), "no.png"),
        (("a", "--preview", "p.gif"), ".png"),
    ],
)
def test_bad_input(cli, arguments, message):
    Image.new("RGB", (8, 8)).save("p.png")
    status, _, err = cli("generate", *arguments)
    assert status == 2 and message in err


def test_the_grid(cli):
    *singles, grid = cli("generate", "a dog", "--count", 3, "--steps", 1, "--grid", *CPU)[1].split()
    assert grid.endswith("-grid.png") and pixels(grid).shape == (256, 256, 3)
    assert np.array_equal(pixels(grid)[128:, :128], pixels(singles[2]))
    assert max(images.contact_sheet([Image.new("RGB", (5000, 10))] * 4).size) <= 8192


def test_the_preview_follows_the_steps(cli, monkeypatch):
    seen, save = [], images.save_image

    def note(image, path, record=None):
        save(image, path, record)
        if path == Path("now.png"):
            seen.append(pixels(path))

    monkeypatch.setattr(images, "save_image", note)
    flags = ("--steps", 6, "--seed", 1, "--preview", "now.png", "-o", "a.png")
    assert cli("generate", "Draw a dog on blue", *flags, *CPU)[0] == 0
    assert len(seen) == 6 and np.array_equal(seen[-1], pixels("a.png"))
    assert np.corrcoef(seen[-2].ravel(), seen[-1].ravel())[0, 1] > 0.7


def test_from_finds_the_web_uis_embeddings_or_says_which_are_missing(cli):
    info = PngImagePlugin.PngInfo()
    settings = 'Steps: 2, Seed: 3, Size: 32x32, TI hashes: "Blurrish: 0123456789ab"'
    info.add_text("parameters", f"a fox\nNegative prompt: Blurrish\n{settings}")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    repeat = ("generate", "--from", "theirs.png", *CPU, "-o")
    assert "embedding Blurrish: put it in" in cli(*repeat, "words.png")[2]

    vectors = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    save_file({"emb_params": vectors}, "Blurrish.safetensors")
    assert "Warning" not in cli(*repeat, "given.png", "--embedding", "Blurrish.safetensors")[2]
    Path("models/embeddings").mkdir(parents=True)
    shutil.move("Blurrish.safetensors", "models/embeddings")
    assert "Warning" not in cli(*repeat, "found.png")[2]
    assert np.array_equal(pixels("found.png"), pixels("given.png"))
    assert not np.array_equal(pixels("found.png"), pixels("words.png"))
    assert "the web UI" in cli("info", "theirs.png")[1]

    again = ("generate", "--from", "found.png", *CPU)
    assert "Warning" not in cli(*again)[2]
    shutil.rmtree("models/embeddings")
    assert "had the embedding 'blurrish'" in cli(*again)[2]
    assert "Warning" not in cli(*again, "--negative", "dark")[2]
