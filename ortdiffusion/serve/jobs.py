"""Jobs, whichever API they came by: the one queue, the served models, and the work on them."""

import asyncio
import base64
import io
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, TypeVar

import fastapi
from PIL import Image, ImageOps

from ortdiffusion import ModelInfo, Pipeline, Request, Result, Step, Stream, Upscaled, upscale
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import (
    CancelledError,
    FlaggedError,
    InputError,
    about,
    check_whole,
    suggestion,
)
from ortdiffusion.imaging import check_format_holds, frame_numbers, read_frames
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.messages import Message, collecting, option, warn
from ortdiffusion.options import FIELDS, MAX_SIDE
from ortdiffusion.runtime.library import find_installed, installed, with_folders
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.serve.errors import ApiTerms, HttpError, terms_of
from ortdiffusion.serve.uploads import Uploads, decoded, decoding

T = TypeVar("T")
CANCELLED = "cancelled"  # an outcome, and an error's code
LANCZOS = RESIZERS[0]
MAX_UPSCALE = 8
_LANCZOS_SCALE = 2
_MOST_GROWTH = 16  # times the server's pixels: its largest image through a 4x upscaler
_LEEWAY = 4  # for an estimate, so that it refuses nothing that the exact check would pass
_PREVIEW_SIDE = 512
_PREVIEW_SECONDS = 0.1  # the least between two
_PREVIEW_SHARE = 0.05  # of the time, at most
_LEAST_MAX_PIXELS = 1792 * 1024  # the largest of OpenAI's standard sizes
_END = object()


class JobProgress(NamedTuple):
    step: int = 0
    steps: int = 0  # unknown until the first is done
    seconds_left: float | None = None
    preview: str | None = None  # a JPEG, as a data: URL


