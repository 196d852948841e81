"""The picture that img2img and inpainting start from."""

import logging
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Recipe
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.request.inputs import read_mask, read_picture
from ortdiffusion.runtime.request.request import MAX_SIDE, Request

log = logging.getLogger(__name__)

_LARGEST_AREA = 2.25  # times the model's own: beyond that, models draw things twice


@dataclass(frozen=True)
class SourceImage:
    picture: Image.Image
    mask: Image.Image | None

    @classmethod
    def of(cls, request: Request) -> "SourceImage | None":
        if request.image is None:
            for name in ("mask", "strength"):
                if getattr(request, name) is not None:
                    raise InputError(f"--{name} needs a picture to start from. Add --image FILE.")
            return None
        mask = None if request.mask is None else read_mask(request.mask)
        return cls(read_picture(request.image), mask)

    def size_for(self, request: Request, recipe: Recipe) -> tuple[int, int]:
        """Return the picture's width and height, scaled to the request or to the model."""
        width, height = self.picture.size
        times_own = width * height / (recipe.defaults.width * recipe.defaults.height)
        scale = 1.0
        if request.width or request.height:
            scale = (request.width or 0) / width or (request.height or 0) / height
        elif times_own > _LARGEST_AREA:
            scale = 1 / math.sqrt(times_own)
            log.info("The picture is drawn at the model's own scale. --width chooses another.")
        step = recipe.side_multiple
        width, height = (
            min(max(round(side * scale) // step * step, step), MAX_SIDE) for side in (width, height)
        )
        return width, height

    def pixels(self, size: tuple[int, int]) -> Array:
        """Return the picture as [1, 3, height, width], from -1 to 1."""
        levels = np.asarray(self.picture.resize(size, Image.Resampling.LANCZOS), np.float32)
        return (levels / 255 * 2 - 1).transpose(2, 0, 1)[None]

    def repainted(self, size: tuple[int, int]) -> Array:
        """Return the mask as [1, 1, height, width] of booleans."""
        mask = self.mask or Image.new("L", size, 255)
        return (np.asarray(mask.resize(size, Image.Resampling.LANCZOS)) > 127)[None, None]

    def composite(self, drawn: Image.Image) -> Image.Image:
        """For inpainting, return the picture at its own size, changed only under the mask."""
        if self.mask is None:
            return drawn
        size = self.picture.size
        mask = self.mask.resize(size, Image.Resampling.BILINEAR)
        return Image.composite(drawn.resize(size, Image.Resampling.LANCZOS), self.picture, mask)
