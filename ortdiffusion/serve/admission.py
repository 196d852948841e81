"""The checks before a request is handled: its key, its size, and a free place in the queue."""

import asyncio
import hmac
import math
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortdiffusion.serve.bodies import BodyReader, check_size
from ortdiffusion.serve.errors import HttpError, ShutdownError


class _Response:
    """Sends a response on, and notes how far it has come."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_started = self.is_stream = self.has_ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            self.has_started, self.is_stream = True, kind.startswith("text/event-stream")
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)


class Admission:
    """ASGI middleware that admits requests, and cancels the handler of a client that has left."""

    def __init__(self, app: ASGIApp, api_key: str | None, places: int) -> None:
        self._app, self._key, self._free = app, api_key, places
        self._bodies = BodyReader(places + 1)
        self._last_left, self._interval = 0.0, 1.0  # the seconds between places coming free

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        try:
            if is_http and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
                self._check_key(Headers(scope=scope))
            if is_http and scope["method"] == "POST":
                await self._until_shutdown(scope, receive, _Response(send))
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

    async def _until_shutdown(self, scope: Scope, receive: Receive, response: _Response) -> None:
        try:
            await self._admit(scope, receive, response)
        except asyncio.CancelledError:  # how a server that stops ends its last requests
            if not response.has_started:
                raise ShutdownError from None
            if response.has_ended or not response.is_stream:
                raise
            await response({"type": "http.response.body", "body": ShutdownError().event().encode()})

    async def _admit(self, scope: Scope, receive: Receive, response: _Response) -> None:
        stated = Headers(scope=scope).get("content-length", "")
        check_size(int(stated[:20]) if stated.isascii() and stated.isdigit() else 0)
        self._check_for_place()  # spares the client an upload in vain
        if (body := await self._bodies.read(receive)) is None:
            return
        self._check_for_place()
        self._free -= 1
        arrived = time.monotonic()
        try:
            await self._until_client_leaves(scope, body, receive, response)
        finally:
            self._free += 1
            now = time.monotonic()
            self._interval = (self._interval + now - max(arrived, self._last_left)) / 2
            self._last_left = now

    def _check_for_place(self) -> None:
        if not self._free:
            wait = {"Retry-After": str(math.ceil(self._interval))}
            raise HttpError(429, "queue_full", "The queue is full. Try again shortly.", wait)

    async def _until_client_leaves(
        self, scope: Scope, body: bytes, receive: Receive, response: _Response
    ) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, replay.get, response))
        leaving = asyncio.ensure_future(receive())  # after the body, only that can come
        try:
            await asyncio.wait([handler, leaving], return_when=asyncio.FIRST_COMPLETED)
            if handler.done() or response.has_ended:
                await handler
        finally:
            handler.cancel()
            leaving.cancel()
