"""The published VAEs inside small models: tiles, previews, and the check of their family."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.vae import quick_preview
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE
from tests.support.pictures import as_pixels
from tests.support.published_vaes import FAMILIES, decibels, photograph, vae_folder

pytestmark = pytest.mark.study

SOURCES = {"sd": "sd15", "sdxl": "sdxl"}
QUICK = {"precision": "fp32", "provider": "cpu", "validate": "none", "slim": False}


@pytest.fixture(params=FAMILIES)
def folder(request, small, exported):
    return exported(small(SOURCES[request.param]), vae=vae_folder(request.param), **QUICK)


def test_tiles_give_the_whole_images_colours(folder, monkeypatch):
    model, pixels = Pipeline(folder, provider="cpu")._model, as_pixels(photograph("grey", 512, 160))
    widths = []
    model.pool.observer = lambda path, inputs: widths.extend(
        values.shape[3] for name, values in inputs.items() if name == "latent_sample"
    )
    latents = vae.encode(model, pixels).mean
    whole = vae.decode(model, latents)
    assert widths == [64]
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "0.5")
    error, tiled = (
        relative_error(vae.encode(model, pixels).mean, latents),
        vae.decode(model, latents),
    )
    assert len(widths) > 3 and max(widths[1:]) <= 24
    moved = 127.5 * np.abs(tiled - whole)[..., 200:].max()
    print(f"grey moves {moved:.3f} levels, {decibels(tiled, whole):.0f} dB, latents {error:.1e}")
    assert moved <= 2 and decibels(tiled, whole) >= 40 and error < 0.01


def colour_kept(preview, image):
    """The slope of the preview's chroma against the image's, so that a wrong hue counts as none."""
    preview, image = (
        np.asarray(each.reduce(8).convert("YCbCr"), float)[..., 1:] - 128
        for each in (preview, image)
    )
    return (preview * image).sum() / (image**2).sum()


def test_quick_previews_keep_their_colour(folder):
    model = Pipeline(folder, provider="cpu")._model
    images = [photograph(name, 192, 192) for name in ("astronaut", "motorcycle_left", "ihc")]
    latents = [vae.encode(model, as_pixels(image)).mean for image in images]
    kept = list(map(colour_kept, (quick_preview(model, each) for each in latents), images))
    print(f"{folder.name}: previews keep {np.round(kept, 2)} of the colour")
    assert 0.7 <= min(kept) <= max(kept) < 1.3


@pytest.mark.parametrize(
    ("model", "family", "file"),
    [
        ("sdxl", "sd", ""),
        ("deep-sdxl", "sd", "diffusion_pytorch_model.safetensors"),
        ("deep-sd", "sdxl", "sdxl_vae.safetensors"),
    ],
)
def test_the_other_familys_is_refused_though_no_config_says_so(small, model, family, file):
    source = Path(shutil.copytree(small(model), "source"))
    if file:  # which takes the config of the VAE that it replaces
        own = vae_folder(next(each for each in FAMILIES if each != family))
        shutil.copyfile(own / "config.json", source / "vae" / "config.json")
    with pytest.raises(ModelError, match=rf"VAE of the {family} family \(it decodes.*such as stab"):
        export_model(source, "out", vae=vae_folder(family) / file, **QUICK)


def test_it_is_refused_as_a_part_of_an_export_and_for_a_model_with_its_own_latents(small):
    export_model(small("sdxl"), "out", **QUICK)
    with pytest.raises(ModelError, match="VAE of the sd family"):
        export_model(vae_folder("sd"), "out", only="vae_decoder", force=True, **QUICK)
    with pytest.raises(ModelError, match="doesn't decode the latents of this model's own VAE"):
        export_model(DEMO_SOURCE, "demo", vae=vae_folder("sd"), **QUICK)


def test_a_single_file_exports_alone():
    file = vae_folder("sdxl") / "sdxl_vae.safetensors"
    folder = export_model(file, only="vae_decoder", provider="cpu", slim=False)
    assert Manifest.read(folder).validation.graph_errors["vae_decoder"] < 1e-4
