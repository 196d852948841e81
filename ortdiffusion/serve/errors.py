"""Errors, in the form that OpenAI's clients read."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import pydantic
from fastapi.responses import JSONResponse
from starlette.types import Scope

from ortdiffusion.errors import (
    CancelledError,
    ClosedError,
    FlaggedError,
    InputError,
    ModelError,
    SetupError,
)

log = logging.getLogger(__name__)


class Fault(pydantic.BaseModel):
    message: str
    type: str
    param: str | None = pydantic.Field(description="The field at fault, on the job routes.")
    code: str


class ErrorBody(pydantic.BaseModel):
    error: Fault


def route_path(scope: Scope) -> str:
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path


def event_text(kind: str, content: Mapping[str, Any]) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **content})}\n\n"


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: dict[str, str] | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers, self.param = status, code, headers, param

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, FlaggedError):
            return ModerationError(error)
        # The queue reports a job that its client cancelled. Any other ended with its pipeline.
        if isinstance(error, CancelledError | ClosedError):
            return ShutdownError()
        if isinstance(error, InputError) and not isinstance(error, ModelError | SetupError):
            return cls(400, "invalid_value", str(error))
        # Such messages name the server's files, so only its log gets them.
        log.error("A request failed: %s", error)
        return cls(500, "generation_failed", "The image couldn't be drawn. See the server's log.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:1000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> JSONResponse:
        body = self.body()
        if route_path(scope).startswith("/sdapi/"):  # where the web UI's clients look
            body["detail"] = body["error"]["message"]
        return JSONResponse(body, self.status, self.headers)

    def event(self, **further: Any) -> str:
        return event_text("error", self.body() | further)


class JobCancelledError(HttpError):
    def __init__(self) -> None:
        super().__init__(409, "cancelled", "The job was cancelled.")


class ShutdownError(HttpError):
    def __init__(self) -> None:
        message = "The server is shutting down. Send the request again later."
        super().__init__(503, "shutting_down", message, {"Connection": "close"})


class ModerationError(HttpError):
    """Flagged images, as OpenAI reports those that its own moderation blocks."""

    def __init__(self, error: FlaggedError) -> None:
        super().__init__(400, "moderation_blocked", str(error))
        self.seeds = list(error.seeds)

    def body(self) -> dict[str, Any]:
        details = {
            "type": "image_generation_user_error",
            "moderation_details": {"moderation_stage": "output", "categories": []},
            "flagged_seeds": self.seeds,
        }
        return {"error": super().body()["error"] | details}
