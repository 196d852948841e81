"""Drawing each call's images in order of arrival, off the event loop."""

import asyncio
import base64
import io
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from PIL import Image

from ortdiffusion import Pipeline, Request, Result, Stream
from ortdiffusion.errors import CancelledError, FlaggedError
from ortdiffusion.serve.add_ons import with_folders
from ortdiffusion.serve.calls import Call
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.request_log import collecting, without_folders
from ortdiffusion.serve.sizes import SizeLimit, reference_pixels, size_text
from ortdiffusion.serve.uploads import ADD_ON_PICTURES, Uploads, decoded, mask_for
from ortdiffusion.transparency import is_transparent, on_white


@dataclass(frozen=True)
class Job:
    call: Call
    request: Request
    warnings: list[str]  # grows while it is drawn
    uploads: Uploads = field(default_factory=Uploads)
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
    is_transparent: bool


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
        self._filter, self._has_alpha = safety_filter, pipeline.info.has_alpha
        self._limit = SizeLimit(max_pixels, pipeline.info.width * pipeline.info.height)

    async def start(self, job: Job, cleanup: ExitStack) -> AsyncIterator[Picture]:
        """Return the images to come, once the request is checked and starts. `cleanup` stops it."""
        self._limit.check_asked(job.request)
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
            request = self._with_uploads(job)
            steps = self._pipeline.stream(request, cancel=job.cancel, safety_filter=self._filter)
            with steps:
                self._limit.check_planned(steps)
                kept = size_text(steps.image_size)
                if (request.mask or request.outpaint) and job.call.size not in ("auto", kept):
                    job.warnings.append(
                        f"An inpainted image keeps its own size, {kept}. {job.call.size} is only "
                        "the size that it is drawn at."
                    )
                yield None
                yield from _pictures(steps, job)
        yield None

    def _with_uploads(self, job: Job) -> Request:
        def read(name: str, upload: Image.Image) -> Image.Image:
            job.check_wanted()
            return decoded(name, upload, self._max_pixels)

        uploads = job.uploads
        references = [read("image", each) for each in uploads.references]
        pictures: dict[str, Any] = {
            name: [read(name, each) for each in getattr(uploads, name)] or None
            for name in ADD_ON_PICTURES
        }
        request = replace(with_folders(job.request), reference=references or None, **pictures)
        if uploads.image is None:
            if uploads.control_image:
                self._limit.check_before_planning(request, pictures["control_image"][0])
            return request
        is_shrunk = math.prod(uploads.image.size) > self._max_pixels
        picture, mask = read("image", uploads.image), uploads.mask and read("mask", uploads.mask)
        self._limit.check_before_planning(request, picture)
        if mask or not self._has_alpha:  # for such a model, transparency is part of the picture
            mask = mask_for(picture, mask)
        if mask and is_shrunk:  # only inpainting keeps a picture's size
            job.warnings.append(
                f"The image was shrunk to {size_text(picture.size)}, to fit this server's "
                f"{self._max_pixels:,} pixels."
            )
        return replace(request, image=picture, mask=mask)


def _pictures(steps: Stream, job: Job) -> Iterator[Picture]:
    """Yield the previews and the images. Then raise, if some were withheld."""
    call, text_tokens = job.call, steps.count_tokens()
    wanted, sent = call.partial_images if call.stream else 0, 0
    for step in steps:
        if step.result:
            yield from _finished(step.result, job, text_tokens, steps)
        elif wanted and not step.has_preview:
            wanted = 0
            job.warnings.append("partial_images is ignored: this server checks finished images.")
        elif sent < step.index * (wanted + 1) // step.total:
            sent, preview, file = sent + 1, _as_asked(step.preview(quick=True), call), io.BytesIO()
            preview.save(file, call.output_format)
            yield _picture(file.getvalue(), preview, None, Tokens())


def _finished(result: Result, job: Job, text_tokens: int, steps: Stream) -> Iterator[Picture]:
    request, area = result.request, result.latents[0, 0].size
    start = (request.width or 0) * (request.height or 0) if job.uploads.image else 0
    read = (reference_pixels(steps) + start) * area // math.prod(steps.drawn_size)
    tokens = Tokens(text_tokens, read, area)
    result = replace(result, images=[_as_asked(each, job.call) for each in result.images])
    is_asked = job.call.background == "transparent" and result.image.mode == "RGBA"
    if is_asked and not all(map(is_transparent, result.images)):
        job.warnings.append(
            "An image came out opaque: only the prompt makes this model draw transparency. Ask "
            "there for an RGBA image with a transparent background."
        )
    for index, seed in enumerate(result.seeds):
        job.check_wanted()
        data = result.to_bytes(job.call.output_format, index)
        yield _picture(data, result.images[index], seed, tokens)
        tokens = Tokens(output=area)  # the inputs are read once
    if result.flagged_seeds:
        raise FlaggedError.of(result.flagged_seeds)


def _as_asked(image: Image.Image, call: Call) -> Image.Image:
    return on_white(image) if call.background == "opaque" or call.output_format == "jpeg" else image


def _picture(data: bytes, image: Image.Image, seed: int | None, tokens: Tokens) -> Picture:
    return Picture(
        base64.b64encode(data).decode(), size_text(image.size), seed, tokens, is_transparent(image)
    )


def _prompts(job: Job) -> str:
    return f"{job.request.prompt}\n{job.request.negative or ''}"
