"""Drawing each call's images in order of arrival, off the event loop."""

import asyncio
import base64
import io
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import Image

from ortdiffusion import Pipeline, Request, Result, Stream
from ortdiffusion.errors import CancelledError, FlaggedError, InputError
from ortdiffusion.serve.calls import Call
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.request_log import collecting, without_folders
from ortdiffusion.serve.uploads import decoded, mask_for


@dataclass(frozen=True)
class Job:
    call: Call
    request: Request
    warnings: list[str]  # grows while it is drawn
    uploads: dict[str, Image.Image] = field(default_factory=dict)
    cancel: threading.Event = field(default_factory=threading.Event)

    def check_wanted(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("The client has left.")


class Tokens(NamedTuple):
    """What OpenAI's `usage` counts. An image's tokens are its latent pixels."""

    text: int = 0
    image: int = 0
    output: int = 0


class Picture(NamedTuple):
    base64: str
    size: str
    seed: int | None  # a partial image has none
    tokens: Tokens


_Event = Picture | Exception | None  # None marks the start and the end


class JobQueue:
    """Draws one call at a time, since alternating their steps would only make all of them late."""

    def __init__(
        self,
        pipeline: Pipeline,
        max_pixels: int,
        safety_filter: Callable[[Image.Image], bool] | None,
    ) -> None:
        self._pipeline, self._max_pixels, self._lock = pipeline, max_pixels, asyncio.Lock()
        self._filter = safety_filter

    async def start(self, job: Job, cleanup: ExitStack) -> AsyncIterator[Picture]:
        """Return the images to come, once the request is checked and starts. `cleanup` stops it."""
        self._check_size(job.request)
        # Unbounded, so that a client who reads slowly holds up no other.
        events: asyncio.Queue[_Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def draw() -> None:
            try:
                for event in self._draw(job):
                    loop.call_soon_threadsafe(events.put_nowait, event)
            except Exception as error:
                loop.call_soon_threadsafe(events.put_nowait, error)

        async def take() -> Picture | None:
            if isinstance(event := await events.get(), Exception):
                error = HttpError.of(event)
                error.args = (without_folders(str(error), _prompts(job)),)
                raise error
            return event

        async def pictures() -> AsyncIterator[Picture]:
            while picture := await take():
                yield picture

        cleanup.callback(job.cancel.set)
        await self._lock.acquire()
        # Held until the thread ends, or clients that leave could start many at once.
        loop.run_in_executor(None, draw).add_done_callback(lambda _: self._lock.release())
        await take()
        return pictures()

    def _draw(self, job: Job) -> Iterator[Picture | None]:
        with collecting(job.warnings, _prompts(job)):
            request = self._with_uploads(job) if job.uploads else job.request
            steps = self._pipeline.stream(request, cancel=job.cancel, safety_filter=self._filter)
            with steps:
                self._check_size(steps.request)
                yield None
                yield from _pictures(steps, job)
        yield None

    def _with_uploads(self, job: Job) -> Request:
        images, (width, height) = {}, job.uploads["image"].size
        for name, upload in job.uploads.items():
            job.check_wanted()
            images[name] = decoded(name, upload, self._max_pixels)
        picture = images["image"]
        mask = mask_for(picture, images.get("mask"))
        if mask and width * height > self._max_pixels:  # only inpainting keeps a picture's size
            job.warnings.append(
                f"The image was shrunk to {_size(picture)}, to fit this server's "
                f"{self._max_pixels:,} pixels."
            )
        if mask and job.call.size not in ("auto", _size(picture)):
            job.warnings.append(
                f"An inpainted image keeps its own size, {_size(picture)}. {job.call.size} is "
                "only the size that it is drawn at."
            )
        return replace(job.request, image=picture, mask=mask)

    def _check_size(self, request: Request) -> None:
        if (request.width or 0) * (request.height or 0) > self._max_pixels:
            raise InputError(
                f"{request.width}x{request.height} is more than this server's "
                f"{self._max_pixels:,} pixels. Ask for a smaller size."
            )


def _pictures(steps: Stream, job: Job) -> Iterator[Picture]:
    """Yield the previews and the images. Then raise, if some were withheld."""
    call, text_tokens = job.call, steps.count_tokens()
    wanted, sent = call.partial_images if call.stream else 0, 0
    for step in steps:
        if step.result:
            yield from _finished(step.result, job, text_tokens)
        elif wanted and not step.has_preview:
            wanted = 0
            job.warnings.append("partial_images is ignored: this server checks finished images.")
        elif sent < step.index * (wanted + 1) // step.total:
            sent, preview, file = sent + 1, step.preview(quick=True), io.BytesIO()
            preview.save(file, call.output_format)
            yield Picture(_base64(file.getvalue()), _size(preview), None, Tokens())


def _finished(result: Result, job: Job, text_tokens: int) -> Iterator[Picture]:
    area = result.latents[0, 0].size
    tokens = Tokens(text_tokens, area if job.uploads else 0, area)
    for index, seed in enumerate(result.seeds):
        job.check_wanted()
        data = result.to_bytes(job.call.output_format, index)
        yield Picture(_base64(data), _size(result.image), seed, tokens)
        tokens = Tokens(output=area)  # the inputs are read once
    if result.flagged_seeds:
        raise FlaggedError.of(result.flagged_seeds)


def _prompts(job: Job) -> str:
    return f"{job.request.prompt}\n{job.request.negative or ''}"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _size(image: Image.Image) -> str:
    return f"{image.width}x{image.height}"
