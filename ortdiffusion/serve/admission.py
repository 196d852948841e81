"""The checks before a request is read: its key, its size, and a free place in the queue."""

import asyncio
import hmac
import math
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortdiffusion.serve.errors import HttpError

MAX_BODY_BYTES = 25 * 10**6
_UPLOAD_SECONDS = 120


class Admission:
    """ASGI middleware that admits requests, and cancels the handler of a client that has left."""

    def __init__(self, app: ASGIApp, api_key: str | None, places: int) -> None:
        self._app, self._key, self._free = app, api_key, places
        self._last_left, self._interval = 0.0, 1.0  # the seconds between places coming free

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        try:
            if is_http and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
                self._check_key(Headers(scope=scope))
            if is_http and scope["method"] == "POST":
                await self._admit(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        except HttpError as error:
            await error.response()(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise HttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
        elif "origin" in headers:  # or any page that the user visits could draw here
            message = "Web pages can't use a server that has no key. Start it with --api-key."
            raise HttpError(403, "origin_refused", message)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        stated = Headers(scope=scope).get("content-length", "")
        _check_size(int(stated[:20]) if stated.isascii() and stated.isdigit() else 0)
        if not self._free:
            wait = {"Retry-After": str(math.ceil(self._interval))}
            raise HttpError(429, "queue_full", "The queue is full. Try again shortly.", wait)
        self._free -= 1
        arrived = time.monotonic()
        try:
            if (body := await _read_body(receive)) is not None:
                await self._until_client_leaves(scope, body, receive, send)
        finally:
            self._free += 1
            now = time.monotonic()
            self._interval = (self._interval + now - max(arrived, self._last_left)) / 2
            self._last_left = now

    async def _until_client_leaves(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        answered = False

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        handler = asyncio.ensure_future(self._app(scope, replay.get, answer))
        leaving = asyncio.ensure_future(receive())  # after the body, only that can come
        try:
            await asyncio.wait([handler, leaving], return_when=asyncio.FIRST_COMPLETED)
            if handler.done() or answered:
                await handler
        finally:
            handler.cancel()
            leaving.cancel()


async def _read_body(receive: Receive) -> bytes | None:
    """Return the request's body, or None if the client has left."""
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_size(len(body))
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise HttpError(408, "upload_too_slow", "The body took too long. Send it again.") from None
    return None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body has over {MAX_BODY_BYTES // 10**6} MB. Send a smaller image."
        raise HttpError(413, "body_too_large", message)
