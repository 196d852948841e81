"""The work of a job that enlarges an upload."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from ortdiffusion import Upscaled, upscale
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import InputError, suggestion
from ortdiffusion.imaging.frames import check_format_holds, frame_numbers, read_frames
from ortdiffusion.runtime.library import find_installed, installed
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Job
from ortdiffusion.serve.jobs.sizes import size_text
from ortdiffusion.serve.jobs.uploads import decoding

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
    image_format: str = "png"  # of the answer


def known_upscaler(given: str, also: Iterable[str] = ()) -> str:
    """Return our name for it. The web UI's spellings count too."""
    known = [LANCZOS, *also, *installed("upscaler")]
    if name := upscaler_name(given, known):
        return name
    message = f"This server has no upscaler named {given[:80]!r}. {suggestion(given[:80], known)}"
    raise InputError(message)


def upscaled(models: Models, task: Upscaling, job: Job) -> Upscaled:
    """An upscaler runs once, and Lanczos makes up any difference from its scale."""
    name = known_upscaler(task.upscaler)
    frames = _frames(task.upload, models.max_pixels)
    check_format_holds(frames, task.image_format)
    scale = task.scale or (_LANCZOS_SCALE if name == LANCZOS else None)
    if task.size:
        scale = max(side / own for side, own in zip(task.size, frames[0].size, strict=True))
    size = _checked_size(frames, scale, models.max_pixels) if scale else None
    own_scale = _LANCZOS_SCALE
    if name != LANCZOS:
        folder = find_installed("upscaler", name)
        like = models.named(None).pipeline
        hardware: dict[str, Any] = {"provider": like.provider, "threads": like.threads}
        result = upscale(
            task.upload, folder, on_progress=job.advance, cancel=job.cancel, **hardware
        )
        frames, own_scale = list(result.frames or [result.image]), result.scale
    frames = [frame.resize(size or frame.size, Image.Resampling.LANCZOS) for frame in frames]
    if task.size and task.crops:
        frames = [ImageOps.fit(frame, task.size, Image.Resampling.LANCZOS) for frame in frames]
    job.images += 1
    return Upscaled(frames[0], own_scale, frames=frames if len(frames) > 1 else ())


def _frames(upload: Image.Image, max_pixels: int) -> list[Image.Image]:
    with decoding("image"):
        if (count := len(frame_numbers(upload))) * math.prod(upload.size) > max_pixels:
            times = f"{count} frames of " if count > 1 else ""
            raise InputError(
                f"The image has {times}{size_text(upload.size)} pixels, which is more than this "
                f"server's {max_pixels:,}. Send a smaller one, or run `ortdiffusion upscale` "
                "yourself."
            )
        return read_frames(upload)


def _checked_size(frames: list[Image.Image], scale: float, max_pixels: int) -> tuple[int, int]:
    width, height = (max(round(side * scale), 1) for side in frames[0].size)
    if max(width, height) > _MAX_SIDE or len(frames) * width * height > _MOST_GROWTH * max_pixels:
        raise InputError(
            f"At that scale the result would be {width}x{height}. This server gives at most "
            f"{_MAX_SIDE} a side, and {_MOST_GROWTH * max_pixels:,} pixels. Ask for less."
        )
    return width, height