@dataclass(eq=False)
class Job:
    """What the event loop and the working thread both know of one request."""

    terms: ApiTerms
    model: str = ""  # a served model's name, or "" for upscaling
    warnings: list[Message] = field(default_factory=list)  # grows while it runs
    owner: object = None  # for an API whose clients can't name a job
    has_unsure_owner: bool = False  # whether other clients may look like its owner
    wants_preview: bool = False
    id: str = field(default_factory=lambda: secrets.token_urlsafe(18))  # only its client is told
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: JobProgress = field(default_factory=JobProgress)
    images: int = 0
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    _last_step: float | None = None

    @property
    def state(self) -> str:
        return "queued" if self.started is None else "running"

    def warning_texts(self) -> list[str]:
        return [self.terms.text(warning.template) for warning in self.warnings]

    def check_wanted(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("The job was cancelled.")

    def advance(self, step: int, steps: int) -> None:
        """Note a step. The first isn't timed, since it includes loading."""
        now, before, left = time.monotonic(), self.progress, None
        if self._last_step is not None:
            left = (now - self._last_step) * (steps - step)
            if before.seconds_left is not None and before.step < steps:
                expected = before.seconds_left * (steps - step) / (steps - before.step)
                left = expected + (left - expected) / 4
        self._last_step = now
        self.progress = JobProgress(step, steps, left, before.preview)


async def _new_job(http: fastapi.Request) -> AsyncIterator[Job]:
    job = Job(terms_of(http.scope))
    try:
        with collecting(job.warnings):
            yield job
    finally:
        http.app.state.queue.cancel(job)


# A route's argument: a job that gets the route's warnings, and is cancelled if the client leaves.
NewJob = Annotated[Job, fastapi.Depends(_new_job)]


class JobQueue:
    """Does one job at a time, since alternating their steps would only make all of them late.

    Only the event loop may call it. `on_end` gets each job, and "done", "cancelled" or "failed".
    """

    def __init__(self, on_end: Callable[[Job, str], None]) -> None:
        # Each job's work, and what that has yielded. The first is running.
        self._entries: dict[Job, tuple[Iterator[Any], asyncio.Queue[Any]]] = {}
        self._on_end = on_end

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def place_of(self, job: Job) -> int:
        """Return how many jobs are ahead of this one."""
        return list(self._entries).index(job) if job in self._entries else 0

    def add(self, job: Job, work: Iterator[T]) -> AsyncIterator[T]:
        """Return what the generator `work` will yield, off the event loop, when its turn comes."""
        events: asyncio.Queue[Any] = asyncio.Queue()  # unbounded, so a slow client holds up none
        self._entries[job], job.arrived = (work, events), time.monotonic()
        self._start_first()
        return _received(events)

    def cancel(self, job: Job) -> None:
        """End a job. A running one keeps its place until it stops, or many could run at once."""
        job.cancel.set()
        if job in self._entries and job.started is None:
            self._end(job, CancelledError())

    def _start_first(self) -> None:
        job = next(iter(self._entries), None)
        if job is None or job.started is not None:
            return
        job.started, loop = time.monotonic(), asyncio.get_running_loop()
        work, events = self._entries[job]

        def run() -> None:
            with collecting(job.warnings):
                for event in work:
                    loop.call_soon_threadsafe(events.put_nowait, event)

        def end(running: asyncio.Future[None]) -> None:
            self._end(job, running.exception())
            self._start_first()

        # In a context of its own: a thread may inherit that of the first client that it served.
        loop.run_in_executor(None, Context().run, run).add_done_callback(end)

    def _end(self, job: Job, error: BaseException | None) -> None:
        outcome = "failed" if error else "done"
        if isinstance(error, CancelledError) and job.cancel.is_set():
            outcome, error = CANCELLED, HttpError(409, CANCELLED, "The job was cancelled.")
        _, events = self._entries.pop(job)
        events.put_nowait(error or _END)
        self._on_end(job, outcome)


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
        with about("max_pixels"):
            check_whole(option("max_pixels"), max_pixels, 64, 2**26)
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
            is_unfinished = not (step.finished or step.result)  # a flagged one has no `finished`
            if job.wants_preview and step.has_preview and is_unfinished and start >= due:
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

    def finished_images(self, models: ServedModels, job: Job) -> Iterator[Upscaled]:
        """Yield the enlarged upload. An upscaler runs once, and Lanczos makes up any difference."""
        name = known_upscaler(self.upscaler)
        frames = _frames(self.upload, models.max_pixels)
        check_format_holds(frames, self.image_format)
        scale = self.scale or (_LANCZOS_SCALE if name == LANCZOS else None)
        if self.size:
            scale = max(side / own for side, own in zip(self.size, frames[0].size, strict=True))
        size = _upscaled_size(frames, scale, models.max_pixels) if scale else None
        own_scale = _LANCZOS_SCALE
        if name != LANCZOS:
            folder = find_installed("upscaler", name)
            like = models.named(None).pipeline
            hardware: dict[str, Any] = {
                name: getattr(like, name) for name in ("provider", "threads", "kernels")
            }
            result = upscale(
                self.upload, folder, on_progress=job.advance, cancel=job.cancel, **hardware
            )
            frames, own_scale = list(result.frames or [result.image]), result.scale
        frames = [frame.resize(size or frame.size, Image.Resampling.LANCZOS) for frame in frames]
        if self.size and self.crops:
            frames = [ImageOps.fit(frame, self.size, Image.Resampling.LANCZOS) for frame in frames]
        job.images += 1
        yield Upscaled(frames[0], own_scale, frames=frames if len(frames) > 1 else ())


def known_upscaler(given: str, also: Iterable[str] = ()) -> str:
    """Return our name for an upscaler. The web UI's spellings count too."""
    known = [LANCZOS, *also, *installed("upscaler")]
    if name := upscaler_name(given, known):
        return name
    message = f"This server has no upscaler named {given[:80]!r}. {suggestion(given[:80], known)}"
    raise InputError(message, field="upscaler")


async def gathered(images: AsyncIterator[T]) -> tuple[list[T], HttpError | None]:
    """Return a job's images for one answer, and the error if it was cancelled or withheld some."""
    finished: list[T] = []
    try:
        async for image in images:
            finished.append(image)
    except HttpError as error:
        if error.code == CANCELLED or (error.flagged_seeds and finished):
            return finished, error
        raise
    return finished, None


def data_url(data: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def dimensions(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


async def _received(events: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while (event := await events.get()) is not _END:
        if isinstance(event, BaseException):
            raise HttpError.of(event)
        yield event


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
