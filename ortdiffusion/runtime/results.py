"""What a generation gives back."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ortdiffusion.errors import check_whole
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.images import save_image
from ortdiffusion.runtime.request import Request


@dataclass(frozen=True, eq=False)
class Result:
    images: list[Image.Image]
    request: Request  # with the seed and all defaults filled in: it draws these images again
    seeds: list[int]
    timings: dict[str, float]  # seconds: encode, denoise, decode and total, loading included
    latents: Array = field(repr=False)

    @property
    def image(self) -> Image.Image:
        return self.images[0]

    def save(self, path: str | os.PathLike[str], index: int = 0) -> Path:
        """Write one image as PNG, JPEG or WebP, by the extension."""
        check_whole("index", index, 0, len(self.images) - 1)
        save_image(self.images[index], Path(path))
        return Path(path)


@dataclass(frozen=True, eq=False)
class Step:
    index: int  # steps done so far, from 1 to `total`, over all of the request's images
    total: int
    _draw: Callable[[], Image.Image] = field(repr=False)
    result: Result | None = None  # set on the last step

    def preview(self) -> Image.Image:
        """The picture as the model sees it now. Costs one run of the VAE decoder."""
        return self._draw()
