"""The routes of OpenAI's image API."""

import dataclasses
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Annotated, Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from PIL import Image
from starlette.exceptions import HTTPException

from ortdiffusion import OrtDiffusionError, Pipeline, Request, __version__
from ortdiffusion.errors import InputError, check_function, check_whole
from ortdiffusion.serve.admission import Admission
from ortdiffusion.serve.calls import Call, open_upload, read_call
from ortdiffusion.serve.errors import HttpError, ModerationError
from ortdiffusion.serve.jobs import JobQueue, Picture

_OPENAI_MODELS = ("dall-e", "gpt-image")  # clients name one by default
_LEAST_MAX_PIXELS = 1024 * 1024
_MAX_JSON_BYTES = 2 * 10**6  # holds the longest prompts, and parses without stalling the loop


async def _cleanup() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:  # ends with the response, or when the client leaves
        yield stack


_Cleanup = Annotated[ExitStack, fastapi.Depends(_cleanup)]


def create_app(
    pipeline: Pipeline,
    *,
    api_key: str | None = None,
    queue: int = 16,
    max_pixels: int | None = None,
    safety_filter: Callable[[Image.Image], bool] | None = None,
) -> fastapi.FastAPI:
    """Return an ASGI app that serves OpenAI's image API.

    `queue` requests may wait. `max_pixels` is by default four times the model's own area.
    `safety_filter` returns True for an image to withhold. It applies as well as the pipeline's.
    """
    info = pipeline.info
    if max_pixels is None:
        max_pixels = max(4 * info.width * info.height, _LEAST_MAX_PIXELS)
    check_whole("queue", queue, 0, 10_000)
    check_whole("max_pixels", max_pixels, 64, 2**26)
    check_function("safety_filter", safety_filter)
    if api_key is not None and not (api_key.isascii() and [api_key] == api_key.split()):
        raise InputError("The API key must be ASCII, with no spaces, and not empty. Use another.")
    jobs = JobQueue(pipeline, max_pixels, safety_filter)
    listed = {"id": info.name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    app = fastapi.FastAPI(title="ortdiffusion", version=__version__, openapi_url=None)
    app.add_middleware(Admission, api_key=api_key, places=queue + 1)
    for kind in (HttpError, OrtDiffusionError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    def check_model(name: str | None) -> None:
        if name and name != info.name and not name.startswith(_OPENAI_MODELS):
            raise HttpError(
                404, "model_not_found", f"This server has only {info.name!r}. Use that."
            )

    async def answer(kind: str, call: Call, request: Request, cleanup: ExitStack) -> Response:
        check_model(call.model)
        pictures = await jobs.start(call, request, cleanup)
        if call.stream:
            return StreamingResponse(_events(kind, call, pictures), media_type="text/event-stream")
        return JSONResponse(await _response_body(call, pictures))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [listed]}

    @app.get("/v1/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name)
        return listed

    @app.post("/v1/images/generations")
    async def generations(http: fastapi.Request, cleanup: _Cleanup) -> Response:
        return await answer("image_generation", *read_call(await _json_fields(http)), cleanup)

    @app.post("/v1/images/edits")
    async def edits(http: fastapi.Request, cleanup: _Cleanup) -> Response:
        fields, pictures = await _form_fields(http)
        call, request = read_call(fields)
        if "image" not in pictures:
            raise InputError("An edit needs an image. Upload it as multipart/form-data.")
        return await answer("image_edit", call, dataclasses.replace(request, **pictures), cleanup)

    return app


async def _json_fields(http: fastapi.Request) -> dict[str, Any]:
    if len(body := await http.body()) > _MAX_JSON_BYTES:
        raise HttpError(413, "body_too_large", "The JSON has over 2 MB. Shorten the prompts.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError('The body isn\'t a JSON object. Send {"prompt": "..."}.')
    return fields


async def _form_fields(http: fastapi.Request) -> tuple[dict[str, str], dict[str, Any]]:
    fields, pictures = {}, {}
    async with http.form(max_files=20, max_fields=100) as form:
        for name, value in form.multi_items():
            if isinstance(value, str):
                fields[name] = value
            elif (name := name.removesuffix("[]")) in ("image", "mask") and name not in pictures:
                pictures[name] = open_upload(name, await value.read())
            else:
                raise InputError("An edit takes one image, and at most one mask. Send only those.")
    return fields, pictures


def _image_fields(call: Call, picture: Picture) -> dict[str, Any]:
    return {"size": picture.size, "output_format": call.output_format, "background": "opaque"}


async def _response_body(call: Call, coming: AsyncIterator[Picture]) -> dict[str, Any]:
    pictures, withheld = [], {}
    try:
        async for picture in coming:
            pictures.append(picture)
    except ModerationError as error:
        if not pictures:
            raise
        withheld = {"flagged_seeds": error.seeds}
    start = f"data:image/{call.output_format};base64," if call.response_format == "url" else ""
    data = [{call.response_format: start + each.base64, "seed": each.seed} for each in pictures]
    return {
        "created": int(time.time()),
        "data": data,
        **_image_fields(call, pictures[0]),
        **withheld,
    }


async def _events(kind: str, call: Call, pictures: AsyncIterator[Picture]) -> AsyncIterator[str]:
    partials = itertools.count()
    try:
        async for picture in pictures:
            event: dict[str, Any] = {"type": f"{kind}.completed", "seed": picture.seed}
            if picture.seed is None:
                event = {"type": f"{kind}.partial_image", "partial_image_index": next(partials)}
            event |= {"created_at": int(time.time()), "quality": "auto", "b64_json": picture.base64}
            event |= _image_fields(call, picture)
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
    except HttpError as error:
        yield f"event: error\ndata: {json.dumps(error.body())}\n\n"


async def _error_response(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, "invalid_request", str(error.detail))
    return HttpError.of(error).response()
