"""The prompts, sizes and inputs that an export is measured and validated on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.pictures import Picture, as_pixels
from ortdiffusion.manifest import VAE_ENCODER, Recipe, StaticSizes

VALIDATION_PROMPT = "Draw a dog"
PROMPTS = (
    "a photo of a dog on a sunlit beach",
    "a city street at night, neon signs, rain",
    "a watercolour portrait of an old woman",
    "a red apple on a white background",
)
QUICK_SIDE, _QUICK_STEPS = 256, 4


def example_request(recipe: Recipe, static: StaticSizes | None, quick: bool) -> dict[str, Any]:
    """Return the model's defaults as a request. A quick one is smaller, if they are large."""
    defaults = recipe.defaults
    width, height, steps = defaults.width, defaults.height, defaults.steps
    if quick and max(width, height) > QUICK_SIDE:
        width = height = QUICK_SIDE
        steps = steps if recipe.training.fixed_times else min(steps, _QUICK_STEPS)
    if static:
        width, height = static.width, static.height
    return {
        "prompt": VALIDATION_PROMPT,
        "seed": 0,
        "steps": steps,
        "guidance": defaults.guidance,
        "width": width,
        "height": height,
    }


def example_inputs(plan: Plan, part: str, real: Tensors, seed: int = 0) -> Tensors:
    """Return the graph's inputs: cut or tiled from `real` where that has them, or else made up."""
    network, rng = plan.contents.networks[part], np.random.default_rng(seed)
    inputs = {}
    for name, dimensions in plan.graph(part, plan.example_sizes(part)).inputs.items():
        shape = [int(dimension) for dimension in dimensions]
        if name in real:
            inputs[name] = tiled(real[name], shape)
        else:
            inputs[name] = network.made_up_input(name, shape, rng)
    return inputs


def picture_inputs(
    plan: Plan, part: str, vae: Module, pictures: Sequence[Picture], size: tuple[int, int]
) -> Tensors:
    """Return the inputs for a half of the VAE: these pictures, or their latents."""
    encoder = plan.contents.networks[VAE_ENCODER]
    assert isinstance(encoder, Vae)
    pixels = as_pixels(pictures, *size, encoder.pixel_channels)
    if part == VAE_ENCODER:
        return {"sample": pixels}
    with torch.no_grad():
        return {"latent_sample": encoder.mean_latents(vae, torch.from_numpy(pixels)).numpy()}


def tiled(values: Array, shape: Sequence[int]) -> Array:
    """Cut or repeat the values to this shape."""
    if not shape:
        return np.asarray(values.flat[0])
    places = np.ix_(*(np.arange(n) % have for n, have in zip(shape, values.shape, strict=True)))
    # In another layout, torch's group norm is far less exact.
    return np.ascontiguousarray(values[places])
