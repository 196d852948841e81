"""The prompts, sizes and inputs that an export is measured and validated on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers import Module
from ortdiffusion.export.networks.vae import Vae, mean_latents
from ortdiffusion.export.plan import PartPlan, Plan, build_graph, example_sizes
from ortdiffusion.manifest import VAE_ENCODER, Recipe, StaticSizes

Fields: TypeAlias = dict[str, Any]  # of a request
SizedImages: TypeAlias = list[tuple["ExampleImage", tuple[int, int]]]  # with width and height

VALIDATION_PROMPT = "Draw a dog"
PROMPTS = (
    "a photo of a dog on a sunlit beach",
    "a city street at night, neon signs, rain",
    "a watercolour portrait of an old woman",
    "a red apple on a white background",
)
QUICK_SIDE = 256
MEASURED_SIDE = 128  # in pixels. The scales that it gives leave room for any size.
STEPS = 4  # of a quick, measured or calibrating run
# Each has a prompt, the scales of the model's own width and height, and a guidance.
_HELD_OUT_REQUESTS = (
    ("a small cat, plain background", (0.5, 0.5), 2),
    ("a red apple on a white table", (1.25, 0.75), 5),
    ("a horse", (1, 1), 3),
    ("a rocket in a starry sky, ink drawing", (2, 2), 12),
    ("a sunflower on blue", (0.5, 2), 1.5),
    ("a fish", (1.75, 0.5), 3),
)
_LEAST_AREA = 512 * 512  # a smaller model counts as this, so it gets more held-out runs
_ECONOMICAL_AREA = 512 * 512
_LARGE_IMAGE, _SMALL_IMAGE = (512, 512), (192, 128)
_PHOTOS = Path(__file__).with_name("photos")
_COPY_SIDE = 64
_GROUND = (200, 200, 205)
_DARK_LEVELS = [round(120 * (level / 255) ** 2.5) for level in range(256)]


class ExampleImage(NamedTuple):
    """One of the bundled photos, in a style that strains a VAE in its own way."""

    photo: str
    # "plain" is a small subject on a flat ground, where a group norm's peaks are highest. "busy" is
    # all fine detail in strong contrast, where rounding costs the most.
    style: Literal["photo", "dark", "plain", "busy", "lines"]

    def render(self, width: int, height: int) -> Image.Image:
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
    ExampleImage("coffee", "busy"),
    ExampleImage("coffee", "plain"),
    ExampleImage("coffee", "photo"),
    ExampleImage("rocket", "dark"),
    ExampleImage("rocket", "lines"),
)
HELD_OUT = (
    ExampleImage("cat", "plain"),
    ExampleImage("cat", "busy"),
    ExampleImage("cat", "photo"),
    ExampleImage("cat", "dark"),
    ExampleImage("cat", "lines"),
)


def measured_steps(recipe: Recipe) -> int:
    """Return the steps of a run that is measured. A model with fixed times has only its own."""
    return len(recipe.training.fixed_times or ()) or STEPS


def example_request(recipe: Recipe, static: StaticSizes | None, quick: bool) -> Fields:
    """Return the model's defaults as a request. A quick one is smaller, if they are large."""
    defaults = recipe.defaults
    width, height, steps = defaults.width, defaults.height, defaults.steps
    if quick and max(width, height) > QUICK_SIDE:
        width = height = QUICK_SIDE
        steps = steps if recipe.training.fixed_times else min(steps, STEPS)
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


def calibration_requests(plan: Plan, usual: Fields, watched: int, images: float) -> list[Fields]:
    """Return `watched` requests to find int8's ranges on, and after them those that are held out.

    The latter are taken in order, while their pixels fit in this many `images` of the usual size.
    """
    is_static = plan.static or (plan.base and plan.base.manifest.static)
    multiple = plan.base.recipe.side_multiple if plan.base else plan.contents.side_multiple

    def sides(*scales: float) -> Fields:
        pairs = () if is_static else zip(("width", "height"), scales, strict=True)
        return {side: max(int(usual[side] * n) // multiple, 1) * multiple for side, n in pairs}

    requests = [usual | {"prompt": PROMPTS[n % len(PROMPTS)]} for n in range(watched)]
    left = images * max(area(usual), _LEAST_AREA)
    for prompt, scales, guidance in _HELD_OUT_REQUESTS:
        request = usual | {"prompt": prompt} | sides(*scales)
        if (left := left - area(request)) < 0:
            break
        requests.append(request | ({"guidance": guidance} if usual["guidance"] > 1 else {}))
    # This halves the work. It suits scales that are found at run time, and not QDQ's fixed ones.
    if area(usual) >= _ECONOMICAL_AREA and not (plan.target.is_standard or is_static):
        for request in requests[: watched - 1]:
            request |= sides(0.5, 0.5)
        for request in requests:
            request["guidance"] = usual["guidance"] if area(request) <= area(usual) / 4 else 1
    return [request | {"seed": seed} for seed, request in enumerate(requests, 1)]


def example_inputs(plan: Plan, part: PartPlan, real: Tensors, seed: int = 0) -> Tensors:
    """Return the graph's inputs: cut or tiled from `real` where that has them, or else made up."""
    network, rng = part.network, np.random.default_rng(seed)
    inputs = {}
    graph = build_graph(plan, part, plan.target, example_sizes(plan, part))
    for name, dimensions in graph.inputs.items():
        shape = [int(dimension) for dimension in dimensions]
        if name in real:
            inputs[name] = tiled(real[name], shape)
        else:
            inputs[name] = network.reference.made_up_input(name, shape, rng)
    return inputs


def vae_inputs(
    plan: Plan, part: str, vae: Module, images: Sequence[ExampleImage], size: tuple[int, int]
) -> Tensors:
    """Return the inputs for a half of the VAE: these images from -1 to 1, or their latents."""
    encoder = plan.contents.networks[VAE_ENCODER]
    assert isinstance(encoder, Vae)
    mode = "RGBA"[: encoder.pixel_channels]  # a fourth channel is opaque
    levels = np.array([image.render(*size).convert(mode) for image in images], np.float32)
    pixels = np.ascontiguousarray(levels.transpose(0, 3, 1, 2) / 127.5 - 1)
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


def stacked(rows: list[Tensors]) -> Tensors:
    """Return the rows as one batch, each cut or repeated to the shapes of the first."""
    shapes = {name: values.shape for name, values in rows[0].items()}
    return {name: np.stack([tiled(row[name], shapes[name]) for row in rows]) for name in shapes}


def decoder_images(plan: Plan) -> tuple[SizedImages, SizedImages]:
    """Return the images to find a decoder's ranges on, and those that are held out."""
    watched = [(image, (MEASURED_SIDE, MEASURED_SIDE)) for image in MEASURED]
    if plan.target.is_standard:  # whose ranges are fixed, while peaks grow with the size
        watched += [(image, plan.size) for image in MEASURED[:2]]
    if plan.static:
        return watched, [(image, plan.size) for image in HELD_OUT[:2]]
    large, *others = HELD_OUT
    size = min(plan.size, _LARGE_IMAGE, key=math.prod)
    return watched, [(large, size), *((image, _SMALL_IMAGE) for image in others)]


def area(request: Fields) -> int:
    return int(request["width"] * request["height"])


def computed_pixels(request: Fields) -> int:
    """Return the pixels of all of a request's steps. A guided one counts twice."""
    return int(request["steps"] * area(request) * (2 if request["guidance"] > 1 else 1))
