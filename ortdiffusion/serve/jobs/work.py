"""The work of a job that draws a `Request`, whichever API it came by."""

import base64
import io
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image, ImageOps

from ortdiffusion import Request, Result, Step, Stream, Upscaled, list_add_ons, upscale
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import FlaggedError, InputError, suggestion
from ortdiffusion.imaging.frames import check_format_holds, frame_numbers, read_frames
from ortdiffusion.serve.jobs import Job
from ortdiffusion.serve.jobs.add_ons import with_folders
from ortdiffusion.serve.jobs.models import Models, ServedModel, size_text
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, Uploads, decoded, decoding
from ortdiffusion.transparency import on_white

_PREVIEW_SIDE = 512
_PREVIEW_SECONDS = 0.1  # the least between two
_PREVIEW_SHARE = 0.05  # of the time, at most


@dataclass(frozen=True)
class Drawing:
    model: ServedModel
    request: Request  # without pictures, and with its add-ons by name
    uploads: Uploads = field(default_factory=Uploads)
    # Gets the request with its pictures, and reads them in its API's own way.
    interpret: Callable[[Request], Request] = lambda request: request

    def job(self, **facts: Any) -> Job:
        """Return its job, unless it is plainly too large."""
        self.model.limit.check_asked(self.request)
        prompts = f"{self.request.prompt}\n{self.request.negative or ''}"
        return Job(self.model.name, prompts, **facts)


@contextmanager
def started(models: Models, drawing: Drawing, job: Job) -> Iterator[Stream]:
    """Yield the steps to come, once the request has passed every check."""
    with models.stream(drawing.model, _with_uploads(drawing, job), job) as steps:
        drawing.model.limit.check_planned(steps)
        yield steps


def with_progress(steps: Stream, job: Job) -> Iterator[Step]:
    """Yield the steps, and keep the job's progress. Then raise, if some images were withheld."""
    preview_due = 0.0
    for step in steps:
        start = time.monotonic()
        if job.wants_preview and step.has_preview and not step.finished and start >= preview_due:
            job.progress = job.progress._replace(preview=_small(step.preview(quick=True)))
            cost = time.monotonic() - start if preview_due else 0  # the first may load the VAE
            preview_due = start + max(cost / _PREVIEW_SHARE, _PREVIEW_SECONDS)
        job.advance(step.index, step.total)
        job.images += bool(step.finished)
        yield step
        if step.result and step.result.flagged_seeds:
            raise FlaggedError.of(step.result.flagged_seeds)


def finished_images(models: Models, drawing: Drawing, job: Job) -> Iterator[Result]:
    """Yield each image's result as it finishes."""
    with started(models, drawing, job) as steps:
        yield from (step.finished for step in with_progress(steps, job) if step.finished)


def data_url(data: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def _small(preview: Image.Image) -> str:
    preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    on_white(preview).save(file := io.BytesIO(), "jpeg")
    return data_url(file.getvalue(), "jpeg")


def _with_uploads(drawing: Drawing, job: Job) -> Request:
    uploads, limit = drawing.uploads, drawing.model.limit

    def read(name: str, upload: Image.Image) -> Image.Image:
        job.check_wanted()
        return decoded(name, upload, limit.max_pixels)

    references = [read("image", each) for each in uploads.references]
    pictures: dict[str, Any] = {
        name: [read(name, each) for each in getattr(uploads, name)] or None
        for name in ADD_ON_PICTURES
    }
    pictures |= {
        "reference": references or None,
        "mask": uploads.mask and read("mask", uploads.mask),
    }
    request = replace(with_folders(drawing.request), **pictures)
    if uploads.image is None:
        if uploads.control_image:
            limit.check_before_planning(request, pictures["control_image"][0])
        return drawing.interpret(request)
    is_shrunk = math.prod(uploads.image.size) > limit.max_pixels
    picture = read("image", uploads.image)
    limit.check_before_planning(request, picture)
    request = drawing.interpret(replace(request, image=picture))
    if request.mask and is_shrunk:  # only inpainting keeps a picture's size
        job.warnings.append(
            f"The image was shrunk to {size_text(picture.size)}, to fit this server's "
            f"{limit.max_pixels:,} pixels."
        )
    return request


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
    known = [LANCZOS, *also, *(each.name for each in list_add_ons() if each.kind == "upscaler")]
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
        folder = next(each.folder for each in list_add_ons() if each.name == name)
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
