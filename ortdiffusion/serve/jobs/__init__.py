"""The one queue under every API: jobs in order of arrival, with progress and cancelling."""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

import fastapi

from ortdiffusion.errors import CancelledError
from ortdiffusion.messages import Message, collecting
from ortdiffusion.serve.errors import ApiTerms, HttpError, terms_of

T = TypeVar("T")
CANCELLED = "cancelled"  # an outcome, and an error's code
_END = object()


class JobProgress(NamedTuple):
    step: int = 0
    steps: int = 0  # unknown until the first is done
    seconds_left: float | None = None
    preview: str | None = None  # a JPEG, as a data: URL


@dataclass(eq=False)
class Job:
    """What the event loop and the working thread both know of one request."""

    terms: ApiTerms
    model: str = ""  # a served model's name, or "" for upscaling
    warnings: list[Message] = field(default_factory=list)  # grows while it runs
    owner: object = None  # for an API whose clients can't name a job
    has_unsure_owner: bool = False  # whether other clients may look like its owner
    wants_preview: bool = False
    id: str = field(default_factory=lambda: secrets.token_urlsafe(18))  # only its client is told
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: JobProgress = field(default_factory=JobProgress)
    images: int = 0
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    _last_step: float | None = None

    @property
    def state(self) -> str:
        return "queued" if self.started is None else "running"

    def warning_texts(self) -> list[str]:
        return [self.terms.text(warning.template) for warning in self.warnings]

    def check_wanted(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("The job was cancelled.")

    def advance(self, step: int, steps: int) -> None:
        """Note a step. The first isn't timed, since it includes loading."""
        now, before, left = time.monotonic(), self.progress, None
        if self._last_step is not None:
            left = (now - self._last_step) * (steps - step)
            if before.seconds_left is not None and before.step < steps:
                expected = before.seconds_left * (steps - step) / (steps - before.step)
                left = expected + (left - expected) / 4
        self._last_step = now
        self.progress = JobProgress(step, steps, left, before.preview)


async def _new_job(http: fastapi.Request) -> AsyncIterator[Job]:
    job = Job(terms_of(http.scope))
    try:
        with collecting(job.warnings):
            yield job
    finally:
        http.app.state.queue.cancel(job)


# A route's argument: a job that gets the route's warnings, and is cancelled if the client leaves.
NewJob = Annotated[Job, fastapi.Depends(_new_job)]


class JobQueue:
    """Does one job at a time, since alternating their steps would only make all of them late.

    Only the event loop may call it. `on_end` gets each job, and "done", "cancelled" or "failed".
    """

    def __init__(self, on_end: Callable[[Job, str], None]) -> None:
        # Each job's work, and what that has yielded. The first is running.
        self._entries: dict[Job, tuple[Iterator[Any], asyncio.Queue[Any]]] = {}
        self._on_end = on_end

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def place_of(self, job: Job) -> int:
        """Return how many jobs are ahead of this one."""
        return list(self._entries).index(job) if job in self._entries else 0

    def add(self, job: Job, work: Iterator[T]) -> AsyncIterator[T]:
        """Return what the generator `work` will yield, off the event loop, when its turn comes."""
        events: asyncio.Queue[Any] = asyncio.Queue()  # unbounded, so a slow client holds up none
        self._entries[job], job.arrived = (work, events), time.monotonic()
        self._start_first()
        return _received(events)

    def cancel(self, job: Job) -> None:
        """End a job. A running one keeps its place until it stops, or many could run at once."""
        job.cancel.set()
        if job in self._entries and job.started is None:
            self._end(job, CancelledError())

    def _start_first(self) -> None:
        job = next(iter(self._entries), None)
        if job is None or job.started is not None:
            return
        job.started, loop = time.monotonic(), asyncio.get_running_loop()
        work, events = self._entries[job]

        def run() -> None:
            with collecting(job.warnings):
                for event in work:
                    loop.call_soon_threadsafe(events.put_nowait, event)

        def end(running: asyncio.Future[None]) -> None:
            self._end(job, running.exception())
            self._start_first()

        loop.run_in_executor(None, run).add_done_callback(end)

    def _end(self, job: Job, error: BaseException | None) -> None:
        outcome = "failed" if error else "done"
        if isinstance(error, CancelledError) and job.cancel.is_set():
            outcome, error = CANCELLED, HttpError(409, CANCELLED, "The job was cancelled.")
        _, events = self._entries.pop(job)
        events.put_nowait(error or _END)
        self._on_end(job, outcome)


async def gathered(images: AsyncIterator[T]) -> tuple[list[T], HttpError | None]:
    """Return a job's images for one answer, and the error if it was cancelled or withheld some."""
    finished: list[T] = []
    try:
        async for image in images:
            finished.append(image)
    except HttpError as error:
        if error.code == CANCELLED or (error.flagged_seeds and finished):
            return finished, error
        raise
    return finished, None


async def _received(events: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while (event := await events.get()) is not _END:
        if isinstance(event, BaseException):
            raise HttpError.of(event)
        yield event
