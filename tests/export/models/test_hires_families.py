"""--hires and --outpaint on every family, and --hires with add-ons and a refiner."""

from functools import partial
from itertools import groupby

import diffusers
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from ortdiffusion import Pipeline, Request
from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError
from ortdiffusion.runtime.generation.inputs import open_add_ons
from ortdiffusion.runtime.upscaling import resized_latents, upscaled
from tests.support import (
    controlnets,
    flux,
    flux2,
    ip_adapters,
    oracle,
    qwen_image,
    upscalers,
    z_controlnets,
)
from tests.support.hires import assert_as_by_hand
from tests.support.paths import DEMO_SOURCE
from tests.support.pictures import mask_of, photo
from tests.support.runs import watch_loaded

QUICK = {"slim": False, "validate": "none"}
FP32 = {"precision": "fp32"}
SMALL = {"seed": 3, "steps": 4, "width": 64, "height": 32}
# With the options that other tests export them with.
FAMILIES = {
    "sdxl": ("sdxl", {}),
    "inpainting": ("inpaint", {}),
    "z-image": ("z-image", FP32),
    "flux": (flux.write_kontext, FP32 | QUICK),
    "flux2": (flux2.write, FP32 | QUICK),
    "qwen-image": (qwen_image.write, FP32 | {"slim": False}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def pipe(request, small, exported):
    source, options = FAMILIES[request.param]
    with Pipeline(exported(small(source), **options), provider="cpu") as pipeline:
        yield pipeline


def test_hires_on_each_family(pipe):
    is_klein = pipe.info.family == "flux2"
    options = SMALL | {"reference": photo(64, 64) if is_klein else None}
    lanczos = assert_as_by_hand(pipe, "a dog", {"hires": 2}, **options)
    latent = pipe.generate("a dog", hires=2, upscaler="latent", **options)
    assert latent.image.size == (128, 64) and latent.image != lanczos.image


def test_outpainting_and_padding_on_each_family(pipe):
    picture = photo(50, 45, mode="RGBA" if pipe.info.family == "qwen-image" else "RGB")
    result = pipe.generate("a dog", image=picture, outpaint="33,0,16,20", seed=1, steps=2)
    assert result.image.size == (99, 65) and result.image.crop((33, 0, 83, 45)) == picture
    assert result.request.strength == (1 if pipe._model.manifest.kind == "inpainting" else 0.8)
    assert np.asarray(result.image)[:, :20, :3].std(1).mean() > 2  # it started as stripes
    mask = mask_of(picture.size, (20, 20, 40, 30))
    result = pipe.generate("a dog", image=picture, mask=mask, mask_padding=4, **SMALL)
    changed = (np.asarray(result.image) != np.asarray(picture)).any(2)
    assert np.array_equal(changed, np.asarray(mask) > 0)


def test_enlarged_latents_match_diffusers_img2img_from_torchs_bilinear(demo):
    options = SMALL | {"sampler": "euler-a"}
    result = demo.generate("a dog", hires=1.5, upscaler="latent", **options)
    first = torch.from_numpy(demo.generate("a dog", **options).latents)
    stock = oracle.cached(DEMO_SOURCE)
    scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(stock.scheduler.config)
    stock = diffusers.StableDiffusionImg2ImgPipeline(**stock.components | {"scheduler": scheduler})

    def call(mode):
        image = interpolate(first, (6, 12), mode=mode)
        return oracle.arguments(result.request) | {"image": image, "strength": 0.7}

    oracle.assert_matches(result, stock, call("bilinear"))
    assert oracle.distance(result, stock, call("bicubic"))[0] > 1e-3


def test_flux2s_latents_are_enlarged_as_its_vae_sees_them(klein):
    with Pipeline(klein, provider="cpu") as pipe:
        model = pipe._model
        latents = torch.randn(1, *model.latent_shape(Size(64, 32)))
        ours = resized_latents(model, latents.numpy(), Size(96, 48))
    stock = diffusers.Flux2KleinPipeline
    large = interpolate(stock._unpatchify_latents(latents), (6, 12), mode="bilinear")
    assert np.allclose(ours, stock._patchify_latents(large), atol=1e-5)


def test_an_upscalers_result_is_resized_to_the_target(small, exported):
    folder = exported(small(upscalers.write_compact))
    with Pipeline("demo", provider="cpu", low_memory=True) as pipe:
        hires, enlarge = (
            {"hires": 1.5, "upscaler": folder},
            partial(upscaled, *open_add_ons(pipe._model, Request("", upscaler=folder))["upscaler"]),
        )
        result = assert_as_by_hand(pipe, "a dog", hires, enlarge, count=2, **SMALL)
        runs = watch_loaded(pipe)
        assert pipe.generate(result.request).images == result.images
    assert [each for each, _ in groupby(part.parent for part, _ in runs)].count(folder) == 1


def test_a_controlnet_and_an_ip_adapter_act_on_both_passes(small, exported):
    control = {"controlnet": exported(small(controlnets.write)), "control_end": 0.5}
    control["control_image"] = controlnets.hint(size=(128, 64))
    control["ip_adapter"] = exported(small(ip_adapters.write) / "sd15.bin", **QUICK)
    with Pipeline(exported(small("sd15"), **QUICK), provider="cpu") as pipe:
        assert_as_by_hand(pipe, "a dog", {"hires": 2}, ip_image=photo(40, 40), **control, **SMALL)


def test_z_images_controlnet_acts_on_both_passes_and_outpaints(small, exported):
    base, net = small(z_controlnets.write_base), small(z_controlnets.writer("2.1"))
    control = {"controlnet": exported(net, **FP32, **QUICK), "seed": 3, "steps": 2}
    control["control_image"] = controlnets.hint(size=(64, 32))
    with Pipeline(exported(base, **FP32, **QUICK), provider="cpu") as pipe:
        assert_as_by_hand(pipe, "a dog", {"hires": 2}, **control)
        options = {"image": photo(32, 32), "outpaint": "32,0,0,0", "mask_padding": 8, "width": 32}
        assert pipe.generate("a dog", **control, **options).image.size == (64, 32)


def test_a_refiner_finishes_both_passes(small, exported):
    base, refiner = exported(small("sdxl")), exported(small("refiner"))
    with Pipeline(base, refiner=refiner, provider="cpu") as pipe:
        result = assert_as_by_hand(pipe, "a dog", {"hires": 2}, **SMALL | {"steps": 6})
        assert result.refiner == refiner.name
        with pytest.raises(InputError, match=r"in the hires pass\. Use a higher `hires_strength`"):
            pipe.stream("a dog", hires=2, steps=10, hires_strength=0.1)


def test_a_static_export_is_refused_and_warns_of_scaling_down(small, exported, caplog):
    folder = exported(small("sd15"), static=True, width=72, height=56, **QUICK)
    with Pipeline(folder, provider="cpu") as pipe:
        with pytest.raises(InputError, match="Export without --static"):
            pipe.stream("a dog", hires=2)
        assert pipe.stream("a dog", hires=0, image=photo(90, 70)).drawn_size == (72, 56)
    assert "from 90 x 70 to 72 x 56. An export without --static" in caplog.text
