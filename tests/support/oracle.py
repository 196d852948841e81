"""Stock diffusers, loaded by `from_pretrained`, and what it means to match it."""

import functools

import diffusers
import numpy as np
import torch

from tests.support.measures import psnr, relative_error


def load(folder, **modules):
    index = diffusers.DiffusionPipeline.load_config(folder)
    if not any(family in index["_class_name"] for family in ("XL", "ZImage")):
        modules |= {"safety_checker": None, "feature_extractor": None}
        modules["requires_safety_checker"] = False
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, **modules)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


cached = functools.cache(load)


def arguments(request):
    return {
        "prompt": request.prompt,
        "negative_prompt": request.negative,
        "num_inference_steps": request.steps,
        "guidance_scale": request.guidance,
        "generator": torch.Generator().manual_seed(request.seed),
        "width": request.width,
        "height": request.height,
    }


def draw(pipeline, call):
    """The final latents and the image."""
    seen = []

    def keep(pipeline, index, timestep, tensors):
        seen.append(tensors["latents"])
        return tensors

    image = pipeline(**call, callback_on_step_end=keep).images[0]
    return seen[-1].numpy(), image


def assert_matches(result, pipeline, call=None):
    latents, image = draw(pipeline, call or arguments(result.request))
    assert np.asarray(image).std() > 5, "a flat picture would match too easily"
    assert relative_error(result.latents, latents) <= 1e-4
    assert psnr(result.image, image) >= 70
