"""The work of a job that draws a `Request`, whichever API it came by."""

import base64
import io
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from ortdiffusion import Request, Result, Step, Stream
from ortdiffusion.errors import FlaggedError
from ortdiffusion.imaging.transparency import on_white
from ortdiffusion.runtime.library import with_folders
from ortdiffusion.serve.jobs.models import Models, ServedModel
from ortdiffusion.serve.jobs.queue import Job
from ortdiffusion.serve.jobs.sizes import size_text
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, Uploads, decoded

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
