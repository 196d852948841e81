"""A UNet's ControlNet against diffusers, with every other feature."""

import pytest

from ortdiffusion import Pipeline
from tests.support import controlnets, oracle
from tests.support.controlnets import hint

QUICK = {"slim": False, "validate": "none"}
ASKED = {"seed": 3, "steps": 4, "sampler": "ddim"}


@pytest.fixture(scope="module")
def sd(small, exported):
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def sdxl(small, exported):
    with Pipeline(exported(small("sdxl"), **QUICK), provider="cpu") as pipeline:
        yield pipeline


def call(result, **more):
    return oracle.arguments(result.request) | more


def test_one_matches_diffusers(sd, small, exported):
    source = small(controlnets.write)
    result = sd.generate(
        "a dog", seed=3, controlnet=f"{exported(source)}:0.8", control_image=hint()
    )
    assert result.image.size == hint().size
    stock = controlnets.pipeline(small("sd15"), source)
    oracle.assert_matches(
        result, stock, call(result, image=hint(), controlnet_conditioning_scale=0.8)
    )
    assert oracle.distance(result, stock, call(result, image=hint()))[0] > 1e-2


def test_sdxls_matches_diffusers(sdxl, small, exported):
    source = small(controlnets.write_sdxl)
    result = sdxl.generate("a dog", seed=3, controlnet=exported(source), control_image=hint())
    stock = controlnets.pipeline(small("sdxl"), source)
    oracle.assert_matches(result, stock, call(result, image=hint()))


def test_a_union_matches_diffusers(sdxl, small, exported):
    source = small(controlnets.write_union)
    control = {"controlnet": (exported(source), 0.7), "control_image": hint()}
    result = sdxl.generate("a dog", seed=3, control_mode="Line Art", **control)
    stock = controlnets.pipeline(small("sdxl"), source)
    given = call(result, control_image=hint(), controlnet_conditioning_scale=0.7)
    oracle.assert_matches(result, stock, given | {"control_mode": 3})
    assert oracle.distance(result, stock, call(result, **given | {"control_mode": 1}))[0] > 1e-2
