"""Doing jobs in order of arrival, off the event loop, with their progress and cancelling."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

import fastapi

from ortdiffusion.errors import CancelledError
from ortdiffusion.paths import without_folders
from ortdiffusion.serve.errors import HttpError, JobCancelledError, ModerationError

T = TypeVar("T")


_MAX_WARNINGS = 50
# These tell of the server's machine, which is no concern of a caller's.
_ABOUT_THE_MACHINE = ("ortdiffusion.runtime.engine.", "ortdiffusion.runtime.providers.")
# A pipeline does each job in the context of the thread that asked for it.
_current: ContextVar["_Collector"] = ContextVar("collector")


class _Collector(logging.Handler):
    def __init__(self, warnings: list[str], prompts: str) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._prompts = warnings, prompts

    def emit(self, record: logging.LogRecord) -> None:
        if _current.get(None) is self and not record.name.startswith(_ABOUT_THE_MACHINE):
            message = for_the_caller(record.getMessage(), self._prompts)
            if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                self._warnings.append(message)


@contextmanager
def collecting(warnings: list[str], prompts: str) -> Iterator[None]:
    """Add to `warnings` those that this thread causes. The server's log still gets them."""
    logger, collector = logging.getLogger("ortdiffusion"), _Collector(warnings, prompts)
    handlers: list[logging.Handler] = [collector]
    if not logger.hasHandlers():  # Python prints warnings only while there is no handler
        handlers.append(logging.StreamHandler())
        handlers[-1].setLevel(logging.WARNING)
    token = _current.set(collector)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        _current.reset(token)


def is_for_the_log(record: logging.LogRecord) -> bool:
    """Tell whether it isn't a warning for a caller, which may quote that caller's prompts."""
    is_callers = record.levelno == logging.WARNING and _current.get(None) is not None
    return not is_callers or record.name.startswith(_ABOUT_THE_MACHINE)


def for_the_caller(message: str, prompts: str) -> str:
    """Return the message with each path cut to its last name, unless it quotes the prompts."""
    printable = message[:1000].encode(errors="replace").decode()  # a file's name may be any bytes
    return without_folders(printable, [prompts])


_END = object()


async def _cleanup() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


# A route's argument that ends with the response, or when the client leaves.
Cleanup = Annotated[ExitStack, fastapi.Depends(_cleanup)]


class Progress(NamedTuple):
    step: int = 0
    steps: int = 0  # unknown until the first is done
    seconds_left: float | None = None
    preview: str | None = None  # a PNG or a JPEG, as a data: URL


@dataclass(eq=False)
class Job:
    """What the loop and the working thread both know of one request."""

    model: str  # a served model's name, or "" for upscaling
    prompts: str = ""
    warnings: list[str] = field(default_factory=list)  # grows while it runs
    owner: object = None  # for an API whose clients can't name a job
    has_unsure_owner: bool = False  # whether other clients may look like its owner
    wants_preview: bool = False
    id: str = field(default_factory=lambda: secrets.token_urlsafe(18))  # only its client is told
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: Progress = field(default_factory=Progress)
    images: int = 0
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    _last_step: float | None = None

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
        self.progress = Progress(step, steps, left, before.preview)


class _Entry(NamedTuple):
    work: Callable[[], Iterable[Any]]
    # Unbounded, so that a client who reads slowly holds up no other.
    events: asyncio.Queue[Any]


class JobQueue:
    """Does one job at a time, since alternating their steps would only make all of them late.

    Only the event loop may call it. `on_end` gets each job, and "done", "cancelled" or "failed".
    """

    def __init__(self, on_end: Callable[[Job, str], None]) -> None:
        self._entries: dict[Job, _Entry] = {}  # the first is running
        self._on_end = on_end

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def place_of(self, job: Job) -> int:
        """Return how many jobs are ahead of it."""
        return list(self._entries).index(job) if job in self._entries else 0

    def add(
        self, job: Job, work: Callable[[], Iterable[T]], cleanup: ExitStack
    ) -> AsyncIterator[T]:
        """Return what `work` will yield when its turn has come. `cleanup` cancels it."""
        entry = self._entries[job] = _Entry(work, asyncio.Queue())
        cleanup.callback(self.cancel, job)
        self._start_first()
        return _received(job, entry.events)

    def cancel(self, job: Job) -> None:
        """A running job stays first until its thread ends, or clients could start many at once."""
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
            with collecting(job.warnings, job.prompts):
                for event in work():
                    loop.call_soon_threadsafe(events.put_nowait, event)

        def end(running: asyncio.Future[None]) -> None:
            self._end(job, running.exception())
            self._start_first()

        loop.run_in_executor(None, run).add_done_callback(end)

    def _end(self, job: Job, error: BaseException | None) -> None:
        is_cancelled = isinstance(error, CancelledError) and job.cancel.is_set()
        last = JobCancelledError() if is_cancelled else error or _END
        self._entries.pop(job).events.put_nowait(last)
        self._on_end(job, "cancelled" if is_cancelled else "failed" if error else "done")


async def gathered(images: AsyncIterator[T]) -> tuple[list[T], HttpError | None]:
    """Return a job's images for one answer, and the error if it was cancelled or withheld some."""
    finished: list[T] = []
    try:
        async for image in images:
            finished.append(image)
    except (JobCancelledError, ModerationError) as error:
        if isinstance(error, ModerationError) and not finished:
            raise
        return finished, error
    return finished, None


async def _received(job: Job, events: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while (event := await events.get()) is not _END:
        if isinstance(event, BaseException):
            error = HttpError.of(event)
            error.args = (for_the_caller(str(error), job.prompts),)
            raise error
        yield event
