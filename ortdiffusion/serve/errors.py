"""Errors and warnings as clients get them: in OpenAI's form, and in the terms of each API."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from ortdiffusion import errors
from ortdiffusion.errors import FlaggedError, InputError, OrtDiffusionError
from ortdiffusion.files import without_folders
from ortdiffusion.interop import webui
from ortdiffusion.messages import Message, as_flag, warn, worded
from ortdiffusion.options import OPTIONS, PIPELINE_OPTIONS

log = logging.getLogger(__name__)

_ROUTES = "/v1/images/"  # what messages name routes by, which is no path on this machine


class ErrorDetails(pydantic.BaseModel):
    message: str
    type: str
    param: str | None = pydantic.Field(description="The field at fault, if there is one.")
    code: str


class ErrorBody(pydantic.BaseModel):
    error: ErrorDetails


class ApiTerms:
    """How the messages for one request name its options.

    The page sends `Prefer: labels`, for the labels of its controls in place of the fields' names.
    """

    def __init__(self, scope: Scope) -> None:
        self.is_web_ui = route_path(scope).startswith("/sdapi/")
        self.names = dict(webui.API_NAMES if self.is_web_ui else {})  # where they aren't ours
        self.prompts = ""  # which a message may quote, even where they look like a path
        self._prefers_labels = Headers(scope=scope).get("prefer") == "labels"

    def param(self, field: str | None) -> str | None:
        """Return the client's name for a field, or None if no client can set it."""
        return None if not field or field in PIPELINE_OPTIONS else self.names.get(field, field)

    def text(self, template: str) -> str:
        """Return a message in these terms, with each path cut to its last name."""
        text = worded(template, self._style)[:1000]
        printable = text.encode(errors="replace").decode()  # a file's name may be any bytes
        return without_folders(printable, [self.prompts, _ROUTES])

    def described(self, message: Message | OrtDiffusionError) -> dict[str, Any]:
        return {"message": self.text(message.template), "param": self.param(message.field)}

    def _style(self, name: str, value: str | None) -> str:
        if name in PIPELINE_OPTIONS:
            return as_flag(name, value)
        if self._prefers_labels:
            return as_label(name, value)
        in_json = value.lower() if value in ("True", "False") else value
        return f"`{self.param(name)}`" if value is None else f"`{self.param(name)}: {in_json}`"


class HttpError(OrtDiffusionError):
    """An error with its status, and a code for programs."""

    flagged_seeds: Sequence[int] = ()

    def __init__(
        self, status: int, code: str, template: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(template)
        self.status, self.code, self.headers = status, code, headers

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        # The queue reports a job that its client cancelled. Any other ended with its pipeline.
        if isinstance(error, errors.CancelledError | errors.ClosedError):
            message = "The server is shutting down. Send the request again later."
            return cls(503, "shutting_down", message, {"Connection": "close"})
        is_servers_fault = isinstance(error, errors.ModelError | errors.SetupError)
        if isinstance(error, InputError | FlaggedError) and not is_servers_fault:
            seeds = error.seeds if isinstance(error, FlaggedError) else ()
            refusal = cls(400, "moderation_blocked" if seeds else "invalid_value", error.template)
            refusal.field, refusal.flagged_seeds = error.field, seeds
            return refusal
        # Such messages name the server's files, so only its log gets them.
        log.error(Message(f"A request failed: {getattr(error, 'template', error)}"))
        message = "The image couldn't be generated. See the server's log."
        return cls(500, "generation_failed", message)

    def body(self, terms: ApiTerms) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = terms.described(self) | {"type": kind, "code": self.code}
        if self.flagged_seeds:  # as OpenAI reports the images that its own moderation blocks
            error["type"] = "image_generation_user_error"
            error["moderation_details"] = {"moderation_stage": "output", "categories": []}
            error["flagged_seeds"] = self.flagged_seeds
        # The web UI's clients look in `detail`.
        return {"error": error} | ({"detail": error["message"]} if terms.is_web_ui else {})

    def response(self, scope: Scope) -> Response:
        return json_response(self.body(terms_of(scope)), self.status, self.headers)


def terms_of(scope: Scope) -> ApiTerms:
    """Return a request's one `ApiTerms`, which its route may add to."""
    terms: ApiTerms = scope.setdefault("ortdiffusion.terms", ApiTerms(scope))
    return terms


def warn_ignored(field: str, reason: str) -> None:
    warn(f"{field} is ignored: {reason}.", field)


def as_label(name: str, value: str | None = None) -> str:
    """Return an option as the page shows it, such as “Hires scale: 2”."""
    label = OPTIONS[name].label if name in OPTIONS else name.capitalize()
    shown = {"True": "on", "False": "off"}.get(str(value), str(value).strip('"'))
    return f"“{label}”" if value is None else f"“{label}: {shown}”"


def route_path(scope: Scope) -> str:
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return JSON in ASCII. Names of files and images' records may hold what UTF-8 can't."""
    return Response(json.dumps(content), status, headers, media_type="application/json")


def event_text(kind: str, content: Mapping[str, Any]) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **content})}\n\n"
