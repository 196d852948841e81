"""Admitting a request: who may call, the size of its body, and a place in the queue."""

import asyncio
import base64
import hmac
import ipaddress
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortdiffusion.errors import CancelledError, InputError
from ortdiffusion.messages import option
from ortdiffusion.serve.errors import HttpError, event_text, route_path, terms_of
from ortdiffusion.serve.fields import EVENTS, MAX_BODY_BYTES

ANY_ORIGIN = "*"
_PUBLIC = re.compile(r"/|/page/[^/]+|/health|/openapi\.json")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PLACES_BESIDE = 4
_UPLOAD_SECONDS = 120
_CONNECTION_BYTES = 100_000  # counted for each upload, so that empty ones are bounded too
_WITHOUT_BODY = ("/interrupt",)


def user_name(header: str) -> bytes:
    """Return the name in an Authorization header, or nothing."""
    name, _, password = _basic_pair(header).partition(b":")
    return name if password else b""  # or it is the key


class ResponseSender:
    """Sends a response on, and notes how far it has come."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None  # until it has started
        self.is_stream = self.has_ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            self.status, self.is_stream = message["status"], kind.startswith(EVENTS)
        else:
            self.has_ended = not message.get("more_body")
        await self._send(message)


class Access:
    """The check of who may call: clients with the key, or if none is set, no other site's page."""

    def __init__(self, api_key: str | None, cors: str | Iterable[str]) -> None:
        if api_key is not None and not (api_key.isascii() and [api_key] == api_key.split()):
            message = "The API key must be ASCII, with no spaces, and not empty. Use another."
            raise InputError(message, field="api_key")
        self.origins = list(map(_origin, [cors] if isinstance(cors, str) else cors))
        if ANY_ORIGIN in self.origins and api_key is None:
            raise InputError(
                f"With '*' for {option('cors')} and no key, every site that you visit could "
                f"generate here. Add {option('api_key')}, or name the origins.",
                field="cors",
            )
        self._key, self._hosts = api_key, {origin.partition("://")[2] for origin in self.origins}

    def check(self, scope: Scope) -> None:
        if scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(route_path(scope)):
            return
        headers = Headers(scope=scope)
        if self._key:
            _check_authorization(headers.get("authorization", ""), self._key)
        else:
            self._check_page(headers, scope["method"])

    def _check_page(self, headers: Headers, method: str) -> None:
        """Refuse other sites' pages, even one that has pointed its own name at this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        is_our_host = host in self._hosts or _is_address(host)
        if origin is not None:
            is_ours = is_our_host and origin.lower().partition("://")[2] == host
            is_allowed = is_ours or origin in self.origins
        else:  # a page's GET to its own origin states none, and every browser's name has Gecko
            is_page = "referer" in headers or "Gecko" in headers.get("user-agent", "")
            is_allowed = is_our_host or method != "GET" or not is_page
        if not is_allowed:
            message = (
                "This server has no key, so it refuses pages other than its own at localhost or an "
                "IP address. Start it with --api-key, or with --cors and this page's origin."
            )
            raise HttpError(403, "origin_refused", message)


class Admission:
    """ASGI middleware that admits requests, and cancels the handler of a client that has left.

    Only the `queued` paths take a place in the queue, so the others answer while it is full.
    """

    def __init__(self, app: ASGIApp, access: Access, queued: Collection[str], places: int) -> None:
        self._app, self._access, self._queued = app, access, queued
        self._in_queue = _Places(places, "The queue is full.")
        self._beside = _Places(_PLACES_BESIDE, "The server is busy reading other images.")
        self._bodies = _BodyReader(places + 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._access.check(scope)
            if scope["method"] == "POST":
                await self._until_shutdown(scope, receive, ResponseSender(send))
            else:
                await self._app(scope, receive, send)
        except HttpError as error:
            await error.response(scope)(scope, receive, send)

    async def _until_shutdown(
        self, scope: Scope, receive: Receive, response: ResponseSender
    ) -> None:
        try:
            await self._admit(scope, receive, response)
        except asyncio.CancelledError:  # how a server that stops ends its last requests
            shutdown = HttpError.of(CancelledError())
            if response.status is None:
                raise shutdown from None
            if response.has_ended or not response.is_stream:
                raise
            event = event_text("error", shutdown.body(terms_of(scope)))
            await response({"type": "http.response.body", "body": event.encode()})

    async def _admit(self, scope: Scope, receive: Receive, response: ResponseSender) -> None:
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
        self, scope: Scope, body: bytes, receive: Receive, response: ResponseSender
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


def _origin(text: str) -> str:
    """Return an origin as browsers write it."""
    if text == ANY_ORIGIN:
        return text
    if not (parts := _ORIGIN.fullmatch(text.strip().lower())):
        raise InputError(
            f"{text!r} isn't an origin for {option('cors')}. Give a scheme and a host, with any "
            "port and no path, as in http://localhost:3000.",
            field="cors",
        )
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def _is_address(host: str) -> bool:
    """Return True if a Host header names a machine without asking DNS."""
    name = re.sub(r":[0-9]*$", "", host)
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return name == "localhost"
    return True


def _basic_pair(header: str) -> bytes:
    scheme, _, given = header.partition(" ")
    try:
        return base64.b64decode(given) if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _check_authorization(header: str, key: str) -> None:
    scheme, _, given = header.partition(" ")
    keys = [given.strip().encode("latin-1")] if scheme.lower() == "bearer" else []
    if pair := _basic_pair(header):
        # Some clients have one box for `user:password`, and people put the key alone in it.
        keys = [pair.partition(b":")[2], pair, pair.removesuffix(b":")]
    if not any(hmac.compare_digest(given, key.encode()) for given in keys):
        message = (
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as the "
            "password of basic authentication."
        )
        # Never Basic: a browser would then keep the key, and add it to other sites' requests.
        raise HttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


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
