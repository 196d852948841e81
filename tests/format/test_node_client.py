"""examples/node/draw.js, which follows docs/format.md, against our own images."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.measures import psnr
from tests.support.paths import FIXTURES, ROOT, read_json, write_json

CLIENT = ROOT / "examples" / "node"
SIZE = {"width": 80, "height": 48}
# On random weights another prompt can score 45 dB, so these are held to the bar of "matches".
MATCHES = 70


@pytest.fixture(scope="module")
def client():
    if not (shutil.which("node") and (CLIENT / "node_modules").is_dir()):
        absent = pytest.fail if os.environ.get("ORTDIFFUSION_REQUIRE_NODE") else pytest.skip
        absent("needs Node.js, and `make node-client`")

    def run(*arguments):
        command = ["node", CLIENT / "draw.js", *arguments]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True)

    return run


def likeness(client, folder, prompt, **options):
    """The PSNR between the client's image and ours, from the same noise."""
    recipe = read_json(Path(folder, "ortdiffusion.json"))["recipe"]
    space, size = recipe["latents"], recipe["defaults"] | options
    shape = (
        1,
        space["channels"],
        *(size[side] // space["downscale"] for side in ("height", "width")),
    )
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    noise.astype("<f4").tofile("noise.bin")
    flags = (f"--{name}={value}" for name, value in options.items())
    done = client(folder, prompt, "--noise", "noise.bin", "-o", "node.png", *flags)
    assert done.returncode == 0, done.stderr
    with Pipeline(folder, provider="cpu") as pipe:
        ours = pipe.generate(prompt, latents=noise, sampler="euler", **options).image
    assert np.asarray(ours).std() > 5, "a flat picture would match too easily"
    return psnr(Image.open("node.png").convert("RGB"), ours)


def test_it_draws_the_demos_dog(client):
    assert likeness(client, DEMO_FOLDER, "Draw a dog") >= 50


@pytest.mark.parametrize(
    ("spacing", "options"),
    [("trailing", {"steps": 16, "guidance": 0.5}), (None, {"steps": 5, "negative": "a cat"})],
)
def test_halves_between_timesteps_and_a_scale_for_each_channel(client, demo_copy, spacing, options):
    manifest = read_json(demo_copy / "ortdiffusion.json")
    manifest["recipe"]["training"]["spacing"] = spacing
    manifest["recipe"]["latents"] |= {"scale": [0.5, 0.6, 0.7, 0.8], "shift": [0.1, 0, -0.2, 0.3]}
    write_json(demo_copy / "ortdiffusion.json", manifest)
    assert likeness(client, demo_copy, "An OWL,  on blue", **SIZE, **options) >= MATCHES


@pytest.mark.parametrize("options", [{}, {"negative": ""}])
def test_sdxl(client, small, exported, options):
    folder = exported(small("sdxl"))
    assert likeness(client, folder, "a dog! on blue", steps=4, **SIZE, **options) >= MATCHES


@pytest.mark.parametrize("last_time", [None, 0.1])
def test_z_image_with_a_dynamic_shift(client, last_time):
    with tarfile.open(FIXTURES / "format-2.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = Path("models/format-2")
    manifest = read_json(folder / "ortdiffusion.json")
    manifest["recipe"]["training"]["last_time"] = last_time
    write_json(folder / "ortdiffusion.json", manifest)
    assert likeness(client, folder, "一只狗, a dog", steps=4, guidance=2, **SIZE) >= MATCHES


def test_a_static_z_image_and_a_prompt_that_is_too_long(client, z_image, exported):
    options = {"precision": "fp32", "target": "portable", "slim": False, "validate": "none"}
    folder = exported(z_image, static=True, sequence_length=64, **SIZE, **options)
    assert likeness(client, folder, "a dog", steps=3, guidance=1, negative="cat " * 70) >= MATCHES


def test_without_a_file_the_noise_is_fresh_and_bad_input_is_refused(client):
    for name in ("a.png", "b.png"):
        assert client(DEMO_FOLDER, "a dog", "--steps=2", "-o", name).returncode == 0
    assert psnr(Image.open("a.png"), Image.open("b.png")) < 50
    for flag, message in (("--noise=a.png", "1024 float32"), ("--width=100", "multiples of 8")):
        done = client(DEMO_FOLDER, "a dog", flag)
        assert done.returncode == 2 and message in done.stderr
    assert not Path("image.png").exists()


@pytest.mark.parametrize(("name", "message"), [("format-3", "embeddings"), ("edges", "add-on")])
def test_what_later_formats_added_is_refused(client, name, message):
    for number in (3, 5):
        with tarfile.open(FIXTURES / f"format-{number}.tar.xz") as archive:
            archive.extractall(filter="data")
    done = client(Path("models", name), "a dog")
    assert done.returncode == 2 and message in done.stderr
