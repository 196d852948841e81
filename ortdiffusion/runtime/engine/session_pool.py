"""Loading and running graphs, as many at a time as memory allows."""

import logging
import re
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from ortdiffusion.arrays import Values, require_finite
from ortdiffusion.errors import (
    GenerationError,
    ModelError,
    OrtDiffusionError,
    OutOfMemoryError,
    first_line,
)
from ortdiffusion.messages import option
from ortdiffusion.runtime.engine import binding, worker
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.machine import release_memory, trim_heap, usable_threads
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.engine.session_options import Overrides, SessionFactory
from ortdiffusion.runtime.engine.sessions import Session, StaticSessions
from ortdiffusion.runtime.engine.worker import Cancellation

log = logging.getLogger(__name__)

T = TypeVar("T")
_NOT_FINITE = "Try a lower guidance or an fp32 export, and check the files with `info --verify`."
_FOREIGN = "Check that graph with the tool that made it."  # the remedy for a `replace`d one
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.?)?memory|bad.alloc|failed to allocate|alloc_failed|available memory of"
    r"|8007000E|max buffer size",
    re.IGNORECASE,
)


class SessionPool:
    """The sessions of a pipeline. Each loads when it is first run. For one thread at a time."""

    def __init__(
        self,
        provider: Provider,
        threads: int | None,
        low_memory: bool,
        exact: bool = False,
        overrides: Overrides | None = None,
    ) -> None:
        self.provider = provider
        self.low_memory = low_memory
        # Told of each run's inputs, exactly as the graph gets them.
        self.observer: Callable[[Path, Values], None] | None = None
        threads = threads or usable_threads()
        self._factory = SessionFactory(provider, threads, exact, overrides or Overrides())
        self.card = self._factory.card
        self._sessions: dict[Path, Session | StaticSessions] = {}
        self.cancellation = Cancellation()  # of the present job
        self.job_lock, self.graph_lock = threading.RLock(), threading.RLock()
        worker.register(self)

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
        observer = self.observer and partial(self.observer, graph.key)
        options = self.cancellation.run_options
        if graph.is_vae:  # its gigabytes are the peak of an image's memory
            if self.provider.name == "cpu":  # a mapped graph loads again at once
                self.unload(lambda other: other.is_mapped and other.reads_prompts)
            self._shrink_arenas()
        try:
            try:
                with self.graph_lock:
                    outputs = self._session(graph).run(inputs, keep, observer, options)
            except Exception as error:
                self.cancellation.check()
                _explain(error, graph, GenerationError, "run", f"Try {option('provider', 'cpu')}.")
            finally:
                if graph.is_vae:
                    self._shrink_arenas()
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
                for path in paths:
                    del self._sessions[path]
                binding.shrink()
            release_memory()

    def _shrink_arenas(self) -> None:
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
