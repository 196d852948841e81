"""The pictures that a VAE is measured and checked on, since noise says little about a real one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from ortdiffusion.arrays import Array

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
