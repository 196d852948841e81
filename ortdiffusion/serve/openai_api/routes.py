"""The routes of OpenAI's image API."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse

from ortdiffusion.serve.bodies import read_fields
from ortdiffusion.serve.jobs.drawing import Drawing
from ortdiffusion.serve.jobs.fields import OPTIONS
from ortdiffusion.serve.jobs.models import Models, ServedModel
from ortdiffusion.serve.jobs.queue import Cleanup, JobQueue
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES
from ortdiffusion.serve.openai_api.answers import events, response_body
from ortdiffusion.serve.openai_api.calls import Call, read_call
from ortdiffusion.serve.openai_api.edits import take_uploads, with_our_mask
from ortdiffusion.serve.openai_api.pictures import pictures
from ortdiffusion.serve.openapi import EVENTS, body_of

_GENERATIONS, _EDITS = QUEUED = ("/v1/images/generations", "/v1/images/edits")
_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image")  # clients name one by default


def add_routes(app: fastapi.FastAPI, models: Models, queue: JobQueue) -> None:
    get, post = (partial(method, tags=["OpenAI"]) for method in (app.get, app.post))
    created = int(time.time())
    extras = OPTIONS | dict.fromkeys(ADD_ON_PICTURES, str | list[str])
    uploads = {"image": str | list[str], "images": list[dict[str, str]], "mask": str}
    described = partial(body_of, Call, takes_forms=True, streams=True)

    def chosen(name: object) -> ServedModel:
        is_openais = isinstance(name, str) and name.startswith(_OPENAI_MODELS)
        return models.named(None if is_openais and name not in models else name)

    def listed(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": created, "owned_by": "local"}

    async def answer(kind: str, http: fastapi.Request, cleanup: ExitStack) -> Response:
        fields = await read_fields(http)
        name = dict(fields).get("model")
        model = chosen(name if isinstance(name, str) else None)  # or `read_call` refuses it
        uploads, fields = take_uploads(fields, model.info.most_references, kind == "image_edit")
        call, request, warnings = read_call(fields, model.info.has_alpha)
        if call.model and call.model != model.name:
            how = "has only" if len(list(models)) == 1 else "then draws with"
            warnings.append(f"model is ignored: this server {how} {model.name!r}.")
        drawing = Drawing(model, request, uploads, partial(with_our_mask, model.info.has_alpha))
        job = drawing.job(warnings=warnings)
        coming = queue.add(job, partial(pictures, models, drawing, call, job), cleanup)
        await anext(coming)  # so that a stream's request is refused with a status too
        drawn = (each async for each in coming if each)
        if call.stream:
            return StreamingResponse(events(kind, call, job, drawn), media_type=EVENTS)
        return JSONResponse(await response_body(call, job, drawn))

    @get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """List the served models. The first is the default."""
        return {"object": "list", "data": list(map(listed, models))}

    @get("/v1/models/{name}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return listed(chosen(name))

    @post(_GENERATIONS, openapi_extra=described(optional=extras))
    async def generate_images(http: fastapi.Request, cleanup: Cleanup) -> Response:
        return await answer("image_generation", http, cleanup)

    @post(_EDITS, openapi_extra=described(optional=extras | uploads))
    async def edit_images(http: fastapi.Request, cleanup: Cleanup) -> Response:
        """Edit, repaint or combine pictures, which are files in a form or data: URLs in JSON."""
        return await answer("image_edit", http, cleanup)
