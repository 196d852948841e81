"""Running an export's safety checker on an image."""

import numpy as np
from PIL import Image

from ortdiffusion.errors import ModelError
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.model.model import Model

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
    width, height = (side * each // short for each in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    if max(image.size) <= _MOST_ELONGATED * short:
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        square = resized.crop((left, top, left + side, top + side))
    else:
        x, y = (image.width - short) // 2, (image.height - short) // 2
        middle = image.crop((x, y, x + short, y + short))
        square = middle.resize((side, side), Image.Resampling.BICUBIC)
    return (np.asarray(square, np.float32) / 255).transpose(2, 0, 1)[None]
