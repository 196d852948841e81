"""Our own API, which the page uses: jobs with progress, and what each model offers.

A job is known only to the client that started it.
"""

import asyncio
import dataclasses
import importlib.util
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from typing import Any

import fastapi
import pydantic
from fastapi.responses import Response, StreamingResponse

from ortdiffusion import Request, Result, Upscaled
from ortdiffusion.errors import about, check_whole
from ortdiffusion.options import NONE, PREPARATIONS
from ortdiffusion.serve import fields
from ortdiffusion.serve.errors import HttpError, event_text, json_response, terms_of
from ortdiffusion.serve.fields import IMAGE_FIELDS, MAX_IMAGES, VALUE_FIELDS, read_fields, validated
from ortdiffusion.serve.job_api import settings
from ortdiffusion.serve.jobs import Job, JobQueue, NewJob, work
from ortdiffusion.serve.jobs.add_ons import listing
from ortdiffusion.serve.jobs.uploads import MAX_UPLOAD_PIXELS, open_upload, open_uploads
from ortdiffusion.serve.jobs.work import ServedModel, ServedModels

_JOBS, _UPSCALES = QUEUED = ("/v1/jobs", "/v1/upscales")
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the last for nginx
_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.5  # so that proxies keep the connection, and clients notice a dead one


class _JobBody(pydantic.BaseModel):
    prompt: str
    model: str | None = None


class _UpscaleBody(pydantic.BaseModel, extra="forbid"):
    image: Any = pydantic.Field(description="A data: URL, or a file in a form.")
    upscaler: str = work.LANCZOS
    scale: float | None = pydantic.Field(None, ge=1, le=work.MAX_UPSCALE)


class _SettingsBody(pydantic.BaseModel, extra="forbid"):
    image: Any = pydantic.Field(description="A data: URL, or a file in a form.")
    model: str | None = pydantic.Field(None, description="For a record whose own isn't served.")


def add_routes(app: fastapi.FastAPI, models: ServedModels, queue: JobQueue) -> None:
    get, post, delete = (partial(verb, tags=["Jobs"]) for verb in (app.get, app.post, app.delete))
    post_stream = partial(post, response_class=StreamingResponse)
    described = partial(fields.body_of, takes_forms=True, streams=True)

    def stream(job: Job, images: Iterator[str]) -> Response:
        events = _events(job, queue, queue.add(job, images))
        return StreamingResponse(events, media_type=fields.EVENTS, headers=_STREAM_HEADERS)

    def found(job_id: str) -> Job:
        for job in queue:
            if job.id == job_id:
                return job
        raise HttpError(404, "job_not_found", "No such job is waiting or running. It may be over.")

    @get("/v1/capabilities")
    def capabilities() -> Response:  # not async, since it reads files
        """Describe each model's defaults and options, and the server's limits."""
        limits = {"pixels": models.max_pixels, "count": MAX_IMAGES}
        limits |= {"body_bytes": fields.MAX_BODY_BYTES, "upload_pixels": MAX_UPLOAD_PIXELS}
        return json_response({"limits": limits, "models": list(map(_described, models))})

    @get("/v1/add-ons")
    def list_add_ons(model: str | None = None) -> dict[str, Any]:
        """List the ControlNets, IP-Adapters and upscalers that suit a model."""
        return {"object": "list", "data": listing(models.named(model).info.family)}

    @post_stream(_JOBS, openapi_extra=described(_JobBody, [*VALUE_FIELDS, *IMAGE_FIELDS]))
    async def generate(http: fastapi.Request, job: NewJob) -> Response:
        """Generate images, as `progress`, `image`, and `done` or `error`. Leaving cancels it."""
        options, sent, own = fields.read_options(await read_fields(http), IMAGE_FIELDS, ["model"])
        model = models.named(own.get("model"))
        with about("count"):
            check_whole("count", options.get("count", 1), 1, MAX_IMAGES)
        request, uploads = Request(**options), open_uploads(sent, model.info.most_references)
        job.wants_preview = True
        return stream(job, _generated(work.GenerationTask(job, models, model, request, uploads)))

    @post_stream(_UPSCALES, openapi_extra=described(_UpscaleBody))
    async def upscale(http: fastapi.Request, job: NewJob) -> Response:
        """Enlarge an image. The events are those of /v1/jobs."""
        body = validated(_UpscaleBody, dict(await read_fields(http)))
        task = work.UpscaleTask(open_upload("image", body.image), body.upscaler, body.scale)
        return stream(job, _upscaled(models, task, job))

    @get("/v1/jobs/{job_id}")
    async def job_progress(job_id: str) -> dict[str, Any]:
        return _progress(found(job_id), queue)

    @delete("/v1/jobs/{job_id}", status_code=204)
    async def cancel_job(job_id: str) -> None:
        queue.cancel(found(job_id))

    @post("/v1/settings", openapi_extra=described(_SettingsBody, streams=False))
    async def read_settings(http: fastapi.Request) -> Response:
        """Return the fields that generate an image again, from its record."""
        body = validated(_SettingsBody, dict(await read_fields(http)))
        model, image = models.named(body.model), open_upload("image", body.image)
        answer = await asyncio.to_thread(settings.recorded, models, model, image)
        for warning in answer["warnings"]:
            warning["message"] = terms_of(http.scope).text(warning["message"])
        return json_response(answer)


