"""Other programs' images of FLUX and Qwen-Image, which have a second kind of guidance."""

import dataclasses
import json

import pytest
from PIL import Image, PngImagePlugin

from ortdiffusion import Request
from ortdiffusion.interop.programs import read_foreign
from ortdiffusion.manifest import Conditioning, Manifest
from ortdiffusion.runtime.settings import fitted_request
from tests.support.pictures import photo

BASICS = {"steps": 2, "seed": 5, "width": 64, "height": 96, "sampler": "euler"}
FORGE = "a kite\nSteps: 2, Seed: 5, Size: 64x96, Sampler: Euler, Schedule type: Simple"


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def links(**names):
    return {name: [source, 0] for name, source in names.items()}


SAMPLER = {"seed": 5, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
DEV = {
    "unet": node("UNETLoader", unet_name="flux1-dev.safetensors"),
    "clip": node("DualCLIPLoader", type="flux"),
    "text": node("CLIPTextEncode", text="a kite", **links(clip="clip")),
    "flux": node("FluxGuidance", guidance=2.2, **links(conditioning="text")),
    "empty": node("EmptySD3LatentImage", width=64, height=96, batch_size=1),
    "noise": node("RandomNoise", noise_seed=5),
    "select": node("KSamplerSelect", sampler_name="euler"),
    "sigmas": node("BasicScheduler", scheduler="simple", steps=2, denoise=1, **links(model="unet")),
    "guider": node("BasicGuider", **links(model="unet", conditioning="flux")),
    "sample": node(
        "SamplerCustomAdvanced",
        **links(noise="noise", guider="guider", sampler="select", sigmas="sigmas"),
        **links(latent_image="empty"),
    ),
}
KLEIN_EDIT = DEV | {
    "a": node("LoadImage", image="in/a.png"),
    "b": node("LoadImage", image="b.jpg"),
    "scaled": node("ImageScaleToTotalPixels", **links(image="a")),
    "latent a": node("VAEEncode", **links(pixels="scaled")),
    "latent b": node("VAEEncode", **links(pixels="b")),
    "with a": node("ReferenceLatent", **links(conditioning="text", latent="latent a")),
    "with b": node("ReferenceLatent", **links(conditioning="with a", latent="latent b")),
    "zero": node("ConditioningZeroOut", **links(conditioning="text")),
    "guider": node("CFGGuider", cfg=5, **links(model="unet", positive="with b", negative="zero")),
    "sigmas": node("Flux2Scheduler", steps=2, width=64, height=96),
    "empty": node("EmptyFlux2LatentImage", width=64, height=96, batch_size=1),
}
QWEN = {
    "a": node("LoadImage", image="a.png"),
    "text": node(
        "TextEncodeQwenImage21",
        **{"prompt": "a kite", "negative_prompt": "blur", "images.image_1": ["a", 0]},
    ),
    "empty": DEV["empty"],
    "sample": node(
        "KSampler", **SAMPLER, **links(positive="text", latent_image="empty"), negative=["text", 1]
    ),
}


def comfy(graph):
    return {"prompt": json.dumps(graph)}


def forge(settings):
    return {"parameters": f"{FORGE}, {settings}"}


def test_comfyuis_graphs():
    dev, edit, qwen = (read_foreign(comfy(graph)) for graph in (DEV, KLEIN_EDIT, QWEN))
    plain = Request("a kite", guidance=1, schedule="simple", **BASICS)
    assert (dev.request, dev.embedded_guidance, dev.model) == (plain, 2.2, "flux1-dev")
    assert (dev.unhonoured, dev.files) == ({}, {})
    assert edit.request == dataclasses.replace(plain, guidance=5, schedule="linspace")
    assert (edit.embedded_guidance, edit.files) == (None, {"reference": ("a.png", "b.jpg")})
    assert qwen.request == dataclasses.replace(plain, negative="blur")
    assert qwen.files == {"reference": ("a.png",)}
    odd = DEV | {"flux": node("FluxGuidance", **links(guidance="noise", conditioning="text"))}
    assert read_foreign(comfy(odd)).unhonoured == {"guidance": "computed by RandomNoise"}


WITH_INPUT, DISTILLED = Conditioning(guidance_embedding_width=256), Conditioning(is_distilled=True)
SD_CPP = "CFG scale: 1.000000, Guidance: 2.200000, Version: stable-diffusion.cpp"
INVOKE = {"positive_prompt": "a kite", "guidance": 2.2, "cfg_scale": 1}
SWARM = {"sui_image_params": {"prompt": "a kite", "cfgscale": 1, "fluxguidancescale": 2.2}}


@pytest.mark.parametrize(
    ("texts", "conditioning", "guidance", "lost"),
    [
        (comfy(DEV), WITH_INPUT, 2.2, {}),
        (forge("CFG scale: 1, Distilled CFG Scale: 2.2"), WITH_INPUT, 2.2, {}),
        (forge("CFG scale: 3, Distilled CFG Scale: 2.2"), WITH_INPUT, 2.2, {"CFG scale": 3}),
        (forge("CFG scale: 1"), WITH_INPUT, None, {}),
        (forge(SD_CPP), WITH_INPUT, 2.2, {}),
        ({"invokeai_metadata": json.dumps(INVOKE)}, WITH_INPUT, 2.2, {}),
        ({"parameters": json.dumps(SWARM)}, WITH_INPUT, 2.2, {}),
        ({"parameters": '{"prompt": "a kite", "guidance_scale": 2.2}'}, WITH_INPUT, 2.2, {}),
        (comfy(DEV), DISTILLED, None, {"embedded guidance": 2.2}),
        (comfy(KLEIN_EDIT), DISTILLED, None, {"CFG scale": 5}),
        (forge(SD_CPP), DISTILLED, None, {}),
        (comfy(KLEIN_EDIT), Conditioning(), 5, {}),
        (comfy(QWEN), Conditioning(), 1, {}),
    ],
)
def test_each_kind_of_model_gets_its_own_guidance(klein, texts, conditioning, guidance, lost):
    manifest = Manifest.read(klein)
    recipe = dataclasses.replace(manifest.recipe, conditioning=conditioning)
    fitted = fitted_request(read_foreign(texts), dataclasses.replace(manifest, recipe=recipe))
    assert (fitted[0].guidance, fitted[1]) == (guidance, lost)


def test_a_model_with_times_of_its_own_drops_the_schedule(klein):
    manifest = Manifest.read(klein)
    training = dataclasses.replace(manifest.recipe.training, fixed_times=[1.0, 0.5])
    recipe = dataclasses.replace(manifest.recipe, training=training)
    fitted = fitted_request(read_foreign(comfy(QWEN)), dataclasses.replace(manifest, recipe=recipe))
    assert (fitted[0].schedule, fitted[1]) == (None, {"schedule": "simple"})


def test_from_an_edit_in_comfyui(klein, cli):
    info = PngImagePlugin.PngInfo()
    info.add_text("prompt", json.dumps(KLEIN_EDIT))
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    command = ("generate", "--from", "theirs.png", "-m", klein, "--provider", "cpu")
    status, _, err = cli(*command)
    assert status == 0 and "reference 'a.png', 'b.jpg': give it with --reference" in err
    assert "CFG scale: 5" in err
    photo(64, 64).save("a.png")
    status, _, err = cli(*command, "--reference", "a.png", "--guidance", 1)
    assert status == 0 and "--reference" not in err and "CFG" not in err
