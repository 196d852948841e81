"""Errors, in the form that OpenAI's clients read."""

import json
import logging
from typing import Any

from fastapi.responses import JSONResponse

from ortdiffusion.errors import (
    CancelledError,
    ClosedError,
    FlaggedError,
    InputError,
    ModelError,
    SetupError,
)

log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, FlaggedError):
            return ModerationError(error)
        # A job is cancelled for a client that is still there only when its pipeline closes.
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
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)

    def event(self) -> str:
        return f"event: error\ndata: {json.dumps(self.body())}\n\n"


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
