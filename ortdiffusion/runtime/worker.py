"""One thread for all of a pipeline's work.

Callers only wait, so they can be many, and each can be interrupted while a graph runs. CUDA graphs
also need to be replayed by the thread that recorded them.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar

from ortdiffusion.errors import CancelledError
from ortdiffusion.runtime.providers import onnxruntime

T = TypeVar("T")
_Jobs: TypeAlias = "queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]"
_POLL_SECONDS = 0.02


class Cancellation:
    """Of one generation, by `cancel` or by any of these events."""

    def __init__(self, *events: threading.Event | None) -> None:
        self._events = [event for event in events if event is not None]
        self.run_options = onnxruntime().RunOptions()

    def cancel(self) -> None:
        self.run_options.terminate = True  # read before each operator

    def check(self) -> None:
        if self.run_options.terminate or any(event.is_set() for event in self._events):
            raise CancelledError("The generation was cancelled.") from None


class Worker:
    """Jobs run in the order they come, and a step is one job, so generations take turns."""

    def __init__(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        # Not an executor, which refuses work once the main thread has ended.
        self._thread = threading.Thread(
            target=_work, args=(self._jobs,), name="ortdiffusion", daemon=True
        )
        self._thread.start()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False

    def run(self, job: Callable[[], T], cancellation: Cancellation) -> T:
        cancellation.check()
        if threading.current_thread() is self._thread:  # from a log handler, say
            return job()
        future: Future[T] = Future()
        try:
            self._jobs.put((future, job))
            while not _is_done_soon(future):
                cancellation.check()
        except BaseException:  # Ctrl-C too
            cancellation.cancel()
            if not future.cancel():
                wait([future])
            raise
        try:
            return future.result()
        finally:
            del future  # or its error would hold itself, and the frames that it came through


def _is_done_soon(future: Future[Any]) -> bool:
    try:
        future.exception(_POLL_SECONDS)
    except TimeoutError:
        return False
    return True


def _work(jobs: _Jobs) -> None:
    while task := jobs.get():
        future, job = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        del task, future, job  # they hold the pipeline
