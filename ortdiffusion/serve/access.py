"""Who may call: those with the key, or without one all but other sites' pages."""

import base64
import hmac
import ipaddress
import re
from collections.abc import Collection, Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ortdiffusion.errors import InputError
from ortdiffusion.messages import option
from ortdiffusion.serve.errors import HttpError, route_path

ANY_ORIGIN = "*"
_PUBLIC = re.compile(r"/|/page/[^/]+|/health|/openapi\.json")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key.isascii() and [api_key] == api_key.split()):
        message = "The API key must be ASCII, with no spaces, and not empty. Use another."
        raise InputError(message, field="api_key")


def read_origins(given: str | Iterable[str], api_key: str | None) -> list[str]:
    """Return the origins as browsers write them."""
    origins = []
    for text in [given] if isinstance(given, str) else given:
        if parts := _ORIGIN.fullmatch(text.strip().lower()):
            scheme, host, port = parts.groups("")
            origins.append(f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}")
        elif text != ANY_ORIGIN:
            raise InputError(
                f"{text!r} isn't an origin for {option('cors')}. Give a scheme and a host, with "
                "any port and no path, as in http://localhost:3000.",
                field="cors",
            )
        elif api_key is None:
            raise InputError(
                f"With '*' for {option('cors')} and no key, every site that you visit could "
                f"generate here. Add {option('api_key')}, or name the origins.",
                field="cors",
            )
        else:
            origins.append(ANY_ORIGIN)
    return origins


class Access:
    """ASGI middleware that refuses all other callers. The page's own files are open to all."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app, self._key, self._origins = app, api_key, origins
        self._hosts = {origin.partition("://")[2] for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not _is_public(scope):
            try:
                headers = Headers(scope=scope)
                if self._key:
                    _check_authorization(headers.get("authorization", ""), self._key)
                else:
                    self._check_page(headers, scope["method"])
            except HttpError as error:
                return await error.response(scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_page(self, headers: Headers, method: str) -> None:
        """Refuse other sites' pages, even one that has pointed its own name at this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        is_our_host = host in self._hosts or _is_address(host)
        if origin is not None:
            is_ours = is_our_host and origin.lower().partition("://")[2] == host
            is_allowed = is_ours or origin in self._origins
        else:  # a page's GET to its own origin states none, and every browser's name has Gecko
            is_page = "referer" in headers or "Gecko" in headers.get("user-agent", "")
            is_allowed = is_our_host or method != "GET" or not is_page
        if not is_allowed:
            message = (
                "This server has no key, so it refuses pages other than its own at localhost or an "
                "IP address. Start it with --api-key, or with --cors and this page's origin."
            )
            raise HttpError(403, "origin_refused", message)


def _is_public(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") and bool(_PUBLIC.fullmatch(route_path(scope)))


def _is_address(host: str) -> bool:
    """Tell whether a Host header names a machine without asking DNS."""
    name = re.sub(r":[0-9]*$", "", host)
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return name == "localhost"
    return True


def user_name(header: str) -> bytes:
    """Return the name in an Authorization header, or nothing."""
    name, _, password = _basic_pair(header).partition(b":")
    return name if password else b""  # or it is the key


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
