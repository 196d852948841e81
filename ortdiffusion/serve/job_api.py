"""Our own API, which the page uses: jobs with progress, and what each model offers.

A job is known only to the client that started it.
"""

import asyncio
import dataclasses
import importlib.util
import math
import shlex
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from typing import Any

import fastapi
import pydantic
from fastapi.responses import Response, StreamingResponse
from PIL import Image

from ortdiffusion import Capabilities, Request, Result, Upscaled, list_add_ons
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.errors import InputError, about, check_whole
from ortdiffusion.files import file_name
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.messages import Message, as_flag, option
from ortdiffusion.options import FIELDS, FILE_FIELDS, NONE, PREPARATIONS, option_name
from ortdiffusion.request import DEFAULTS, plain_fields
from ortdiffusion.runtime.pipeline import adapter_folders_of
from ortdiffusion.runtime.settings import Difference, Repetition
from ortdiffusion.serve import fields, jobs
from ortdiffusion.serve.errors import ApiTerms, HttpError, event_text, json_response, terms_of
from ortdiffusion.serve.fields import IMAGE_FIELDS, MAX_IMAGES, VALUE_FIELDS, read_fields, validated
from ortdiffusion.serve.jobs import Job, JobQueue, NewJob, ServedModel, ServedModels
from ortdiffusion.serve.uploads import MAX_UPLOAD_PIXELS, open_upload, open_uploads

_JOBS, _UPSCALES = QUEUED = ("/v1/jobs", "/v1/upscales")
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the last for nginx
_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.5  # so that proxies keep the connection, and clients notice a dead one
_OUTPUT = "result.png"
_NO_EFFECT = DEFAULTS | {"guidance_end": 1}
# The fields whose numbers JavaScript may round, and which answers therefore give as text.
_LONG = [name for name, row in FIELDS.items() if row.limits and row.limits[1] > 2**53]


class _JobBody(pydantic.BaseModel):
    prompt: str
    model: str | None = None


class _UpscaleBody(pydantic.BaseModel, extra="forbid"):
    image: Any = pydantic.Field(description="A data: URL, or a file in a form.")
    upscaler: str = jobs.LANCZOS
    scale: float | None = pydantic.Field(None, ge=1, le=jobs.MAX_UPSCALE)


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
        return {"object": "list", "data": _add_ons_for(models.named(model).info.family)}

    @post_stream(_JOBS, openapi_extra=described(_JobBody, [*VALUE_FIELDS, *IMAGE_FIELDS]))
    async def generate(http: fastapi.Request, job: NewJob) -> Response:
        """Generate images, as `progress`, `image`, and `done` or `error`. Leaving cancels it."""
        options, sent, own = fields.read_options(await read_fields(http), IMAGE_FIELDS, ["model"])
        model = models.named(own.get("model"))
        with about("count"):
            check_whole(option("count"), options.get("count", 1), 1, MAX_IMAGES)
        request, uploads = Request(**options), open_uploads(sent, model.info.most_references)
        job.wants_preview = True
        return stream(job, _generated(jobs.GenerationTask(job, models, model, request, uploads)))

    @post_stream(_UPSCALES, openapi_extra=described(_UpscaleBody))
    async def upscale(http: fastapi.Request, job: NewJob) -> Response:
        """Enlarge an image. The events are those of /v1/jobs."""
        body = validated(_UpscaleBody, dict(await read_fields(http)))
        task = jobs.UpscaleTask(open_upload("image", body.image), body.upscaler, body.scale)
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
        terms = terms_of(http.scope)
        return json_response(await asyncio.to_thread(_recorded, models, model, image, terms))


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
        "add_ons": _add_ons_for(info.family),
        "preparations": PREPARATIONS[::-1] if importlib.util.find_spec("cv2") else [NONE],
    }


def _add_ons_for(family: str) -> list[dict[str, Any]]:
    """Describe the add-ons that are made for this family of models."""
    return [
        {"id": a.name, "object": "add_on", "kind": a.kind, "scale": a.scale, "modes": a.modes}
        for a in list_add_ons()
        if a.family in (None, family)
    ]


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


def _generated(task: jobs.GenerationTask) -> Iterator[str]:
    capabilities = task.model.pipeline.capabilities()
    for result in task.finished_images():
        yield _image_event(result, _to_generate(result, task.model.name, capabilities))


def _upscaled(models: ServedModels, task: jobs.UpscaleTask, job: Job) -> Iterator[str]:
    name = jobs.known_upscaler(task.upscaler)
    for result in task.finished_images(models, job):
        yield _image_event(result, _to_upscale(result, name, task.scale or result.scale))


def _image_event(result: Result | Upscaled, origin: Mapping[str, Any]) -> str:
    size = {"width": result.image.width, "height": result.image.height}
    return event_text("image", {"image": jobs.data_url(result.to_bytes()), **size, **origin})


def _plain_settings(request: Request, capabilities: Capabilities) -> dict[str, Any]:
    """Return the fields that have an effect, as the JSON that POST /v1/jobs takes."""
    settings: dict[str, Any] = {}
    for name, value in plain_fields(request).items():
        has_effect = name in capabilities.fields and value not in (None, _NO_EFFECT[name])
        if name in VALUE_FIELDS and has_effect:
            settings[name] = list(value) if isinstance(value, tuple) else value
    return settings | {name: str(settings[name]) for name in _LONG if name in settings}


