"""Loading and running graphs, as many at a time as memory allows."""

import logging
import re
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from ortdiffusion.errors import (
    GenerationError,
    ModelError,
    OrtDiffusionError,
    OutOfMemoryError,
    first_line,
)
from ortdiffusion.runtime import arena
from ortdiffusion.runtime.arrays import Values, require_finite
from ortdiffusion.runtime.memory import release_memory
from ortdiffusion.runtime.providers import Provider
from ortdiffusion.runtime.sessions import Session
from ortdiffusion.runtime.threads import usable_threads
from ortdiffusion.runtime.tuning import GraphFile, Tuning

log = logging.getLogger(__name__)

_NOT_FINITE = "Try a lower guidance or an fp32 export, and check the files with `info --verify`."
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.?)?memory|bad.alloc|failed to allocate|alloc_failed|available memory of"
    r"|8007000E|max buffer size",
    re.IGNORECASE,
)


class Graphs:
    """The sessions of a pipeline. Each loads when it is first run.

    `exact` keeps a provider from lowering the precision of its own accord.
    """

    def __init__(
        self, provider: Provider, threads: int | None, low_memory: bool, exact: bool = False
    ) -> None:
        self.provider = provider
        self.low_memory = low_memory
        # Told of each run's inputs, exactly as the graph gets them.
        self.observer: Callable[[Path, Values], None] | None = None
        self._tuning = Tuning(provider, threads or usable_threads(), exact)
        self._sessions: dict[Path, Session] = {}
        self._lock = threading.RLock()

    @property
    def loaded(self) -> list[Path]:
        return list(self._sessions)

    def run(self, graph: GraphFile, inputs: Values, keep: bool) -> Values:
        with self._lock:
            try:
                return self._run(graph, inputs, keep)
            except OutOfMemoryError:
                if all(each.graph.group == graph.group for each in self._sessions.values()):
                    raise
            log.warning("Out of memory: holding one graph at a time from here on.")
            self.low_memory = True
            self.unload()
            return self._run(graph, inputs, keep)

    def unload(self, unwanted: Callable[[GraphFile], bool] = lambda graph: True) -> None:
        with self._lock:
            paths = [path for path, each in self._sessions.items() if unwanted(each.graph)]
            for path in paths:
                del self._sessions[path]
            if paths:
                arena.shrink()
                release_memory()

    def _run(self, graph: GraphFile, inputs: Values, keep: bool) -> Values:
        if graph.is_vae and self.provider.name == "cpu":
            # The peak of an image's memory is near, and a mapped encoder loads again at once.
            self.unload(lambda other: other.is_mapped and other.name.startswith("text_encoder"))
            arena.shrink()
        session = self._sessions.get(graph.path) or self._load(graph)
        try:
            outputs = session.run(
                inputs, keep, self.observer and partial(self.observer, graph.path)
            )
        except Exception as error:
            _explain(error, graph, GenerationError, "run", "Try --provider cpu.")
        if graph.is_vae:  # its gigabytes are needed once an image
            arena.shrink()
        for values in () if keep else outputs.values():
            require_finite(values, graph.name, _NOT_FINITE)
        return outputs

    def _load(self, graph: GraphFile) -> Session:
        # Other groups in its folder have the same weights, and would hold their own copy of them.
        self.unload(
            lambda other: (
                other.group != graph.group
                and (self.low_memory or other.path.parent == graph.path.parent)
            )
        )
        try:
            self._sessions[graph.path] = Session(graph, self._tuning)
        except Exception as error:
            _explain(
                error, graph, ModelError, "load", "Check it with `ortdiffusion info --verify`."
            )
        return self._sessions[graph.path]


def _explain(
    error: Exception, graph: GraphFile, kind: type[OrtDiffusionError], action: str, remedy: str
) -> NoReturn:
    """ONNX Runtime's exceptions share no base class."""
    if isinstance(error, OrtDiffusionError | OSError):
        raise error
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise OutOfMemoryError(
            f"There isn't enough memory to {action} the {graph.name}. Try a smaller "
            "image, --low-memory, or an export with a lower --precision."
        ) from error
    raise kind(f"Can't {action} {graph.path}: {first_line(error)}. {remedy}") from error
