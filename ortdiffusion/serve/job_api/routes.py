"""Our own routes. A job is known only to the client that started it."""

import asyncio
import dataclasses
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fastapi
import pydantic
from fastapi.responses import Response, StreamingResponse

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_whole
from ortdiffusion.options import option_name
from ortdiffusion.serve.bodies import MAX_BODY_BYTES, json_response, read_fields
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.job_api.events import (
    blamed,
    drawn_images,
    events,
    state_of,
    upscaled_image,
)
from ortdiffusion.serve.job_api.settings import PICTURES, recorded
from ortdiffusion.serve.jobs.add_ons import listing
from ortdiffusion.serve.jobs.drawing import Drawing
from ortdiffusion.serve.jobs.fields import MAX_IMAGES, OPTIONS, read_options, validated
from ortdiffusion.serve.jobs.models import Models, ServedModel
from ortdiffusion.serve.jobs.queue import Cleanup, Job, JobQueue
from ortdiffusion.serve.jobs.uploads import (
    MAX_UPLOAD_PIXELS,
    open_upload,
    open_uploads,
    split_uploads,
)
from ortdiffusion.serve.jobs.upscaling import LANCZOS, MAX_SCALE, Upscaling
from ortdiffusion.serve.openapi import EVENTS, body_of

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
