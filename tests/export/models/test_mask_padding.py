"""--mask-padding against diffusers' `padding_mask_crop`."""

import diffusers
import numpy as np
import pytest
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.arrays import Size
from ortdiffusion.runtime.source_image import Region
from tests.support import controlnets, oracle
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE
from tests.support.pictures import mask_of, photo

QUICK = {"slim": False, "validate": "none"}
PICTURE = photo(150, 70)
MASK = mask_of(PICTURE.size, (101, 9, 140, 40))
ASKED = {"seed": 3, "steps": 4, "width": 64, "height": 48, "image": PICTURE, "mask_padding": 7}


def inpainter(source):
    stock = oracle.cached(source)
    name = type(stock).__name__.removesuffix("Pipeline").removesuffix("Inpaint")
    return getattr(diffusers, f"{name}InpaintPipeline")(**stock.components)


def call(result, **more):
    request = result.request
    given = {"image": PICTURE, "mask_image": request.mask, "strength": request.strength}
    return oracle.arguments(request) | given | {"padding_mask_crop": request.mask_padding} | more


def test_the_geometry_is_diffusers_for_any_mask_and_size():
    rng, stock = np.random.default_rng(0), VaeImageProcessor()
    for _ in range(300):
        whole, size = (
            Size(*rng.integers(20, 90, 2).tolist()),
            Size(*(rng.integers(2, 9, 2) * 8).tolist()),
        )
        (left, right), (top, bottom) = (sorted(rng.choice(n + 1, 2, False).tolist()) for n in whole)
        box, padding = (left, top, right, bottom), int(rng.integers(12))
        picture, drawn, mask = photo(*whole), photo(*size, seed=1), mask_of(whole, box)
        region = Region(*box).padded(padding, whole).shaped_like(size, whole)
        assert region == stock.get_crop_region(mask, *size, padding)
        cut = stock.resize(picture.crop(region), size.height, size.width, "fill")
        assert region.cut_from(picture, size) == cut
        pasted = Image.composite(region.pasted_into(picture, drawn), picture, mask)
        assert pasted == stock.apply_overlay(mask, picture, drawn, region)


@pytest.mark.parametrize(
    "options",
    [{}, {"strength": 0.6, "mask_padding": 0}, {"mask": mask_of(PICTURE.size, (9, 9, 140, 40))}],
    ids=["in a corner", "no padding", "wider than can be squared"],
)
def test_the_demo_matches(demo, options):
    result = demo.generate("a dog", **ASKED | {"mask": MASK} | options)
    stock = inpainter(DEMO_SOURCE)
    oracle.assert_matches(result, stock, call(result))
    other = call(result, padding_mask_crop=result.request.mask_padding + 1)
    assert oracle.distance(result, stock, other)[0] > 1e-2


def test_a_blurred_mask_matches(demo):
    result = demo.generate("a dog", mask=MASK, mask_blur=3, **ASKED)
    blurred = VaeImageProcessor.blur(MASK, 3)
    latents, image = oracle.draw(inpainter(DEMO_SOURCE), call(result, mask_image=blurred))
    assert relative_error(result.latents, latents) <= 1e-4
    # Under grey, diffusers rounds the picture to 8 bits twice more as it pastes.
    assert np.abs(np.asarray(result.image, int) - np.asarray(image)).max() <= 2


@pytest.mark.parametrize("name", ["sdxl", "inpaint"])
def test_sdxl_and_an_inpainting_model_match(small, exported, name):
    with Pipeline(exported(small(name)), provider="cpu") as pipe:
        result = pipe.generate("a dog", mask=MASK, **ASKED)
    oracle.assert_matches(result, inpainter(small(name)), call(result))


def test_a_control_image_is_cut_to_the_same_region(small, exported, caplog):
    source, hint = small(controlnets.write), controlnets.hint(size=PICTURE.size)
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipe:
        options = {"controlnet": exported(source), "mask": MASK, **ASKED}
        caplog.clear()
        result = pipe.generate("a dog", control_image=hint, **options)
        doubled = hint.resize((300, 140), Image.Resampling.NEAREST)
        alike = pipe.generate("a dog", control_image=doubled, **options)
    stock = controlnets.pipeline(small("sd15"), source, task="Inpaint")
    given = call(result, control_image=hint, controlnet_conditioning_scale=1.0)
    oracle.assert_matches(result, stock, given)
    assert "stretched" not in caplog.text and relative_error(alike.latents, result.latents) < 0.02
