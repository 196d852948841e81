"""A job's progress and images, as server-sent events."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from ortdiffusion.serve.errors import HttpError, event_text
from ortdiffusion.serve.job_api import snippets
from ortdiffusion.serve.job_api.blame import blamed_field
from ortdiffusion.serve.job_api.settings import PICTURES, plain_settings
from ortdiffusion.serve.jobs.drawing import Drawing, data_url, finished_images
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import Job, JobQueue
from ortdiffusion.serve.jobs.upscaling import LANCZOS, Upscaling, known_upscaler, upscaled

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.5  # so that proxies keep the connection, and clients notice a dead one


def state_of(job: Job, queue: JobQueue) -> dict[str, Any]:
    state = "queued" if job.started is None else "running"
    return {"id": job.id, "state": state, "place": queue.place_of(job), **job.progress._asdict()}


async def events(
    job: Job, queue: JobQueue, images: AsyncIterator[str], given: Mapping[str, Any]
) -> AsyncIterator[str]:
    """Progress is read when it can be sent, so that none piles up for a slow client."""

    def warnings() -> list[dict[str, Any]]:
        return [{"message": each, "param": blamed_field(each, given)} for each in job.warnings]

    sent: dict[str, Any] = {}
    last, coming = -math.inf, asyncio.ensure_future(anext(images, None))
    try:
        while True:
            state = state_of(job, queue)
            if state != sent or time.monotonic() - last > _HEARTBEAT_SECONDS:
                preview = None if state["preview"] is sent.get("preview") else state["preview"]
                sent, last = state, time.monotonic()
                yield event_text("progress", state | {"preview": preview})
            if (await asyncio.wait([coming], timeout=_POLL_SECONDS))[0]:
                if (image := coming.result()) is None:
                    break
                yield image
                coming = asyncio.ensure_future(anext(images, None))
        yield event_text("done", {"warnings": warnings()})
    except HttpError as error:
        yield blamed(error, given).event(warnings=warnings())
    finally:
        coming.cancel()


def blamed(error: HttpError, given: Mapping[str, Any]) -> HttpError:
    if error.status == 400:
        error.param = error.param or blamed_field(str(error), given)
    return error


def drawn_images(models: Models, drawing: Drawing, job: Job) -> Iterator[str]:
    able = drawing.model.pipeline.capabilities()
    for result in finished_images(models, drawing, job):
        request = result.request
        files = {n: _file_names(n, each) for n in PICTURES if (each := getattr(request, n))}
        settings = plain_settings(request, able)
        facts = {"model": job.model, "seed": settings["seed"], "settings": settings, "files": files}
        facts |= snippets.for_drawing(job.model, able, settings, files)
        yield _image_event(result.to_bytes(), result.image.size, facts)


def upscaled_image(models: Models, task: Upscaling, job: Job) -> Iterator[str]:
    name = known_upscaler(task.upscaler)
    result, file = upscaled(models, task, job), "image.png"
    scale = task.scale or result.scale
    facts: dict[str, Any] = dict.fromkeys(("model", "seed", "command", "python"))
    facts |= {"settings": {"upscaler": name, "scale": scale}, "files": {"image": [file]}}
    if name != LANCZOS and scale == result.scale:  # the command does no resizing
        facts |= snippets.for_upscaling(name, file)
    yield _image_event(result.to_bytes(), result.image.size, facts)


def _image_event(data: bytes, size: tuple[int, int], facts: Mapping[str, Any]) -> str:
    return event_text(
        "image", {"image": data_url(data), "width": size[0], "height": size[1], **facts}
    )


def _file_names(field: str, pictures: object) -> list[str]:
    stem = field.replace("_", "-")
    if isinstance(pictures, tuple):
        return [f"{stem}-{number + 1}.png" for number in range(len(pictures))]
    return [f"{stem}.png"]
