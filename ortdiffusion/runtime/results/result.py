"""What a generation gives back."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from ortdiffusion.errors import check_choice, check_whole
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.results.images import FORMATS, encoded, save_image
from ortdiffusion.runtime.results.records import Record


@dataclass(frozen=True, eq=False)
class Result:
    """The images of one request. One that was flagged has no place in any of the lists."""

    images: list[Image.Image]
    request: Request  # with the seed and all defaults filled in: it draws these images again
    seeds: list[int]
    timings: dict[str, float]  # seconds: encode, denoise, decode and total, loading included
    latents: Array = field(repr=False)
    model: str  # the export's name
    refiner: str | None = None
    _supplied: tuple[str, ...] = field(default=(), repr=False)  # the caller's arrays, by name
    flagged_seeds: list[int] = field(default_factory=list, kw_only=True)  # of the withheld images
    _words: tuple[str, ...] = field(default=(), kw_only=True, repr=False)  # of its embeddings
    _fingerprints: dict[str, str] = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def image(self) -> Image.Image:
        return self.images[0]

    def save(self, path: str | os.PathLike[str], index: int = 0) -> Path:
        """Write one image as PNG, JPEG or WebP, by the extension, with how it was made."""
        check_whole("index", index, 0, len(self.images) - 1)
        save_image(self.images[index], Path(path), record_of(self, index))
        return Path(path)

    def to_bytes(self, image_format: str = "png", index: int = 0) -> bytes:
        """Return what `save` would write, for "png", "jpeg" or "webp"."""
        check_whole("index", index, 0, len(self.images) - 1)
        check_choice("image format", image_format, [suffix[1:] for suffix in FORMATS])
        return encoded(self.images[index], f".{image_format}", record_of(self, index))


def record_of(result: Result, index: int) -> Record:
    start = result.request.refiner_start if result.refiner else None
    request = replace(result.request, seed=result.seeds[index], count=1, refiner_start=start)
    supplied = dict.fromkeys(result._supplied, "supplied by the caller")
    return Record(
        request,
        result.model,
        result.refiner,
        unhonoured=supplied,
        words=result._words,
        fingerprints=result._fingerprints,
    )


@dataclass(frozen=True, eq=False)
class Step:
    index: int  # steps done so far, from 1 to `total`, over all of the request's images
    total: int
    _draw: Callable[[bool], Image.Image] = field(repr=False)
    result: Result | None = None  # set on the last step
    # False while an image waits for a safety checker or filter. `preview` is then plain grey.
    has_preview: bool = field(default=True, kw_only=True)
    # Set on each image's last step, unless the image is flagged. It has that image alone.
    finished: Result | None = field(default=None, kw_only=True)

    def preview(self, *, quick: bool = False) -> Image.Image:
        """Return the picture so far: from the VAE decoder, or if `quick` a blur of it."""
        return self._draw(quick)
