"""Drawing each call's images in order of arrival, off the event loop."""

import asyncio
import base64
import dataclasses
import io
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from PIL import Image

from ortdiffusion import Pipeline, Request, Stream
from ortdiffusion.errors import FlaggedError, InputError
from ortdiffusion.serve.calls import Call, mask_for
from ortdiffusion.serve.errors import HttpError


class Picture(NamedTuple):
    base64: str
    size: str
    seed: int | None = None  # a partial image has none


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

    async def start(
        self, call: Call, request: Request, cleanup: ExitStack
    ) -> AsyncIterator[Picture]:
        """Return the images to come, once the request is checked and starts. `cleanup` stops it."""
        self._check_size(request)
        # Unbounded, so that a client who reads slowly holds up no other. None marks each end.
        events: asyncio.Queue[Picture | Exception | None] = asyncio.Queue()
        loop, cancel = asyncio.get_running_loop(), threading.Event()

        def send(event: Picture | None) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        async def produce() -> None:
            try:
                async with self._lock:
                    await asyncio.to_thread(self._draw, call, request, cancel, send)
            except Exception as error:
                events.put_nowait(error)

        async def take() -> Picture | None:
            if isinstance(event := await events.get(), Exception):
                raise HttpError.of(event)
            return event

        async def pictures() -> AsyncIterator[Picture]:
            while picture := await take():
                yield picture

        cleanup.callback(asyncio.create_task(produce()).cancel)
        cleanup.callback(cancel.set)
        await take()
        return pictures()

    def _draw(
        self,
        call: Call,
        request: Request,
        cancel: threading.Event,
        send: Callable[[Picture | None], None],
    ) -> None:
        if isinstance(request.image, Image.Image):
            mask = request.mask if isinstance(request.mask, Image.Image) else None
            request = dataclasses.replace(request, mask=mask_for(request.image, mask))
        with self._pipeline.stream(request, cancel=cancel, safety_filter=self._filter) as steps:
            self._check_size(steps.request)
            send(None)
            for picture in _pictures(steps, call):
                send(picture)
        send(None)

    def _check_size(self, request: Request) -> None:
        if (request.width or 0) * (request.height or 0) > self._max_pixels:
            raise InputError(
                f"{request.width}x{request.height} is more than this server's "
                f"{self._max_pixels:,} pixels. Ask for a smaller size."
            )


def _pictures(steps: Stream, call: Call) -> Iterator[Picture]:
    """Yield the previews and the images. Then raise, if some were withheld."""
    wanted, sent = call.partial_images if call.stream else 0, 0
    for step in steps:
        if result := step.result:
            for index, seed in enumerate(result.seeds):
                yield _picture(result.to_bytes(call.output_format, index), result.image, seed)
            if result.flagged_seeds:
                raise FlaggedError.of(result.flagged_seeds)
        elif step.has_preview and sent < step.index * (wanted + 1) // step.total:
            sent, preview, file = sent + 1, step.preview(quick=True), io.BytesIO()
            preview.save(file, call.output_format)
            yield _picture(file.getvalue(), preview)


def _picture(data: bytes, image: Image.Image, seed: int | None = None) -> Picture:
    return Picture(base64.b64encode(data).decode(), f"{image.width}x{image.height}", seed)
