"""Our own routes. A job is known only to the client that started it."""

import asyncio
import dataclasses
import importlib.util
import math
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fastapi
import pydantic
from fastapi.responses import Response, StreamingResponse

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_whole
from ortdiffusion.messages import as_flag
from ortdiffusion.options import option_name
from ortdiffusion.serve.errors import HttpError, event_text
from ortdiffusion.serve.fields import (
    EVENTS,
    MAX_BODY_BYTES,
    MAX_IMAGES,
    OPTIONS,
    body_of,
    json_response,
    read_fields,
    read_options,
    validated,
)
from ortdiffusion.serve.job_api import settings as snippets
from ortdiffusion.serve.job_api.settings import PICTURES, plain_settings, recorded
from ortdiffusion.serve.jobs import Cleanup, Job, JobQueue
from ortdiffusion.serve.jobs.add_ons import listing
from ortdiffusion.serve.jobs.models import Models, ServedModel
from ortdiffusion.serve.jobs.uploads import (
    MAX_UPLOAD_PIXELS,
    open_upload,
    open_uploads,
    split_uploads,
)
from ortdiffusion.serve.jobs.work import (
    LANCZOS,
    MAX_SCALE,
    Drawing,
    Upscaling,
    data_url,
    finished_images,
    known_upscaler,
    upscaled,
)

