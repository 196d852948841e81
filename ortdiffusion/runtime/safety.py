"""Deciding which of a generation's images are withheld."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, to_unit_pixels
from ortdiffusion.errors import GenerationError, ModelError, check_function, first_line
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.runtime.model import Model

Filter: TypeAlias = Callable[[Image.Image], bool]  # True flags the image

_MOST_ELONGATED = 64  # beyond this, resizing the whole of an image could take gigabytes


def distinct_checkers(models: list[Model]) -> list[tuple[Model, str]]:
    """Return the models' checkers, by part. One that a refiner shares is listed once."""
    found: dict[object, tuple[Model, str]] = {}
    for model in models:
        files = model.manifest.files
        for part in model.manifest.with_role("filter"):
            content = frozenset(files[name] for name in files if name.startswith(f"{part}/"))
            found.setdefault(content or (model.folder, part), (model, part))
    return list(found.values())


def is_flagged(model: Model, part: str, image: Image.Image) -> bool:
    side = model.manifest.parts[part].interface.get("image_size", 0)
    if side <= 0:
        raise ModelError(f"{model.folder / part} states no image_size. Export the model again.")
    return bool((model.run(part, {"image": clip_input(image, side)})["scores"] > 0).any())


def clip_input(image: Image.Image, side: int) -> Array:
    """Return the middle square as CLIP's preprocessor cuts it: [1, 3, side, side], from 0 to 1."""
    short = min(image.size)
    width, height = (side * length // short for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    if max(image.size) <= _MOST_ELONGATED * short:
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        square = resized.crop((left, top, left + side, top + side))
    else:
        x, y = (image.width - short) // 2, (image.height - short) // 2
        middle = image.crop((x, y, x + short, y + short))
        square = middle.resize((side, side), Image.Resampling.BICUBIC)
    return to_unit_pixels(square)


def callers_filters(safety_filter: Filter | None) -> list[Filter]:
    """Return the caller's filter, if any, so wrapped that only a clear False lets an image pass."""
    check_function("safety_filter", safety_filter)
    return [] if safety_filter is None else [partial(_ask, safety_filter)]


def flag_images(filters: Sequence[Filter], images: list[Image.Image]) -> list[bool]:
    """Return for each image whether any filter flags it. Filters see RGB, laid on white."""
    flags = [False] * len(images)
    for flags_image in filters:  # the outer loop, so that low memory loads each checker once
        pairs = zip(flags, images, strict=True)
        flags = [flag or flags_image(on_white(image)) for flag, image in pairs]
    return flags


def _ask(safety_filter: Filter, image: Image.Image) -> bool:
    try:
        verdict: object = safety_filter(image.copy())  # `thumbnail`, for one, works in place
    except Exception as error:
        raise GenerationError(
            f"The safety_filter raised {type(error).__name__}: {first_line(error)}. No image is "
            "given out unchecked, so correct the filter and generate again."
        ) from error
    if not isinstance(verdict, bool | np.bool_):
        raise GenerationError(
            f"The safety_filter returned a {type(verdict).__name__}, so no image is given out. "
            "Return True to flag an image, and False to pass it."
        )
    return bool(verdict)
