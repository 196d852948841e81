"""The served models, and a job's work on them, whichever API it came by, within the pixel limit."""

import base64
import io
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from ortdiffusion import (
    ModelInfo,
    Pipeline,
    Request,
    Result,
    Step,
    Stream,
    Upscaled,
    upscale,
)
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import FlaggedError, InputError, about, check_whole, suggestion
from ortdiffusion.imaging import check_format_holds, frame_numbers, read_frames
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.messages import option, warn
from ortdiffusion.options import FIELDS, MAX_SIDE
from ortdiffusion.runtime.library import find_installed, installed, with_folders
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.jobs import Job
from ortdiffusion.serve.jobs.uploads import Uploads, decoded, decoding

LANCZOS = RESIZERS[0]
MAX_UPSCALE = 8
_LANCZOS_SCALE = 2
_MOST_GROWTH = 16  # times the server's pixels: its largest image through a 4x upscaler
_LEEWAY = 4  # for an estimate, so that it refuses nothing that the exact check would pass
_PREVIEW_SIDE = 512
_PREVIEW_SECONDS = 0.1  # the least between two
_PREVIEW_SHARE = 0.05  # of the time, at most
_LEAST_MAX_PIXELS = 1792 * 1024  # the largest of OpenAI's standard sizes


class ServedModel(NamedTuple):
    name: str
    pipeline: Pipeline
    info: ModelInfo


class ServedModels:
    """A server's models. The first is the default, and idle ones are unloaded to make room."""

    def __init__(
        self, pipelines: Sequence[Pipeline], max_pixels: int | None, safety_filter: Filter | None
    ) -> None:
        if not pipelines:
            raise InputError("A server needs a model. Give it at least one pipeline.")
        self._by_name: dict[str, ServedModel] = {}
        for pipeline in pipelines:
            if (info := pipeline.info).name in self._by_name:
                raise InputError(
                    f"Two models are named {info.name!r}, so clients couldn't tell them apart. "
                    "Leave out one, or rename its folder."
                )
            self._by_name[info.name] = ServedModel(info.name, pipeline, info)
        if max_pixels is None:
            areas = (model.info.width * model.info.height for model in self)
            max_pixels = max(4 * max(areas), _LEAST_MAX_PIXELS)
        check_whole("max_pixels", max_pixels, 64, 2**26)
        self.max_pixels, self._filter = max_pixels, safety_filter
        self._by_last_use = list(pipelines)  # the most recent last

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def named(self, name: object) -> ServedModel:
        """Return that model, or for no name the default."""
        if name in (None, ""):
            return next(iter(self))
        if not isinstance(name, str) or name not in self:
            listed, which = ", ".join(map(repr, self._by_name)), len(self._by_name) > 1
            message = f"This server has only {listed}. Use {'one of those' if which else 'that'}."
            with about("model"):
                raise HttpError(404, "model_not_found", message)
        return self._by_name[name]

    def stream(self, pipeline: Pipeline, request: Request, cancel: threading.Event) -> Stream:
        """Start generating, in the queue's thread. Graphs load as they are needed."""
        self._by_last_use.append(self._by_last_use.pop(self._by_last_use.index(pipeline)))
        pipeline.make_room(request, self._by_last_use)
        return pipeline.stream(request, cancel=cancel, safety_filter=self._filter)


