"""A pipeline's loaded graphs, and the one thread that runs them, even at an exit or a fork.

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
import re
import threading
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from ortdiffusion.arrays import Values, require_finite
from ortdiffusion.errors import (
    CancelledError,
    GenerationError,
    ModelError,
    OrtDiffusionError,
    OutOfMemoryError,
    SetupError,
    first_line,
)
from ortdiffusion.manifest import Part
from ortdiffusion.messages import option
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine import binding
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.machine import release_memory, trim_heap, usable_threads
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.engine.selection import choose_provider, name_of, onnxruntime
from ortdiffusion.runtime.engine.sessions import (
    Observer,
    Overrides,
    Session,
    SessionFactory,
    StaticSessions,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

_NOT_FINITE = "Try a lower guidance or an fp32 export, and check the files with `info --verify`."
_FOREIGN = "Check that graph with the tool that made it."  # the remedy for a `replace`d one
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.?)?memory|bad.alloc|failed to allocate|alloc_failed|available memory of"
    r"|8007000E|max buffer size",
    re.IGNORECASE,
)
_SMALL_AREA = 96 * 96  # of the input of TAESD, whose maps then take under 0.5 GB
_POLL_SECONDS = 0.02
_JOB_SECONDS = 3  # outside a graph, a job may be in a caller's filter, which need never return

_pools: weakref.WeakSet["SessionPool"] = weakref.WeakSet()
_lock = threading.RLock()  # held while a pool is added or a provider starts
_held_for_fork: list["SessionPool"] = []
_started_by: dict[str, int] = {}  # the process that first started each device's provider
_ending_thread: int | None = None


class Cancellation:
    """The signal to stop one generation, once `cancel` is called or any of these events is set."""

    def __init__(self, *events: threading.Event | None) -> None:
        self._events = [event for event in events if event is not None]
        self.run_options = onnxruntime().RunOptions()

    def cancel(self) -> None:
        self.run_options.terminate = True  # read before each operator

    def check(self) -> None:
        if self.run_options.terminate or any(map(threading.Event.is_set, self._events)):
            raise CancelledError("The generation was cancelled.") from None


class SessionPool:
    """A pipeline's sessions, each loaded when it first runs. For one thread at a time."""

    def __init__(
        self,
        provider: Provider,
        threads: int | None,
        low_memory: bool,
        exact: bool = False,
        overrides: Overrides | None = None,
        allows_kernels: bool = True,
    ) -> None:
        self._wants_kernels = allows_kernels and provider.name == "cpu"
        self.provider = provider
        self.low_memory = low_memory
        self.observer: Observer = None
        threads = threads or usable_threads()
        self._factory = SessionFactory(provider, threads, exact, overrides or Overrides())
        self.card = self._factory.card
        self._sessions: dict[Path, Session | StaticSessions] = {}
        self.cancellation = Cancellation()  # of the present job
        self.job_lock = threading.RLock()  # held during a job
        self.graph_lock = threading.RLock()  # held while a graph loads, runs or unloads
        with _lock:
            _pools.add(self)  # so that exits and forks wait for its graphs

    @property
    def expects_kernels(self) -> bool:
        return self._wants_kernels and kernels.available().instructions is not None

    def runs_kernels(self, part: Part) -> bool:
        """Return whether a part's graphs for the CPU kernels are taken. This may compile those."""
        if not self._wants_kernels:
            return False
        with self.graph_lock:
            return kernels.loaded(kernels.library_for(part)).instructions is not None

    @property
    def loaded(self) -> list[Path]:
        return list(self._sessions)

    @property
    def loaded_parts(self) -> set[Path]:
        """The folder of each part that has a graph loaded."""
        return {path.parent for path in self._sessions}

    def run_job(self, cancellation: Cancellation, job: Callable[[], T]) -> T:
        """Do a job whose runs stop if it is cancelled."""
        outer, self.cancellation = self.cancellation, cancellation
        try:
            with self.job_lock:
                cancellation.check()
                return job()
        except MemoryError as error:
            raise OutOfMemoryError(
                f"There isn't enough memory. Try a smaller image, or a lower {option('count')}."
            ) from error
        finally:
            self.cancellation = outer

    def run(self, graph: GraphFile, inputs: Values, keep: bool) -> Values:
        """Run a graph. If memory runs out, unload the others and try again."""
        options = self.cancellation.run_options
        is_peak = self._is_peak(graph, inputs)
        if is_peak:
            if self.provider.name == "cpu":  # a mapped graph loads again at once
                self.unload(lambda other: other.is_mapped and other.reads_prompts)
            self.shrink_arenas()
        try:
            try:
                with self.graph_lock:
                    outputs = self._session(graph).run(inputs, keep, self.observer, options)
            except Exception as error:
                self.cancellation.check()
                _explain(error, graph, GenerationError, "run", f"Try {option('provider', 'cpu')}.")
            finally:
                if is_peak:
                    self.shrink_arenas()
                    trim_heap()
        except OutOfMemoryError:
            if all(graph.runs_with(session.graph) for session in self._sessions.values()):
                raise
        else:
            remedy = _FOREIGN if graph.part.replaced_by else _NOT_FINITE
            for values in () if keep else outputs.values():
                require_finite(values, graph.name, remedy)
            return outputs
        log.warning("Out of memory: holding one graph at a time from here on.")
        self.low_memory = True
        self.unload()
        return self.run(graph, inputs, keep)

    def unload(self, unwanted: Callable[[GraphFile], bool] = lambda graph: True) -> None:
        paths = [path for path, session in self._sessions.items() if unwanted(session.graph)]
        if paths:
            with self.graph_lock:
                sessions = [weakref.ref(self._sessions.pop(path)) for path in paths]
                binding.shrink()
            # Collecting garbage walks all of an application's objects, which can take a second.
            if self.provider.name == "cpu" and not any(session() for session in sessions):
                trim_heap()
            else:
                release_memory()

    def _is_peak(self, graph: GraphFile, inputs: Values) -> bool:
        """Return whether a run is the peak of an image's memory, as a VAE's gigabytes are.

        On the CPU, TAESD's small maps would take longer to get from the system than to compute.
        """
        is_taesd = graph.is_vae and graph.part.scaled_latents
        if is_taesd and self.provider.name == "cpu" and not self.low_memory:
            return any(values[:, 0].size > _SMALL_AREA for values in inputs.values())
        return graph.is_vae

    def shrink_arenas(self) -> None:
        """Give back the working memory that no run is using."""
        with self.graph_lock:
            binding.shrink()
            for session in self._sessions.values():
                session.shrink()

    def _session(self, graph: GraphFile) -> Session | StaticSessions:
        """Return the graph's session, which is loaded if need be."""
        if (loaded := self._sessions.get(graph.key)) and loaded.graph.digest == graph.digest:
            return loaded
        del loaded  # its weights must go before the new ones load

        def is_in_the_way(other: GraphFile) -> bool:
            if other.path.parent != graph.path.parent:
                return self.low_memory and not graph.runs_with(other)
            # It has the same weights, and would hold its own copy of them.
            is_changed = (other.branches, other.edits) != (graph.branches, graph.edits)
            return other.group != graph.group or is_changed

        self.cancellation.check()
        self.unload(is_in_the_way)
        try:
            kind = StaticSessions if self.provider.fixes_shapes(graph.part) else Session
            self._sessions[graph.key] = kind(graph, self._factory)
        except Exception as error:
            remedy = "Check it with `ortdiffusion info --verify`."
            if any(path.is_symlink() for path in graph.path.parent.glob("*")):
                remedy = "ONNX Runtime may refuse linked files: copy them, or link the folder."
            _explain(error, graph, ModelError, "load", remedy)
        return self._sessions[graph.key]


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


def _explain(
    error: Exception, graph: GraphFile, kind: type[OrtDiffusionError], action: str, remedy: str
) -> NoReturn:
    """Raise our error for one of ONNX Runtime's, which share no base class."""
    if isinstance(error, OrtDiffusionError | OSError):
        raise error
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise OutOfMemoryError(
            f"There isn't enough memory to {action} the {graph.name}. Try a smaller image, "
            f"{option('low_memory', True)}, or an export with a lower --precision."
        ) from error
    subject = str(graph.path)
    if graph.part.replaced_by:
        subject, remedy = f"{graph.part.replaced_by} as the {graph.name}", _FOREIGN
    raise kind(f"Can't {action} {subject}: {first_line(error)}. {remedy}") from error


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
    """An exit handler that stops every pool for good, when it is dropped.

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
