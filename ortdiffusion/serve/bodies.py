"""Receiving requests' bodies within a bound on memory, parsing them, and writing answers."""

import asyncio
import json
import string
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from ortdiffusion.errors import InputError
from ortdiffusion.serve.errors import HttpError

MAX_BODY_BYTES = 25 * 10**6
_MAX_TEXT_BYTES = 2 * 10**6  # holds the longest prompts, and parses without stalling the loop
_MAX_FIELDS = 100
_UPLOAD_SECONDS = 120
_CONNECTION_BYTES = 100_000  # counted for each upload, so that empty ones are bounded too
_BASE64 = f"{string.ascii_letters}{string.digits}+/".encode()


class BodyReader:
    """Has room for some whole bodies. When that runs out, the longest silent upload is dropped."""

    def __init__(self, bodies: int) -> None:
        self._room = bodies * MAX_BODY_BYTES
        self._sizes: dict[asyncio.Timeout, int] = {}  # the most recently heard from last

    async def read(self, receive: Receive) -> bytes | None:
        """Return a request's body, or None if the client has left."""
        body, deadline = bytearray(), asyncio.timeout(_UPLOAD_SECONDS)
        try:
            async with deadline:
                while True:
                    self._hold(deadline, len(body) + _CONNECTION_BYTES)
                    if (message := await receive())["type"] != "http.request":
                        return None
                    body += message.get("body", b"")
                    check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            reason = "The body took too long. Send it again."
            raise HttpError(408, "upload_too_slow", reason, {"Connection": "close"}) from None
        finally:
            self._room += self._sizes.pop(deadline, 0)
            body.clear()  # an error's traceback would hold it

    def _hold(self, deadline: asyncio.Timeout, size: int) -> None:
        self._room += self._sizes.pop(deadline, 0) - size
        self._sizes[deadline] = size
        while self._room < 0:
            self._room += self._sizes.pop(stalled := next(iter(self._sizes)))
            if not stalled.expired():
                stalled.reschedule(0)


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body has over {MAX_BODY_BYTES // 10**6} MB. Send a smaller image."
        raise HttpError(413, "body_too_large", message)


def check_text_size(size: int) -> None:
    if size > _MAX_TEXT_BYTES:
        message = "The fields have over 2 MB, apart from images. Shorten the prompts."
        raise HttpError(413, "body_too_large", message)


def json_response(content: object) -> Response:
    """Return it in ASCII. Names of files and images' records may hold what UTF-8 can't."""
    return Response(json.dumps(content), media_type="application/json")


async def _json_fields(http: Request) -> list[tuple[str, Any]]:
    body = await http.body()
    # A parsed list takes many times its bytes, and each of its items needs punctuation.
    check_text_size(len(body.translate(None, _BASE64)))
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError('The body isn\'t a JSON object. Send {"prompt": "..."}.')
    if len(fields) > _MAX_FIELDS:
        raise InputError(f"The body has over {_MAX_FIELDS} fields. Send fewer.")
    return list(fields.items())


async def read_fields(http: Request) -> list[tuple[str, Any]]:
    """Return the fields of JSON or of a form, whose files become bytes."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _json_fields(http)
    limits = {"max_files": 20, "max_fields": _MAX_FIELDS, "max_part_size": MAX_BODY_BYTES}
    async with http.form(**limits) as form:
        return [
            (name, value if isinstance(value, str) else await value.read())
            for name, value in form.multi_items()
        ]
