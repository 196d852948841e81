"""One thread for all of a pipeline's work, and keeping it safe when the process ends or forks.

Callers only wait, so they can be many, and each can be interrupted while a graph runs. CUDA graphs
also need to be replayed by the thread that recorded them.

Python ends a daemon thread by unwinding its stack, which aborts the process if the thread is
inside ONNX Runtime. A fork copies ONNX Runtime's locks as they are, and none of its threads.
"""

import atexit
import contextvars
import ctypes
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeVar, cast

from ortdiffusion.errors import CancelledError, SetupError
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.engine.selection import choose_provider, name_of, onnxruntime

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 0.02
_JOB_SECONDS = 3  # outside a graph, a job may be in a caller's filter, which need never return


class Pool(Protocol):
    """What exits and forks need of a `SessionPool`."""

    job_lock: "threading.RLock"  # held during a job
    graph_lock: "threading.RLock"  # held while a graph loads, runs or unloads
    cancellation: "Cancellation"  # of the present job


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_lock = threading.RLock()  # held while a pool is added or a provider starts
_held_for_fork: list[Pool] = []
_started_by: dict[str, int] = {}  # the process that first started each device's provider
_ending_thread: int | None = None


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


class Worker:
    """A thread that runs jobs in order. A step is one job, so generations take turns."""

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[_Task | None]()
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
        if _is_ending_thread():  # from a __del__
            return job()
        task = _Task(job)
        try:
            self._tasks.put(task)
            while not task.unfinished.acquire(timeout=_POLL_SECONDS):
                cancellation.check()
        except BaseException:  # Ctrl-C too
            _halt_if_ending()
            cancellation.cancel()
            if not task.claim.acquire(blocking=False) and not task.is_done:
                task.unfinished.acquire()
            task.errors.clear()
            raise
        _halt_if_ending()
        if task.errors:
            raise task.errors.pop()  # or it would hold itself, and the frames that it came through
        return cast(T, task.result)


def register(pool: Pool) -> None:
    """Make exits and forks wait for this pool's graphs."""
    with _lock:
        _pools.add(pool)


def start_provider(
    name: str, allowed: Collection[str], settings: dict[str, str], for_qdq: bool
) -> Provider:
    """Return what `choose_provider` does, while exits, forks and other threads wait for it."""
    with _lock:
        for inherited in (started for started, pid in _started_by.items() if pid != os.getpid()):
            reason = (
                f"This process was forked from one that had started the {inherited} provider, "
                "whose driver doesn't survive a fork. To use it, open every pipeline after the "
                'fork, or start processes with multiprocessing\'s "spawn" method.'
            )
            if name == "auto":
                log.warning("%s", reason)
                allowed = [other for other in allowed if other != inherited]
            elif name_of(name) == inherited:
                raise SetupError(reason, field="provider")
        chosen = choose_provider(name, allowed, settings, for_qdq)
        if chosen.is_gpu:
            _started_by[chosen.name] = os.getpid()
        return chosen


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


def _work(tasks: queue.SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        task.run()
        del task  # it holds the pipeline


def _is_ending_thread() -> bool:
    """Return whether this thread is ending the process, so that no other will work again."""
    return _ending_thread == threading.get_ident()


def _halt_if_ending() -> None:
    """Never return on a daemon thread whose process is ending. An error would only be noise."""
    if _ending_thread is not None and not _is_ending_thread():
        threading.Event().wait()


class _Exit:
    """Stops every pool for good, when it is dropped.

    `atexit` drops its handlers after it has called them all, so those that generate still can, in
    whatever order they were registered.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        global _ending_thread
        if threading.main_thread().is_alive():  # multiprocessing drops the handlers in a child
            return
        _lock.acquire()
        _ending_thread = threading.get_ident()
        for pool in (pools := list(_pools)):
            pool.cancellation.cancel()
        for pool in pools:
            pool.job_lock.acquire(timeout=_JOB_SECONDS)
            pool.graph_lock.acquire()


def _before_fork() -> None:
    _lock.acquire()
    for pool in list(_pools):
        pool.graph_lock.acquire()
        _held_for_fork.append(pool)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().graph_lock.release()
    _lock.release()


def _after_fork_in_child() -> None:
    for pool in _pools:
        # Never freed, even at exit: a session would wait for threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    _pools.clear()
    _after_fork()


atexit.register(_Exit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
