"""One thread for all of a pipeline's work.

Callers only wait, so they can be many, and each can be interrupted while a graph runs. CUDA graphs
also need to be replayed by the thread that recorded them.
"""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from ortdiffusion.errors import CancelledError, SetupError
from ortdiffusion.runtime.engine import process
from ortdiffusion.runtime.providers.selection import onnxruntime

T = TypeVar("T")
_Tasks: TypeAlias = "queue.SimpleQueue[_Task | None]"
_POLL_SECONDS = 0.02


class Cancellation:
    """Stops one generation, when `cancel` is called or any of these events is set."""

    def __init__(self, *events: threading.Event | None) -> None:
        self._events = [event for event in events if event is not None]
        self.run_options = onnxruntime().RunOptions()

    def cancel(self) -> None:
        self.run_options.terminate = True  # read before each operator

    def check(self) -> None:
        if self.run_options.terminate or any(map(threading.Event.is_set, self._events)):
            raise CancelledError("The generation was cancelled.") from None


class _Task:
    """A job and its outcome. Plain locks cost each step less than a `Future` does."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self.job, self.result = job, None
        self.context = contextvars.copy_context()  # so that a log handler can tell whose job it is
        self.errors: list[BaseException] = []
        self.claim = threading.Lock()  # the worker's to run it, or the caller's to drop it
        self.unfinished = threading.Lock()
        self.unfinished.acquire()
        self.is_done = False

    def run(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                self.result = self.context.run(self.job)
            except BaseException as error:
                self.errors.append(error)
            self.is_done = True
            self.unfinished.release()


class Worker:
    """Jobs run in the order they come, and a step is one job, so generations take turns."""

    def __init__(self) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        # Not an executor, which refuses work once the main thread has ended.
        thread = threading.Thread(
            target=_work, args=[self._tasks], name="ortdiffusion", daemon=True
        )
        thread.start()
        self._ident, self._pid = thread.ident, os.getpid()
        self.stop = weakref.finalize(self, self._tasks.put, None)
        self.stop.atexit = False

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that has the thread."""
        return os.getpid() != self._pid

    def run(self, job: Callable[[], T], cancellation: Cancellation) -> T:
        if self.is_inherited:
            raise SetupError(
                "This pipeline was opened before the process forked, and only the parent can use "
                "it. Open the pipeline after the fork, as in a pool's initializer."
            )
        if threading.get_ident() == self._ident and self.stop.alive:  # from a log handler, say
            return job()
        if process.is_ending_thread():  # from a __del__
            return job()
        task = _Task(job)
        try:
            self._tasks.put(task)
            while not task.unfinished.acquire(timeout=_POLL_SECONDS):
                cancellation.check()
        except BaseException:  # Ctrl-C too
            process.halt_if_ending()
            cancellation.cancel()
            if not task.claim.acquire(blocking=False) and not task.is_done:
                task.unfinished.acquire()
            task.errors.clear()
            raise
        process.halt_if_ending()
        if task.errors:
            raise task.errors.pop()  # or it would hold itself, and the frames that it came through
        return cast(T, task.result)


def _work(tasks: _Tasks) -> None:
    while task := tasks.get():
        task.run()
        del task  # it holds the pipeline