def _to_generate(result: Result, model: str, capabilities: Capabilities) -> dict[str, Any]:
    """Return the part of an `image` event that tells how to generate the image again."""
    settings, files = _plain_settings(result.request, capabilities), {}
    options = settings | {name: int(settings[name]) for name in _LONG if name in settings}
    for name in IMAGE_FIELDS:
        if images := getattr(result.request, name):
            numbers = [f"-{n + 1}" for n in range(len(images))] if FIELDS[name].is_list else [""]
            files[name] = [f"{name.replace('_', '-')}{number}.png" for number in numbers]
            options[name] = files[name] if FIELDS[name].is_list else files[name][0]
    prompt = str(options.pop("prompt"))
    setup = {"refiner": capabilities.refiner} if "refiner_start" in options else {}
    flags = [word for name, value in (setup | options).items() for word in _flag(name, value)]
    words = [*_flag("model", model), *flags, "-o", _OUTPUT]
    words = [*words, "--", prompt] if prompt.startswith("-") else [prompt, *words]
    setup |= {"lora_folder": "models/loras"} if capabilities.loras else {}
    setup |= {"embedding_folder": "models/embeddings"} if capabilities.embeddings else {}
    opening = ", ".join([repr(model), *(f"{name}={value!r}" for name, value in setup.items())])
    lines = [
        "from ortdiffusion import Pipeline",
        "",
        f"with Pipeline({opening}) as pipe:",
        "    result = pipe.generate(",
        f"        {prompt!r},",
        *(f"        {name}={value!r}," for name, value in options.items()),
        "    )",
        f"    result.save({_OUTPUT!r})",
    ]
    code = {"command": shlex.join(["ortdiffusion", "generate", *words]), "python": "\n".join(lines)}
    return {"model": model, "seed": settings["seed"], "settings": settings, "files": files} | code


def _to_upscale(result: Upscaled, upscaler: str, scale: float) -> dict[str, Any]:
    """Return the part of an `image` event that tells how to upscale the image again."""
    origin: dict[str, Any] = dict.fromkeys(("model", "seed", "command", "python"))
    if upscaler not in RESIZERS and scale == result.scale:  # the command does no resizing
        words = ["ortdiffusion", "upscale", "image.png", *_flag("model", upscaler), "-o", _OUTPUT]
        call = f"upscale('image.png', {upscaler!r}).save({_OUTPUT!r})"
        origin["command"] = shlex.join(words)
        origin["python"] = f"from ortdiffusion import upscale\n\n{call}"
    settings = {"upscaler": upscaler, "scale": scale}
    return origin | {"settings": settings, "files": {"image": ["image.png"]}}


def _flag(name: str, value: Any) -> Iterator[str]:
    """Yield the words that set an option on the command line."""
    if isinstance(value, bool):
        yield as_flag(name, str(value))
        return
    if isinstance(value, list) and not FIELDS[name].is_list:
        value = ",".join(map(str, value))
    for item in value if isinstance(value, list) else [value]:
        text = ":".join(map(str, item)) if isinstance(item, list) else str(item)  # NAME:SCALE
        yield from [f"{as_flag(name)}={text}"] if text[:1] == "-" else [as_flag(name), text]


def _recorded(
    models: ServedModels, selected: ServedModel, image: Image.Image, terms: ApiTerms
) -> dict[str, Any]:
    """Return the answer of POST /v1/settings."""
    try:
        record = read_record(image)
    except InputError as error:
        return {"settings": None, "warnings": [terms.described(Message(error.template, "image"))]}
    repetition = Repetition(record)
    name = repetition.find_export("model", record.model, {m.name: m.info.folder for m in models})
    model = models.named(name) if name else selected
    capabilities, differences = model.pipeline.capabilities(), repetition.differences
    if record.refiner not in (None, capabilities.refiner):
        differences.append(Difference("refiner", record.refiner, "not installed"))
    repetition.find_files(adapter_folders_of(model.pipeline))
    settings = _plain_settings(repetition.request_for(model.info), capabilities)
    if capabilities.refiner and name and not record.refiner:
        settings["refiner_start"] = 1.0
    # LoRAs become tags. Embeddings are words of the prompt already.
    for file, scale in record.files.get("lora", ()):
        settings["prompt"] += f" <lora:{file_name(file)}:{scale}>"
    # A name that two files have isn't lacking. Generating reports that, with the remedy.
    listed = {"lora": capabilities.loras, "embedding": capabilities.embeddings}
    warnings = [
        _warning(d)
        for d in differences
        if d.reason == "unsupported"
        or (d.reason == "not installed" and file_name(d.value) not in listed.get(d.field, ()))
    ]
    renamed = {d.value for d in differences if d.reason == "renamed"}
    fingerprints = {a.name: a.fingerprint for a in list_add_ons() if a.name not in renamed}
    replaced = record.replaced_exports(fingerprints | {model.name: model.info.fingerprint})
    warnings += [Message(text, "model") for text in replaced]
    return {
        "model": model.name,
        "settings": settings,
        "pictures": {d.field: d.value for d in differences if d.reason == "not given"},
        "warnings": list(map(terms.described, warnings)),
    }


def _warning(difference: Difference) -> Message:
    field, value, reason, detail = difference
    if reason == "unsupported":
        needs = f" ({detail})" if detail else ""
        message = f"This setting can't be honoured: {field}: {str(value)[:60]}{needs}"
        return Message(message, option_name(field))
    row = FILE_FIELDS.get(field)
    cause = f"It was made with the {row.file if row else field} {value[:80]!r}"
    if not row:
        return Message(f"{cause}, which this server lacks, so the image will differ.", "model")
    return Message(f"{cause}, which this server lacks.", field if row.add_on else "prompt")