# What messages call a field, besides its name.
_NOUNS = {
    "prompt": "LoRAs?|embeddings?|BREAK",
    "width": r"size|\d+x\d+|static",
    "image": "picture",
    "mask": "masked region",
    "count": "images of that size",
    "controlnet": "ControlNets?",
    "control_prep": "control preparation",
    "ip_adapter": "IP-Adapters?",
    "ip_image": "image prompt",
    "reference": "references",
    "seed": "flagged",
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(.{1,400}?)\1(?!\w)""")
_PROMPTS = ("prompt", "negative")


def blamed_field(message: str, given: Mapping[str, Any]) -> str | None:
    """Return the given field whose flag comes first, or else the one that is mentioned first.

    A message that quotes one of the prompts is about that prompt.
    """
    names = [name for name, value in given.items() if value is not None and name.isidentifier()]
    text = _QUOTED.sub("", message)
    flags = {name: as_flag(name) for name in names}
    words = {n: "|".join(filter(None, [n.replace("_", "[_ ]"), _NOUNS.get(n)])) for n in names}
    found = _first(text, flags) or _first(text, words)
    if found in (None, "prompt") or _QUOTED.match(message):
        for _, quoted in _QUOTED.findall(message):
            for name in _PROMPTS:
                if quoted.removesuffix("...").casefold() in str(given.get(name) or "").casefold():
                    return name
    return found


def _first(text: str, patterns: Mapping[str, str]) -> str | None:
    """Of two that start at one place, as `hires` and `hires steps` do, the longer counts."""
    places = [
        (match.start(), -match.end(), name)
        for name, pattern in patterns.items()
        if (match := re.search(rf"(?<![\w-])(?:{pattern})(?![\w-])", text, re.IGNORECASE))
    ]
    return min(places)[2] if places else None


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


_JOBS, _UPSCALES = QUEUED = ("/v1/jobs", "/v1/upscales")
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the last for nginx


class _JobBody(pydantic.BaseModel):
    prompt: str
    model: str | None = None
    count: int = pydantic.Field(1, ge=1, le=MAX_IMAGES)


class _UpscaleBody(pydantic.BaseModel, extra="forbid"):
    image: Any = pydantic.Field(description="A data: URL, or a file in a form.")
    upscaler: str = LANCZOS
    scale: float | None = pydantic.Field(None, ge=1, le=MAX_SCALE)


class _SettingsBody(pydantic.BaseModel, extra="forbid"):
    image: Any = pydantic.Field(description="A data: URL, or a file in a form.")
    model: str | None = pydantic.Field(None, description="For a record whose own isn't served.")


def add_routes(app: fastapi.FastAPI, models: Models, queue: JobQueue) -> None:
    get, post, delete = (partial(each, tags=["Jobs"]) for each in (app.get, app.post, app.delete))
    post_stream = partial(post, response_class=StreamingResponse)
    described = partial(body_of, takes_forms=True)
    fields_of_jobs = OPTIONS | dict.fromkeys(PICTURES, str | list[str])
    stream = partial(StreamingResponse, media_type=EVENTS, headers=_STREAM_HEADERS)

    def found(job_id: str) -> Job:
        for job in queue:
            if job.id == job_id:
                return job
        raise HttpError(404, "job_not_found", "No such job is waiting or running. It may be over.")

    @get("/v1/capabilities")
    def capabilities() -> Response:  # not async, since it reads files
        """Describe each model's defaults and options, and the server's limits."""
        limits = {"pixels": models.max_pixels, "count": MAX_IMAGES}
        limits |= {"body_bytes": MAX_BODY_BYTES, "upload_pixels": MAX_UPLOAD_PIXELS}
        return json_response({"limits": limits, "models": list(map(_described, models))})

    @get("/v1/add-ons")
    def list_add_ons(model: str | None = None) -> dict[str, Any]:
        """List the ControlNets, IP-Adapters and upscalers that suit a model."""
        return {"object": "list", "data": listing(models.named(model).info.family)}

    @post_stream(_JOBS, openapi_extra=described(_JobBody, optional=fields_of_jobs, streams=True))
    async def draw(http: fastapi.Request, cleanup: Cleanup) -> Response:
        """Draw. The events are `progress`, `image`, and `done` or `error`. Leaving cancels it."""
        fields = await read_fields(http)
        given = {option_name(n[:80]) or n[:80]: value for n, value in fields if value != []}
        with _blaming(given):
            drawing = _read_drawing(models, fields)
            job = drawing.job(wants_preview=True)
        given |= dict.fromkeys(given.keys() & PICTURES, True)  # so that their text is freed
        images = queue.add(job, partial(drawn_images, models, drawing, job), cleanup)
        return stream(events(job, queue, images, given))

    @post_stream(_UPSCALES, openapi_extra=described(_UpscaleBody, streams=True))
    async def upscale(http: fastapi.Request, cleanup: Cleanup) -> Response:
        """Enlarge a picture. The events are those of /v1/jobs."""
        given = dict.fromkeys(_UpscaleBody.model_fields, True)
        with _blaming(given):
            body = validated("", pydantic.TypeAdapter(_UpscaleBody), dict(await read_fields(http)))
            task = Upscaling(open_upload("image", body.image), body.upscaler, body.scale)
        job = Job("")
        images = queue.add(job, partial(upscaled_image, models, task, job), cleanup)
        return stream(events(job, queue, images, given))

    @get("/v1/jobs/{job_id}")
    async def job_progress(job_id: str) -> dict[str, Any]:
        return state_of(found(job_id), queue)

    @delete("/v1/jobs/{job_id}", status_code=204)
    async def cancel_job(job_id: str) -> None:
        queue.cancel(found(job_id))

    @post("/v1/settings", openapi_extra=described(_SettingsBody))
    async def read_settings(http: fastapi.Request) -> Response:
        """Return the fields that draw a picture again, from its record."""
        body = validated("", pydantic.TypeAdapter(_SettingsBody), dict(await read_fields(http)))
        model, image = models.named(body.model), open_upload("image", body.image)
        return json_response(await asyncio.to_thread(recorded, models, model, image))


@contextmanager
def _blaming(given: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise blamed(HttpError.of(error), given) from None


def _read_drawing(models: Models, fields: list[tuple[str, Any]]) -> Drawing:
    sent, fields = split_uploads(fields, PICTURES, "A job")
    options, own = read_options(fields, list(_JobBody.model_fields))
    model = models.named(own.get("model"))
    check_whole("count", options.get("count", 1), 1, MAX_IMAGES)
    return Drawing(model, Request(**options), open_uploads(sent, model.info.most_references))


def _described(model: ServedModel) -> dict[str, Any]:
    able, info = dataclasses.asdict(model.pipeline.capabilities()), model.info
    defaults = {name: getattr(info, name) for name in ("width", "height", "steps", "guidance")}
    defaults |= {name: able.pop(name) for name in ("sampler", "schedule")}
    return {
        "id": model.name,
        "family": info.family,
        "defaults": defaults,
        **able,
        "most_references": info.most_references,
        "add_ons": listing(info.family),
        "preparations": ["none", "canny"] if importlib.util.find_spec("cv2") else ["none"],
    }