@dataclass
class GenerationTask:
    """A job's request. One that is plainly too large is refused at once, before it is queued."""

    job: Job
    models: ServedModels
    model: ServedModel
    request: Request  # without images, and with its add-ons by name
    uploads: Uploads
    # Gets the request with its images, and reads them in its API's own way.
    interpret: Callable[[Request], Request] = lambda request: request

    def __post_init__(self) -> None:
        request, self.job.model = self.request, self.model.name
        self.job.terms.prompts = f"{request.prompt}\n{request.negative or ''}"
        self._check_size((request.width or 0, request.height or 0))

    @contextmanager
    def started(self) -> Iterator[Stream]:
        """Yield the steps to come, once the request has passed every check."""
        request = self._with_uploads()
        with self.models.stream(self.model.pipeline, request, self.job.cancel) as steps:
            self._check_planned(steps)
            yield steps

    def with_progress(self, steps: Stream) -> Iterator[Step]:
        """Yield the steps, and keep the job's progress. Then raise, if images were withheld."""
        job, due = self.job, 0.0  # when the next preview is
        for step in steps:
            start = time.monotonic()
            if job.wants_preview and step.has_preview and not step.finished and start >= due:
                job.progress = job.progress._replace(preview=_small(step.preview(quick=True)))
                cost = time.monotonic() - start if due else 0  # the first may load the VAE
                due = start + max(cost / _PREVIEW_SHARE, _PREVIEW_SECONDS)
            job.advance(step.index, step.total)
            job.images += bool(step.finished)
            yield step
            if step.result and step.result.flagged_seeds:
                raise FlaggedError.of(step.result.flagged_seeds)

    def finished_images(self) -> Iterator[Result]:
        """Yield each image's result as it finishes."""
        with self.started() as steps:
            yield from (step.finished for step in self.with_progress(steps) if step.finished)

    def _with_uploads(self) -> Request:
        request, max_pixels = with_folders(self.request), self.models.max_pixels
        images: dict[str, list[Image.Image]] = {name: [] for name in self.uploads}
        for name, uploads in self.uploads.items():
            for upload in uploads:
                self.job.check_wanted()
                images[name].append(decoded(name, upload, max_pixels))
        if shaping := images.get("image") or images.get("control_image"):
            self._check_before_planning(shaping[0])
        fields: dict[str, Any] = {n: v if FIELDS[n].is_list else v[0] for n, v in images.items()}
        request = self.interpret(replace(request, **fields))
        # Only inpainting keeps an image's size.
        if request.mask and any(
            math.prod(i.size) > max_pixels for i in self.uploads.get("image", ())
        ):
            size = dimensions(images["image"][0].size)
            warn(f"The image was shrunk to {size}, to fit {self._limit}.", "image")
        return request

    @property
    def _limit(self) -> str:
        return f"this server's {self.models.max_pixels:,} pixels"

    def _check_before_planning(self, shaping: Image.Image) -> None:
        """Check the size that an image implies. Planning extends or resizes it, at a cost."""
        request, info = self.request, self.model.info
        left, top, right, bottom = map(int, request.outpaint or (0, 0, 0, 0))
        width, height = left + shaping.width + right, top + shaping.height + bottom
        if request.outpaint and width * height > self.models.max_pixels:
            raise InputError(
                f"With {option('outpaint')}, {width}x{height} is more than {self._limit}. Send a "
                "smaller image, or ask for narrower margins.",
                field="outpaint",
            )
        least = min(math.sqrt(info.width * info.height / (width * height)), 1)
        scale = (request.width or 0) / width or (request.height or 0) / height or least
        sides = (request.width or width * scale, request.height or height * scale)
        size = [round(side * (request.hires or 1)) for side in sides]
        if "control_image" in self.uploads and math.prod(size) > _LEEWAY * self.models.max_pixels:
            self._check_size(size, "About ")

    def _check_planned(self, steps: Stream) -> None:
        """Check the planned size. The pixels of references cost as much as the image's."""
        size, references = steps.drawn_size, sum(map(math.prod, steps.reference_sizes))
        start = f"With {option('hires')}, " if steps.request.hires else ""
        if references and math.prod(size) + references > self.models.max_pixels:
            raise InputError(
                f"{start}{dimensions(size)} and the {references:,} pixels that the model reads as "
                f"references are more than {self._limit}. Ask for a smaller size, or send fewer "
                "images.",
                field="reference",
            )
        self._check_size(size, start, field="hires" if steps.request.hires else "width")

    def _check_size(self, size: Sequence[int], start: str = "", field: str = "width") -> None:
        if math.prod(size) > self.models.max_pixels:
            cause = f"{start}{dimensions(size)} is more than {self._limit}."
            raise InputError(f"{cause} Ask for a smaller size.", field=field)


@dataclass(frozen=True)
class UpscaleTask:
    """An upload to enlarge. With no `scale` or `size`, the upscaler's own scale applies."""

    upload: Image.Image
    upscaler: str
    scale: float | None = None
    size: tuple[int, int] | None = None  # to cover
    crops: bool = False  # to exactly that size
    image_format: str = "png"  # of the answer


def known_upscaler(given: str, also: Iterable[str] = ()) -> str:
    """Return our name for an upscaler. The web UI's spellings count too."""
    known = [LANCZOS, *also, *installed("upscaler")]
    if name := upscaler_name(given, known):
        return name
    message = f"This server has no upscaler named {given[:80]!r}. {suggestion(given[:80], known)}"
    raise InputError(message, field="upscaler")


def upscaled(models: ServedModels, task: UpscaleTask, job: Job) -> Upscaled:
    """Return the enlarged upload. An upscaler runs once, and Lanczos makes up any difference."""
    name = known_upscaler(task.upscaler)
    frames = _frames(task.upload, models.max_pixels)
    check_format_holds(frames, task.image_format)
    scale = task.scale or (_LANCZOS_SCALE if name == LANCZOS else None)
    if task.size:
        scale = max(side / own for side, own in zip(task.size, frames[0].size, strict=True))
    size = _upscaled_size(frames, scale, models.max_pixels) if scale else None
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


def data_url(data: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def dimensions(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _small(preview: Image.Image) -> str:
    preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    on_white(preview).save(file := io.BytesIO(), "jpeg")
    return data_url(file.getvalue(), "jpeg")


def _frames(upload: Image.Image, max_pixels: int) -> list[Image.Image]:
    with decoding("image"):
        if (count := len(frame_numbers(upload))) * math.prod(upload.size) > max_pixels:
            times = f"{count} frames of " if count > 1 else ""
            raise InputError(
                f"The image has {times}{dimensions(upload.size)} pixels, which is more than this "
                f"server's {max_pixels:,}. Send a smaller one, or run `ortdiffusion upscale` "
                "yourself."
            )
        return read_frames(upload)


def _upscaled_size(frames: list[Image.Image], scale: float, max_pixels: int) -> tuple[int, int]:
    width, height = (max(round(side * scale), 1) for side in frames[0].size)
    if max(width, height) > MAX_SIDE or len(frames) * width * height > _MOST_GROWTH * max_pixels:
        raise InputError(
            f"At that scale the result would be {width}x{height}. This server gives at most "
            f"{MAX_SIDE} a side, and {_MOST_GROWTH * max_pixels:,} pixels. Ask for less.",
            field="scale",
        )
    return width, height