def _described(model: ServedModel) -> dict[str, Any]:
    capabilities, info = dataclasses.asdict(model.pipeline.capabilities()), model.info
    defaults = {name: getattr(info, name) for name in ("width", "height", "steps", "guidance")}
    defaults |= {name: capabilities.pop(name) for name in ("sampler", "schedule")}
    return {
        "id": model.name,
        "family": info.family,
        "defaults": defaults,
        **capabilities,
        "most_references": info.most_references,
        "add_ons": listing(info.family),
        "preparations": PREPARATIONS[::-1] if importlib.util.find_spec("cv2") else [NONE],
    }


def _progress(job: Job, queue: JobQueue) -> dict[str, Any]:
    return {"id": job.id, "state": job.state, "place": queue.place_of(job)} | job.progress._asdict()


async def _events(job: Job, queue: JobQueue, images: AsyncIterator[str]) -> AsyncIterator[str]:
    """Yield a job's events. Progress is read when it can be sent, so that none piles up."""
    sent: dict[str, Any] = {}
    last, coming = -math.inf, asyncio.ensure_future(anext(images, None))
    try:
        while True:
            state = _progress(job, queue)
            if state != sent or time.monotonic() - last > _HEARTBEAT_SECONDS:
                preview = None if state["preview"] is sent.get("preview") else state["preview"]
                sent, last = state, time.monotonic()
                yield event_text("progress", state | {"preview": preview})
            if (await asyncio.wait([coming], timeout=_POLL_SECONDS))[0]:
                if (image := coming.result()) is None:
                    break
                yield image
                coming = asyncio.ensure_future(anext(images, None))
        kind, content = "done", {}
    except HttpError as error:
        kind, content = "error", error.body(job.terms)
    finally:
        coming.cancel()
    yield event_text(kind, content | {"warnings": list(map(job.terms.described, job.warnings))})


def _generated(task: work.GenerationTask) -> Iterator[str]:
    capabilities = task.model.pipeline.capabilities()
    for result in task.finished_images():
        yield _image_event(result, settings.to_generate(result, task.model.name, capabilities))


def _upscaled(models: ServedModels, task: work.UpscaleTask, job: Job) -> Iterator[str]:
    name = work.known_upscaler(task.upscaler)
    result = work.upscaled(models, task, job)
    yield _image_event(result, settings.to_upscale(result, name, task.scale or result.scale))


def _image_event(result: Result | Upscaled, origin: Mapping[str, Any]) -> str:
    size = {"width": result.image.width, "height": result.image.height}
    return event_text("image", {"image": work.data_url(result.to_bytes()), **size, **origin})
