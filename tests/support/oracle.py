"""Stock diffusers, loaded by `from_pretrained`, and what it means to match it."""

import functools
import inspect
import math

import diffusers
import numpy as np
import torch

from ortdiffusion.arrays import Size
from ortdiffusion.export.sources.scheduler import read_scheduler
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.models.stable_diffusion import SD
from ortdiffusion.runtime.sampling.diffusers_configs import SAMPLER_OF
from ortdiffusion.runtime.sampling.noise import Noise
from ortdiffusion.runtime.sampling.samplers import PREDICTIONS, SAMPLERS, signal_scale
from ortdiffusion.runtime.sampling.schedules import make_schedule
from tests.support.measures import psnr, relative_error

SHAPE = (1, 4, 6, 6)  # of the latents, where schedulers are compared around a made-up network


def load(folder, **modules):
    index = diffusers.DiffusionPipeline.load_config(folder)
    if "unet" in index and "XL" not in index["_class_name"]:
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


def distance(result, pipeline, call=None):
    """The relative error of the final latents, and the image's PSNR."""
    latents, image = draw(pipeline, call or arguments(result.request))
    assert np.asarray(image).std() > 5, "a flat picture would match too easily"
    if latents.ndim == 3:  # tokens, row by row
        _, channels, height, _ = result.latents.shape
        side = math.isqrt(latents.shape[2] // channels)
        patches = torch.from_numpy(latents).mT.unflatten(2, (height // side, -1))
        latents = torch.pixel_shuffle(patches, side).numpy()
    return relative_error(result.latents, latents), psnr(result.image, image)


def assert_matches(result, pipeline, call=None):
    error, likeness = distance(result, pipeline, call)
    assert error <= 1e-4
    assert likeness >= 70


def flow_times(folder, size, steps):
    """The times of an export's steps, which diffusers' flow-matching scheduler calls sigmas."""
    recipe, convention = Manifest.read(folder).recipe, SAMPLERS["euler"].convention
    latents = Size(*size).divided(recipe.latents.downscale)
    schedule = make_schedule(recipe.training, convention, "trailing", steps, latents)
    return [level.timestep / 1000 for level in schedule.levels[:-1]]


def predict(x, timestep):
    return (0.8 * x + 0.3 * np.sin(x + timestep / 200)).astype(np.float32)


def denoiser(network, schedule):
    prediction = PREDICTIONS[schedule.training.prediction]

    def denoise(x, level):
        output = network(x * prediction.input_scale(level.sigma), level.timestep)
        return prediction.clean(x, level.sigma, output)

    return denoise


def stock_steps(config, steps, scheduler=None):
    if scheduler is None:
        scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
        scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(3)
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    extra = {"generator": generator} if takes_generator else {}
    x = torch.randn(SHAPE, generator=generator) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        output = predict(scheduler.scale_model_input(x, timestep).numpy(), float(timestep))
        x = scheduler.step(torch.from_numpy(output), timestep, x, **extra).prev_sample
        yield x.numpy()


def our_steps(config, sampler, steps, name=None):
    choice = read_scheduler(config)
    assert choice.sampler == sampler or sampler not in (*SAMPLER_OF.values(), "dpmpp-2m-sde")
    run, convention = SAMPLERS[sampler]
    name = name or convention.default_schedule(choice.training, choice.curve)
    schedule = make_schedule(choice.training, convention, name, steps, Size(6, 6), SD.ays_sigmas)
    noise = Noise(3, SHAPE)
    walk = run(
        denoiser(predict, schedule),
        noise() * schedule.noise_scale,
        schedule,
        noise,
    )
    for (x, _), level in zip(walk, schedule.levels[1:], strict=True):
        assert x.dtype == np.float32
        yield x if convention.grid == "euler" else x * signal_scale(level.sigma)
