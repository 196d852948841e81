"""Keeping ONNX Runtime out of the way when the process ends or forks.

Python ends a daemon thread by unwinding its stack, which aborts the process if the thread is inside
ONNX Runtime. A fork copies ONNX Runtime's locks as they are, and none of its threads.
"""

import atexit
import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Collection
from typing import Protocol

from ortdiffusion.errors import SetupError
from ortdiffusion.runtime.providers.selection import choose_provider, name_of
from ortdiffusion.runtime.providers.table import Provider

log = logging.getLogger(__name__)

_JOB_SECONDS = 3  # outside a graph, a job may be in a caller's filter, which need never return


class Pool(Protocol):
    job_lock: "threading.RLock"  # held during a job
    graph_lock: "threading.RLock"  # held while a graph loads, runs or unloads

    def cancel_job(self) -> None: ...


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_lock = threading.RLock()  # held while a pool is added or a provider starts
_held_for_fork: list[Pool] = []
_started_by: dict[str, int] = {}  # the process that first started each device's provider
_ending_thread: int | None = None


def register(pool: Pool) -> None:
    """Make exits and forks wait for this pool's graphs."""
    with _lock:
        _pools.add(pool)


def start_provider(
    name: str, allowed: Collection[str], settings: dict[str, str], for_qdq: bool
) -> Provider:
    """Like `choose_provider`, whose trial run exits, forks and other threads then wait for."""
    with _lock:
        for inherited in (each for each, pid in _started_by.items() if pid != os.getpid()):
            reason = (
                f"This process was forked from one that had started the {inherited} provider, "
                "whose driver doesn't survive a fork. To use it, open every pipeline after the "
                'fork, or start processes with multiprocessing\'s "spawn" method.'
            )
            if name == "auto":
                log.warning("%s", reason)
                allowed = [each for each in allowed if each != inherited]
            elif name_of(name) == inherited:
                raise SetupError(reason)
        chosen = choose_provider(name, allowed, settings, for_qdq)
        if chosen.is_gpu:
            _started_by[chosen.name] = os.getpid()
        return chosen


def is_ending_thread() -> bool:
    """Tell whether this thread is ending the process, so that no other will work again."""
    return _ending_thread == threading.get_ident()


def halt_if_ending() -> None:
    """Never return on a daemon thread whose process is ending. An error would only be noise."""
    if _ending_thread is not None and not is_ending_thread():
        threading.Event().wait()


class _Exit:
    """Stops every pool for good, when it is dropped.

    `atexit` drops its handlers after it has called them all, so those that draw still can, in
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
            pool.cancel_job()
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
