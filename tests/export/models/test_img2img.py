"""img2img and inpainting against diffusers' pipelines for them."""

import diffusers
import numpy as np
import pytest
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.measures import psnr, relative_error
from tests.support.paths import DEMO_SOURCE, ROOT

with Image.open(ROOT / "samples" / "gallery" / "demo.png") as gallery:
    PICTURE = gallery.convert("RGB").crop((16, 32, 112, 96))
MASK = Image.new("L", PICTURE.size)
MASK.paste(255, (21, 10, 70, 50))
STOCK = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "dpmpp-2m": ("DPMSolverMultistepScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
}


def assert_matches(pipe, stock, mask, **options):
    result = pipe.generate("a dog", image=PICTURE, mask=mask, seed=1, **{"steps": 6} | options)
    name = type(stock).__name__.removesuffix("Pipeline").removesuffix("Inpaint")
    twin = getattr(diffusers, name + ("InpaintPipeline" if mask else "Img2ImgPipeline"))
    components = dict(stock.components)
    if sampler := options.get("sampler"):
        scheduler, changes = STOCK[sampler]
        make = getattr(diffusers, scheduler).from_config
        components["scheduler"] = make(stock.scheduler.config, **changes)
    call = oracle.arguments(result.request) | {
        "image": PICTURE,
        "strength": result.request.strength,
    }
    latents, image = oracle.draw(twin(**components), call | ({"mask_image": mask} if mask else {}))
    assert relative_error(result.latents, latents) <= 1e-4
    assert psnr(result.image, Image.composite(image, PICTURE, mask) if mask else image) >= 70
    assert np.asarray(image).std() > 5


@pytest.mark.parametrize("mask", [None, MASK], ids=["img2img", "inpainting"])
@pytest.mark.parametrize(
    ("sampler", "strength"),
    [*((name, 0.6) for name in STOCK), ("euler", 1), ("pndm", 0.9), ("pndm", 0.2), ("pndm", 1)],
)
def test_the_demo(demo, sampler, strength, mask):
    assert_matches(demo, oracle.cached(DEMO_SOURCE), mask, sampler=sampler, strength=strength)


@pytest.mark.parametrize("mask", [None, MASK], ids=["img2img", "inpainting"])
def test_sdxl_and_z_image(small, z_image, exported, mask):
    for source, options in ((small("sdxl"), {}), (z_image, {"precision": "fp32"})):
        pipe = Pipeline(exported(source, **options), provider="cpu")
        assert_matches(pipe, oracle.cached(source), mask, strength=0.6)


@pytest.mark.parametrize("options", [{}, {"strength": 0.6, "sampler": "euler-a"}])
def test_a_unet_of_nine_channels(small, exported, options):
    folder = exported(small("inpaint"))
    manifest = Manifest.read(folder)
    assert manifest.kind == "inpainting" and manifest.validation.image.latent_error <= 1e-4
    assert_matches(
        Pipeline(folder, provider="cpu"), oracle.cached(small("inpaint")), MASK, **options
    )


def test_nine_channels_in_int8(small, exported):
    folders = (
        exported(small("inpaint"), precision="int8", validate="none"),
        exported(small("inpaint")),
    )
    options = {"image": PICTURE, "mask": MASK, "seed": 1, "guidance": 1}
    latents = [Pipeline(f, provider="cpu").generate("a dog", **options).latents for f in folders]
    assert 0 < relative_error(*latents) < 0.05
