"""Serving the page's files."""

from pathlib import Path

import fastapi

from ortdiffusion.serve.errors import HttpError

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


def add_routes(app: fastapi.FastAPI) -> None:
    files = {path.name: path for path in _FOLDER.glob("*") if path.suffix in _TYPES}

    @app.get("/page/{name}", include_in_schema=False)
    def page_file(name: str) -> fastapi.Response:
        if not (path := files.get(name)):
            raise HttpError(404, "invalid_request", "The page has no such file. Reload it.")
        return fastapi.Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    @app.get("/", include_in_schema=False)
    def page() -> fastapi.Response:
        return page_file("index.html")
