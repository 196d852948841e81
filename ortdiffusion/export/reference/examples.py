"""The prompts, sizes and inputs that an export is measured and validated on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.vae import Vae, mean_latents
from ortdiffusion.export.plan import Plan
from ortdiffusion.manifest import VAE_ENCODER, Recipe, StaticSizes

_PHOTOS = Path(__file__).with_name("photos")
_COPY_SIDE = 64
_GROUND = (200, 200, 205)
_DARK_LEVELS = [round(120 * (level / 255) ** 2.5) for level in range(256)]


class Picture(NamedTuple):
    photo: str
    # "plain" is a small subject on a flat ground, where a group norm's peaks are highest. "busy" is
    # all fine detail in strong contrast, where rounding costs the most.
    style: Literal["photo", "dark", "plain", "busy", "lines"]

    def draw(self, width: int, height: int) -> Image.Image:
        with Image.open(_PHOTOS / f"{self.photo}.jpg") as file:
            image = ImageOps.fit(file, (width, height))
        if self.style == "dark":
            return image.point(_DARK_LEVELS * 3)
        if self.style == "plain":
            ground = Image.new("RGB", image.size, _GROUND)
            ground.paste(image.reduce(3), (width // 2, height // 4))
            return ground
        if self.style == "busy":
            copy = np.asarray(ImageOps.equalize(ImageOps.fit(image, (_COPY_SIDE, _COPY_SIDE))))
            rows, columns = (np.arange(side) % _COPY_SIDE for side in (height, width))
            return Image.fromarray(copy[rows][:, columns])
        if self.style == "lines":
            shapes = image.convert("L").filter(ImageFilter.GaussianBlur(width / 64))
            outlines = ImageOps.posterize(shapes, 2).filter(ImageFilter.FIND_EDGES)
            return outlines.point(lambda level: 255 * (level == 0)).convert("RGB")
        return image


MEASURED = (
    Picture("coffee", "busy"),
    Picture("coffee", "plain"),
    Picture("coffee", "photo"),
    Picture("rocket", "dark"),
    Picture("rocket", "lines"),
)
HELD_OUT = (
    Picture("cat", "plain"),
    Picture("cat", "busy"),
    Picture("cat", "photo"),
    Picture("cat", "dark"),
    Picture("cat", "lines"),
)
MEASURED_SIDE = 128  # in pixels. The scales that it gives leave room for any size.


def as_pixels(pictures: Sequence[Picture], width: int, height: int, channels: int) -> Array:
    """Return [pictures, channels, height, width], from -1 to 1. A fourth channel is opaque."""
    images = [each.draw(width, height).convert("RGBA"[:channels]) for each in pictures]
    return np.ascontiguousarray(np.array(images, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1)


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
            inputs[name] = network.reference.made_up_input(name, shape, rng)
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
        return {"latent_sample": mean_latents(encoder, vae, torch.from_numpy(pixels)).numpy()}


def tiled(values: Array, shape: Sequence[int]) -> Array:
    """Cut or repeat the values to this shape."""
    if not shape:
        return np.asarray(values.flat[0])
    places = np.ix_(*(np.arange(n) % have for n, have in zip(shape, values.shape, strict=True)))
    # In another layout, torch's group norm is far less exact.
    return np.ascontiguousarray(values[places])
