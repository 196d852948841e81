"""The access log and Prometheus's metrics. Neither holds anything that a client wrote."""

import logging
import time
from collections.abc import Sequence
from functools import partial

import fastapi
import prometheus_client as prometheus
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ortdiffusion.serve.admission import ResponseSender
from ortdiffusion.serve.jobs import Job, JobQueue, ServedModels

log = logging.getLogger("ortdiffusion.serve.access")  # the documented name

_CLIENT_LEFT = 499  # as nginx logs it
_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_UNLOGGED = ("/health", "/metrics")  # machines ask for these all day


class Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()  # its own, since a process may have two apps
        prometheus.ProcessCollector(registry=self.registry)
        counter = partial(prometheus.Counter, namespace="ortdiffusion", registry=self.registry)
        histogram = partial(
            prometheus.Histogram, namespace="ortdiffusion", registry=self.registry, buckets=_SECONDS
        )
        self.requests = counter("requests", "HTTP requests.", ["method", "route", "status"])
        self.request_seconds = histogram("request_seconds", "Time to answer in full.", ["route"])
        self._jobs = counter("jobs", "Jobs that have ended.", ["model", "outcome"])
        self._images = counter("images", "Finished images.", ["model"])
        self._wait_seconds = histogram("wait_seconds", "Time in the queue, before a job's start.")
        self._job_seconds = histogram("job_seconds", "Time that a finished job ran.", ["model"])

    def count_job(self, job: Job, outcome: str) -> None:
        self._jobs.labels(job.model, outcome).inc()
        self._images.labels(job.model).inc(job.images)
        if job.started is not None:
            self._wait_seconds.observe(job.started - job.arrived)
            if outcome == "done":
                self._job_seconds.labels(job.model).observe(time.monotonic() - job.started)


def add_routes(
    app: fastapi.FastAPI, metrics: Metrics, models: ServedModels, queue: JobQueue
) -> None:
    gauge = partial(prometheus.Gauge, namespace="ortdiffusion", registry=metrics.registry)
    gauge("queue_length", "Jobs that are running or waiting.").set_function(queue.__len__)
    loaded = gauge("model_loaded", "1 while a model has graphs in memory.", ["model"])
    for model in models:
        loaded.labels(model.name).set_function(partial(getattr, model.pipeline, "is_loaded"))

    @app.get("/health", tags=["Monitoring"], openapi_extra={"security": [{}]})
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", tags=["Monitoring"], response_class=fastapi.responses.PlainTextResponse)
    async def prometheus_metrics() -> fastapi.Response:
        text = prometheus.generate_latest(metrics.registry)
        return fastapi.Response(text, media_type="text/plain; version=0.0.4")


class AccessLog:
    """ASGI middleware that logs and counts each request, under its route and not its path."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute], metrics: Metrics) -> None:
        self._app, self._routes, self._metrics = app, routes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, route = self._route(scope)
        response, start = ResponseSender(send), time.monotonic()
        try:
            await self._app(scope, receive, response)
        except Exception:
            response.status = 500
            raise
        finally:
            status = response.status or _CLIENT_LEFT
            seconds = time.monotonic() - start
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
            if route not in _UNLOGGED or status != 200:
                now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                address = (scope.get("client") or ["-"])[0]
                log.info("%s %s %s %s %d %.3f", now, address, method, route, status, seconds)

    def _route(self, scope: Scope) -> tuple[str, str]:
        for route in self._routes:
            if route.matches(scope)[0] == Match.FULL:
                return scope["method"], getattr(route, "path", "") or "/"
        return "OPTIONS" if scope["method"] == "OPTIONS" else "-", "-"
