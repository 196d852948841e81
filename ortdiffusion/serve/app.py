"""Putting the application together: one queue, a set of routes for each API, and the checks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ortdiffusion import OrtDiffusionError, Pipeline, __version__
from ortdiffusion.errors import check_function, check_whole
from ortdiffusion.serve import monitoring, page_routes
from ortdiffusion.serve.access import Access, check_key, read_origins
from ortdiffusion.serve.admission import Admission
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.job_api import routes as job_api
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.jobs.queue import JobQueue
from ortdiffusion.serve.openai_api import routes as openai_api
from ortdiffusion.serve.openapi import ERRORS, SECURITY
from ortdiffusion.serve.webui_api import routes as webui_api

_APIS = (job_api, openai_api, webui_api)


def create_app(
    pipeline: Pipeline | Sequence[Pipeline],
    *,
    api_key: str | None = None,
    queue: int = 16,
    max_pixels: int | None = None,
    safety_filter: Callable[[Image.Image], bool] | None = None,
    cors: str | Iterable[str] = (),
) -> fastapi.FastAPI:
    """Return an ASGI app that serves the page, our job routes, and OpenAI's and the web UI's APIs.

    Of several pipelines the first is the default, and idle ones are unloaded when memory is short.
    `queue` requests may wait. `max_pixels` is by default four times the largest model's own area,
    and at least 1792 x 1024. It bounds an image, after hires and outpainting, together with its
    references. Larger uploads are shrunk to it.
    `safety_filter` returns True for an image to withhold. It applies as well as the pipeline's.
    `cors` has the origins of other sites whose pages may call it.
    """
    check_whole("queue", queue, 0, 10_000)
    check_function("safety_filter", safety_filter)
    check_key(api_key)
    origins = read_origins(cors, api_key)
    pipelines = pipeline if isinstance(pipeline, Sequence) else [pipeline]
    models, metrics = Models(pipelines, max_pixels, safety_filter), monitoring.Metrics()
    jobs = JobQueue(metrics.count_job)
    app = fastapi.FastAPI(
        title="ortdiffusion",
        version=__version__,
        openapi_url=None,  # with it come pages that load scripts from other sites
        responses=ERRORS,
        generate_unique_id_function=lambda route: route.name,
    )
    page_routes.add_routes(app)
    monitoring.add_routes(app, metrics, models, jobs)
    for api in _APIS:
        api.add_routes(app, models, jobs)

    @app.get("/openapi.json", include_in_schema=False)
    def description() -> dict[str, Any]:
        described = app.openapi()
        if api_key:
            described["components"]["securitySchemes"] = SECURITY
            described["security"] = [{name: []} for name in SECURITY]
        return described

    for kind in (HttpError, OrtDiffusionError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    # From the innermost to the outermost.
    queued = [path for api in _APIS for path in api.QUEUED]
    app.add_middleware(Admission, queued=queued, places=queue + 1)
    app.add_middleware(Access, api_key=api_key, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(monitoring.AccessLog, routes=app.routes, metrics=metrics)
    return app


async def _error_response(http: fastapi.Request, error: Exception) -> fastapi.Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, "invalid_request", str(error.detail))
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = HttpError(400, "invalid_value", f"{fault['loc'][-1]}: {fault['msg']}.")
    return HttpError.of(error).response(http.scope)
