"""`export`, then `generate "Draw a dog" --steps 20`, on a full-size SD 1.5 as people have it."""

import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.memory import measure, report
from ortdiffusion.manifest import Manifest
from tests.support.paths import ROOT, edit_json
from tests.support.single_files import in_one_file, published_shapes

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module")
def sources(model_configs, checkpoint_keys, tmp_path_factory):
    """The arguments for a folder with DreamShaper 8's scheduler, and for a single file."""
    root = tmp_path_factory.mktemp("sources")
    configs, folder, file = model_configs / "sd15", root / "deis", root / "sd15.safetensors"
    build = [sys.executable, "-m", "tests.support.checkpoints", configs, folder]
    subprocess.run(build, check=True, cwd=ROOT)
    scheduler = diffusers.DEISMultistepScheduler.from_pretrained(folder / "scheduler")
    scheduler.save_pretrained(folder / "scheduler")
    edit_json(folder / "model_index.json", scheduler=["diffusers", type(scheduler).__name__])
    tensors = in_one_file("sd1", folder)
    tensors["cond_stage_model.transformer.text_model.embeddings.position_ids"] = torch.arange(77)[
        None
    ]
    shapes = {name: list(values.shape) for name, values in tensors.items()}
    assert shapes == published_shapes(checkpoint_keys, "sd15")
    save_file({name: values.half() for name, values in tensors.items()}, file)
    del tensors
    yield {"folder": [folder], "file": [file, "--config", configs]}
    shutil.rmtree(root)


def export_and_draw(prefix, *arguments):
    draw = ("generate", "Draw a dog", "--steps", 20, "-o", "dog.png")
    for command in (("export", *arguments), draw):
        print("\nortdiffusion", *command)
        report(measure([*prefix, sys.executable, "-m", "ortdiffusion", *map(str, command)]))
    (folder,) = Path("models").iterdir()
    manifest = Manifest.read(folder)
    shutil.rmtree(folder)
    with Image.open("dog.png") as image:
        assert image.size == (512, 512)
        return manifest, np.asarray(image)


@pytest.mark.parametrize("kind", ["folder", "file"])
def test_in_int8_on_the_cpu(sources, kind):
    manifest, pixels = export_and_draw([], *sources[kind], "--precision", "int8")
    assert manifest.parts["unet"].int8_share > 0.6
    assert manifest.validation.image.psnr >= 30 and pixels.std() > 5


def test_qdq_exports_in_the_memory_that_int8_takes(sources):
    peaks = {}
    for target in ("ort", "portable"):
        options = ("-o", target, "--precision", "int8", "--target", target)
        command = [sys.executable, "-m", "ortdiffusion", "export", *sources["folder"], *options]
        report(stages := measure(list(map(str, command))))
        peaks[target] = max(usage.private_gb for usage in stages.values())
        manifest = Manifest.read(Path(target))
        shutil.rmtree(target)
    assert manifest.parts["unet"].int8_share > 0.5 and manifest.validation.image.psnr >= 30
    assert peaks["portable"] <= 1.05 * peaks["ort"]  # peaks are sampled, and vary by that much


@pytest.mark.parametrize(("kind", "target"), [("folder", "ort"), ("file", "cuda")])
def test_in_fp16_in_the_cuda_dry_run(sources, kind, target):
    """It computes nothing, so the export can't be validated there, and the picture is blank."""
    dry_run = [sys.executable, ROOT / "tests" / "cuda" / "dry_run.py"]
    options = ("--provider", "cuda", "--target", target, "--validate", "none")
    manifest, _ = export_and_draw(dry_run, *sources[kind], *options)
    assert manifest.precision == "fp16" and "cuda" in manifest.providers
