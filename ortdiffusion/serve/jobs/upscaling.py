"""The work of a job that enlarges an upload."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from ortdiffusion import Upscaled, list_add_ons, upscale
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import InputError, suggestion
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Job
from ortdiffusion.serve.jobs.sizes import size_text
from ortdiffusion.serve.jobs.uploads import decoded, resizable

LANCZOS = RESIZERS[0]
MAX_SCALE = 8
_MAX_SIDE = 8192
_MOST_GROWTH = 16  # times the server's pixels: its largest image through a 4x upscaler
_LANCZOS_SCALE = 2


@dataclass(frozen=True)
class Upscaling:
    """With no `scale` or `size`, the upscaler's own scale applies."""

    upload: Image.Image
    upscaler: str
    scale: float | None = None
    size: tuple[int, int] | None = None  # to cover
    crops: bool = False  # to exactly that size


def known_upscaler(given: str, also: Iterable[str] = ()) -> str:
    """Return our name for it. The web UI's spellings count too."""
    known = [LANCZOS, *also, *(each.name for each in list_add_ons() if each.kind == "upscaler")]
    if name := upscaler_name(given, known):
        return name
    message = f"This server has no upscaler named {given[:80]!r}. {suggestion(given[:80], known)}"
    raise InputError(message)


def upscaled(models: Models, task: Upscaling, job: Job) -> Upscaled:
    """An upscaler runs once, and Lanczos makes up any difference from its scale."""
    name = known_upscaler(task.upscaler)
    if math.prod(task.upload.size) > models.max_pixels:
        raise InputError(
            f"The image has {size_text(task.upload.size)} pixels, which is more than this server's "
            f"{models.max_pixels:,}. Send a smaller one, or run `ortdiffusion upscale` yourself."
        )
    image = decoded("image", task.upload, models.max_pixels)
    scale = task.scale or (_LANCZOS_SCALE if name == LANCZOS else None)
    if task.size:
        scale = max(side / own for side, own in zip(task.size, image.size, strict=True))
    size = _checked_size(image, scale, models.max_pixels) if scale else None
    if name == LANCZOS:
        is_inked = image.mode == "CMYK"  # which PNG can't hold
        result = Upscaled(image.convert("RGB") if is_inked else resizable(image), _LANCZOS_SCALE)
        result.image.info = image.info | ({"icc_profile": None} if is_inked else {})
    else:
        folder = next(each.folder for each in list_add_ons() if each.name == name)
        like = models.named(None).pipeline
        hardware: dict[str, Any] = {"provider": like.provider, "threads": like.threads}
        result = upscale(image, folder, on_progress=job.advance, cancel=job.cancel, **hardware)
    large = result.image.resize(size or result.image.size, Image.Resampling.LANCZOS)
    if task.size and task.crops:
        large = ImageOps.fit(large, task.size, Image.Resampling.LANCZOS)
    job.images += 1
    return Upscaled(large, result.scale)


def _checked_size(image: Image.Image, scale: float, max_pixels: int) -> tuple[int, int]:
    width, height = (max(round(side * scale), 1) for side in image.size)
    if max(width, height) > _MAX_SIDE or width * height > _MOST_GROWTH * max_pixels:
        raise InputError(
            f"At that scale the result would be {width}x{height}. This server gives at most "
            f"{_MAX_SIDE} a side, and {_MOST_GROWTH * max_pixels:,} pixels. Ask for less."
        )
    return width, height
