"""Admitting a request: its body, within bounds on memory and time, and a place in the queue."""

import asyncio
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortdiffusion.errors import CancelledError
from ortdiffusion.serve.errors import HttpError, event_text, route_path, terms_of
from ortdiffusion.serve.fields import EVENTS, MAX_BODY_BYTES

_PLACES_BESIDE = 4
_UPLOAD_SECONDS = 120
_CONNECTION_BYTES = 100_000  # counted for each upload, so that empty ones are bounded too
_WITHOUT_BODY = ("/interrupt",)


class Admission:
    """ASGI middleware that admits requests, and cancels the handler of a client that has left.

    Only the `queued` paths take a place in the queue, so the others answer while it is full.
    """

    def __init__(self, app: ASGIApp, queued: Collection[str], places: int) -> None:
        self._app, self._queued = app, queued
        self._in_queue = _Places(places, "The queue is full.")
        self._beside = _Places(_PLACES_BESIDE, "The server is busy reading other images.")
        self._bodies = _BodyReader(places + 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and scope["method"] == "POST":
                await self._until_shutdown(scope, receive, _Response(send))
            else:
                await self._app(scope, receive, send)
        except HttpError as error:
            await error.response(scope)(scope, receive, send)

    async def _until_shutdown(self, scope: Scope, receive: Receive, response: "_Response") -> None:
        try:
            await self._admit(scope, receive, response)
        except asyncio.CancelledError:  # how a server that stops ends its last requests
            shutdown = HttpError.of(CancelledError())
            if not response.has_started:
                raise shutdown from None
            if response.has_ended or not response.is_stream:
                raise
            event = event_text("error", shutdown.body(terms_of(scope)))
            await response({"type": "http.response.body", "body": event.encode()})

    async def _admit(self, scope: Scope, receive: Receive, response: "_Response") -> None:
        length = Headers(scope=scope).get("content-length", "")
        _check_size(int(length[:20]) if length.isascii() and length.isdigit() else 0)
        places = self._in_queue if (path := route_path(scope)) in self._queued else self._beside
        if path.endswith(_WITHOUT_BODY):
            return await self._app(scope, receive, response)
        places.check()  # spares the client an upload in vain
        if (body := await self._bodies.read(receive)) is not None:
            with places.taken():
                await self._until_client_leaves(scope, body, receive, response)

    async def _until_client_leaves(
        self, scope: Scope, body: bytes, receive: Receive, response: "_Response"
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


class _Response:
    """Sends a response on, and notes how far it has come."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_started = self.is_stream = self.has_ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            self.has_started, self.is_stream = True, kind.startswith(EVENTS)
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)


class _Places:
    """Counts the requests that are being handled, each of which holds its body."""

    def __init__(self, count: int, refusal: str) -> None:
        self._free, self._refusal = count, refusal
        self._last_left, self._interval = 0.0, 1.0  # the seconds between places coming free

    def check(self) -> None:
        if not self._free:
            wait = {"Retry-After": str(math.ceil(self._interval))}
            raise HttpError(429, "queue_full", f"{self._refusal} Try again shortly.", wait)

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.check()
        self._free -= 1
        arrived = time.monotonic()
        try:
            yield
        finally:
            self._free += 1
            now = time.monotonic()
            self._interval = (self._interval + now - max(arrived, self._last_left)) / 2
            self._last_left = now


class _BodyReader:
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
                    _check_size(len(body))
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


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body has over {MAX_BODY_BYTES // 10**6} MB. Send a smaller image."
        raise HttpError(413, "body_too_large", message)
