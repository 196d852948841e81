"""The published architectures with random weights, through the command line: `make test-full`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks.memory import measure, report
from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.model import Stages
from tests.support import flux, flux2, qwen_image
from tests.support.checkpoints import write_network
from tests.support.graphs import session
from tests.support.measures import relative_error
from tests.support.paths import ROOT, read_json
from tests.support.single_files import published_shapes, write_hollow

pytestmark = pytest.mark.full_size


@pytest.fixture(autouse=True)
def delete_afterwards(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def run(*arguments):
    print("\nortdiffusion", *arguments)
    stages = measure([sys.executable, "-m", "ortdiffusion", *map(str, arguments)])
    report(stages)
    return stages


def export(configs, *arguments):
    source = Path("source", configs.name).absolute()
    build = [sys.executable, "-m", "tests.support.checkpoints", configs, source]
    subprocess.run(build, check=True, cwd=ROOT)
    return export_and_delete(source, *arguments)


def export_and_delete(source, *arguments):
    stages = run("export", source, "--provider", "cpu", *arguments)
    shutil.rmtree(source)
    return stages


def export_exactly(configs):
    stages = export(configs, "--precision", "fp32")
    validation = Manifest.read(Path("models", configs.name)).validation
    assert max(validation.graph_errors.values()) <= 1e-4
    assert validation.image.latent_error <= 1e-4
    return stages


def generate(side, *arguments):
    stages = run(
        "generate", "Draw a dog", "--seed", 1, "--provider", "cpu", "-o", "out.png", *arguments
    )
    with Image.open("out.png") as image:
        assert image.size == (side, side)
        assert np.asarray(image).std() > 5
    return stages["start"]


def test_sd15(model_configs):
    assert export_exactly(model_configs / "sd15")["write"].private_gb < 2.5
    generate(512, "--steps", 2)

    # Two graphs of 3.4 GB: past what one protobuf holds, and stored once.
    unet = Path("models/sd15/unet/model.onnx")
    assert run("merge", unet, unet, "-o", "merged.onnx")["start"].private_gb < 2.5
    assert (
        2**31
        < Path("merged.onnx.data").stat().st_size
        < 1.01 * unet.with_suffix(".onnx.data").stat().st_size
    )
    onnx.checker.check_model("merged.onnx")
    inputs = {"sample": np.ones((1, 4, 8, 8), np.float32), "timestep": np.float32([500])}
    inputs["encoder_hidden_states"] = np.ones((1, 77, 768), np.float32)
    (merged,) = session("merged.onnx").run(None, inputs | {"use_first": np.array(False)})
    np.testing.assert_allclose(merged, session(unet).run(None, inputs)[0], atol=1e-3)


def test_one_int8_call_is_within_4_percent(model_configs):
    source = Path("source").absolute()
    build = [sys.executable, "-m", "tests.support.checkpoints", model_configs / "sd15", source]
    subprocess.run(build, check=True, cwd=ROOT)
    options = ("--provider", "cpu", "--validate", "none")
    run("export", source, "-o", "fp32", "--precision", "fp32", *options)
    assert (
        run("export", source, "-o", "int8", "--precision", "int8", *options)["write"].private_gb
        < 2.5
    )
    assert_int8_is_near(Path("int8"), Path("fp32"))
    assert generate(512, "-m", "int8", "--steps", 2).resident_gb < 3


def assert_int8_is_near(*folders):
    """On a prompt, noise and timesteps that calibration never saw."""
    sample = np.random.default_rng(1).standard_normal((2, 4, 64, 64), np.float32)
    outputs = []
    for folder in folders:
        with Pipeline(folder, provider="cpu") as pipe:
            tokenizer = pipe._model.tokenizer("text_encoder")
            ids = np.int32([tokenizer(text)[0] for text in ("an astronaut on a horse", "")])
            states = pipe._model.run("text_encoder", {"input_ids": ids})["last_hidden_state"]
            call = Stages(pipe._model, "unet", {"encoder_hidden_states": states})
            outputs.append(
                call({"sample": sample, "timestep": np.float32([850, 120])})["out_sample"]
            )
    errors = list(map(relative_error, *outputs))
    print(f"int8 against fp32: {errors[0]:.2%} and {errors[1]:.2%}")
    assert max(errors) <= 0.04


def test_a_single_file_streams(model_configs, checkpoint_keys):
    file = write_hollow(Path("sdxl.safetensors"), published_shapes(checkpoint_keys, "sdxl"))
    options = ("--config", model_configs / "sdxl", "--provider", "cpu", "--validate", "none")
    assert max(usage.private_gb for usage in run("export", file, *options).values()) < 3


def test_sdxl_with_its_refiner(model_configs):
    for name in ("sdxl", "sdxl-refiner"):
        stages = export_exactly(model_configs / name)
        assert stages["write"].private_gb < 3
        assert stages["validate"].private_gb < 12
    arguments = ("--refiner", "sdxl-refiner", "--refiner-start", 0.6, "--steps", 2)
    assert generate(1024, *arguments).private_gb < 22


def test_z_image_as_int4(model_configs):
    stages = export(model_configs / "z-image-turbo", "--precision", "int4")
    assert stages["write"].private_gb < 4
    assert stages["validate"].private_gb < 8
    size = ("--width", 512, "--height", 512, "--steps", 2)
    assert generate(512, *size, "--low-memory").resident_gb < 8


def test_z_images_int8_transformer_validates(model_configs):
    stages = export(model_configs / "z-image-turbo", "--precision", "int8", "--only", "transformer")
    assert stages["write"].private_gb < 4


@pytest.mark.parametrize(
    ("family", "precision"), [(flux2, "int8"), (qwen_image, "int4"), (flux, "int4")]
)
def test_the_newer_families_fit_in_8_gb(model_configs, family, precision):
    source = family.write_full_size(model_configs, Path("source").absolute())
    assert export_and_delete(source, "--precision", precision)["write"].private_gb < 4
    size = ("--width", 512, "--height", 512, "--steps", 2)
    assert generate(512, *size, "--low-memory").resident_gb < 8


def test_2048_decodes_in_under_6_gb(model_configs, small, monkeypatch):
    # The real VAE behind a small denoiser, which has no attention at full resolution.
    source = shutil.copytree(small("sdxl"), "source")
    write_network(Path(source, "vae"), read_json(model_configs / "sdxl" / "vae" / "config.json"))
    run("export", source, "--provider", "cpu", "--validate", "none")
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "6")  # with more, it keeps more maps, for speed
    assert generate(2048, "--width", 2048, "--height", 2048, "--steps", 1).resident_gb < 6
