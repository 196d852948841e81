"""Putting the application together: one queue, the page, each API's routes, and the checks."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ortdiffusion import OrtDiffusionError, Pipeline, __version__
from ortdiffusion.errors import about, check_function, check_whole
from ortdiffusion.messages import option, worded
from ortdiffusion.options import FIELDS, GROUPS
from ortdiffusion.request import DEFAULTS
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.serve import job_api, monitoring, openai_api, webui_api
from ortdiffusion.serve.admission import Access, Admission
from ortdiffusion.serve.errors import ErrorBody, HttpError, as_label
from ortdiffusion.serve.jobs import JobQueue, ServedModels

_APIS = (job_api, openai_api, webui_api)
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "basic": {"type": "http", "scheme": "basic", "description": "The key is the password."},
}
_FOLDER = Path(__file__).with_name("page")
# Not guessed, since Windows' registry may call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; connect-src 'self' blob: data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could mix old and new scripts
}


def create_app(
    pipeline: Pipeline | Sequence[Pipeline],
    *,
    api_key: str | None = None,
    queue: int = 16,
    max_pixels: int | None = None,
    safety_filter: Filter | None = None,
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
    with about("queue"):
        check_whole(option("queue"), queue, 0, 10_000)
    check_function("safety_filter", safety_filter)
    access = Access(api_key, cors)
    pipelines = pipeline if isinstance(pipeline, Sequence) else [pipeline]
    models, metrics = ServedModels(pipelines, max_pixels, safety_filter), monitoring.Metrics()
    app = fastapi.FastAPI(
        title="ortdiffusion",
        version=__version__,
        openapi_url=None,  # with it come pages that load scripts from other sites
        responses={"default": {"model": ErrorBody, "description": "The cause, and a remedy."}},
        generate_unique_id_function=lambda route: route.name,
    )
    jobs = app.state.queue = JobQueue(metrics.count_job)
    _add_page_routes(app)
    monitoring.add_routes(app, metrics, models, jobs)
    for api in _APIS:
        api.add_routes(app, models, jobs)

    @app.get("/openapi.json", include_in_schema=False)
    def description() -> dict[str, Any]:
        described = app.openapi()
        if api_key:
            described["components"]["securitySchemes"] = _SECURITY
            described["security"] = [{name: []} for name in _SECURITY]
        return described

    for kind in (OrtDiffusionError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    # From the innermost to the outermost.
    queued = [path for api in _APIS for path in api.QUEUED]
    app.add_middleware(Admission, access=access, queued=queued, places=queue + 1)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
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


def _add_page_routes(app: fastapi.FastAPI) -> None:
    files = {path.name: path.read_bytes for path in _FOLDER.glob("*") if path.suffix in _TYPES}
    files["options.js"] = _options_script

    @app.get("/page/{name}", include_in_schema=False)
    def page_file(name: str) -> fastapi.Response:
        if name not in files:
            raise HttpError(404, "invalid_request", "The page has no such file. Reload it.")
        return fastapi.Response(files[name](), 200, _HEADERS, _TYPES[Path(name).suffix])

    @app.get("/", include_in_schema=False)
    def page() -> fastapi.Response:
        return page_file("index.html")


def _options_script() -> bytes:
    """Return the table of options as a module, since the page builds its form before any call."""
    rows = {
        name: {
            "label": row.label,
            "kind": "file" if row.file else row.kind.__name__,
            "help": worded(row.help, as_label),
            "group": next((group for group in GROUPS if name in GROUPS[group]), None),
            "default": None if name == "prompt" else DEFAULTS[name],
            "limits": row.limits,
            "choices": list(row.choices),
            "needs": [need.options for need in row.needs],
        }
        for name, row in FIELDS.items()
    }
    return f"export const OPTIONS = {json.dumps(rows)};\n".encode()
