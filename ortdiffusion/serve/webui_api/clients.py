"""Telling the web UI's clients apart. Its API has neither sessions nor job ids."""

import hashlib
import re
from typing import NamedTuple

from starlette.requests import Request

from ortdiffusion.serve.access import user_name
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.jobs.queue import Job, JobQueue

# Only headers that stay the same over a client's requests, or it would lose its options. The Host
# keeps out a site that has pointed its name at us.
_OWN_HEADERS = ("host", "authorization", "accept-language")
_ADDRESS_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip", "cf-connecting-ip")
_PROXY_HEADERS = ("via", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-port")
# webuiapi, for one, sets options with the first of these libraries and may draw with the second.
_PYTHON_AGENT = re.compile(r"python-requests/\S+|Python/\S+ aiohttp/\S+")
_PORT = re.compile(r"(\.[0-9]+|\]):[0-9]+")  # which some proxies add, and each connection changes


class Client(NamedTuple):
    key: bytes
    is_hidden: bool  # behind a proxy that passes on no address, and without a user name


async def client_of(http: Request) -> Client:
    headers = http.headers
    addresses = [_PORT.sub(r"\1", ",".join(headers.getlist(name))) for name in _ADDRESS_HEADERS]
    site = headers.get("origin") or headers.get("referer", "")
    agent = _PYTHON_AGENT.sub("Python", headers.get("user-agent", "")[:1000])
    facts = (http.client and http.client.host, addresses, agent, site.split("/")[:3])
    key = hashlib.sha256(ascii((facts, *map(headers.get, _OWN_HEADERS))).encode()).digest()
    # By default nginx adds no header, but speaks HTTP/1.0, as no client does.
    is_proxied = any(map(headers.get, _PROXY_HEADERS)) or http.scope["http_version"] == "1.0"
    is_named = any(addresses) or user_name(headers.get("authorization", ""))
    return Client(key, is_proxied and not is_named)


class ClientJobs:
    """Each client's jobs.

    Two jobs at once under one key may be those of two users of one program. Neither then has
    previews or can be interrupted, even after the other has ended.
    """

    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue

    def of(self, client: Client) -> list[Job]:
        return [job for job in self._queue if job.owner == client.key]

    def claim(self, client: Client, job: Job) -> None:
        """Make the client the owner of a job that is about to be queued."""
        others = [each for each in self.of(client) if not each.cancel.is_set()]
        job.owner = client.key
        job.has_unsure_owner = client.is_hidden or bool(others)
        for each in others:
            each.has_unsure_owner = True

    def interrupt(self, client: Client) -> None:
        for job in self.of(client):
            if job.has_unsure_owner and not job.cancel.is_set():
                message = (
                    "The job may be another client's, so it goes on. To cancel your own, close its "
                    "connection. To use interrupt, give each client its own user name, and send "
                    "one request at a time."
                )
                raise HttpError(409, "client_unclear", message)
            self._queue.cancel(job)
