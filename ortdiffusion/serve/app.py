"""The routes of OpenAI's image API."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Annotated, Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from PIL import Image
from starlette.exceptions import HTTPException

from ortdiffusion import OrtDiffusionError, Pipeline, __version__
from ortdiffusion.errors import InputError, check_function, check_whole
from ortdiffusion.serve.add_ons import listing
from ortdiffusion.serve.admission import Admission
from ortdiffusion.serve.answers import events, response_body
from ortdiffusion.serve.bodies import read_fields
from ortdiffusion.serve.calls import read_call
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.jobs import Job, JobQueue
from ortdiffusion.serve.uploads import take_uploads

_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image")  # clients name one by default
_LEAST_MAX_PIXELS = 1792 * 1024  # the largest of OpenAI's standard sizes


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

    `queue` requests may wait. `max_pixels` is by default four times the model's own area, and at
    least 1792 x 1024. It bounds an image, after hires and outpainting, together with its
    references. Larger uploads are shrunk to it.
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

    async def answer(kind: str, http: fastapi.Request, cleanup: ExitStack) -> Response:
        is_edit = kind == "image_edit"
        uploads, fields = take_uploads(await read_fields(http), info.most_references, is_edit)
        job = Job(*read_call(fields, info.has_alpha), uploads)
        check_model(job.call.model)
        if job.call.model and job.call.model != info.name:
            job.warnings.append(f"model is ignored: this server has only {info.name!r}.")
        pictures = await jobs.start(job, cleanup)
        if job.call.stream:
            lines = events(kind, job, info.name, pictures)
            return StreamingResponse(lines, media_type="text/event-stream")
        return JSONResponse(await response_body(job, info.name, pictures))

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

    @app.get("/v1/add-ons")
    def add_ons() -> dict[str, Any]:  # not async, since it reads files
        return {"object": "list", "data": listing(info.family)}

    @app.post("/v1/images/generations")
    async def generations(http: fastapi.Request, cleanup: _Cleanup) -> Response:
        return await answer("image_generation", http, cleanup)

    @app.post("/v1/images/edits")
    async def edits(http: fastapi.Request, cleanup: _Cleanup) -> Response:
        return await answer("image_edit", http, cleanup)

    return app


async def _error_response(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, "invalid_request", str(error.detail))
    return HttpError.of(error).response()
