"""Loading and running graphs, as many at a time as memory allows."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ortdiffusion.errors import (
    GenerationError,
    ModelError,
    OrtDiffusionError,
    OutOfMemoryError,
    first_line,
)
from ortdiffusion.runtime.arrays import Array, Tensors, require_finite
from ortdiffusion.runtime.memory import release_memory
from ortdiffusion.runtime.providers import Provider, onnxruntime, open_session

log = logging.getLogger(__name__)

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int32)": np.int32}
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.?)?memory|bad.alloc|failed to allocate|alloc_failed|available memory of"
    r"|8007000E|max buffer size",
    re.IGNORECASE,
)


class Graphs:
    """The sessions of a pipeline. Each loads when it is first run."""

    def __init__(self, provider: Provider, threads: int | None, low_memory: bool) -> None:
        self.provider = provider
        self.threads = threads
        self.low_memory = low_memory
        # Told of each run's inputs, exactly as the graph gets them.
        self.observer: Callable[[Path, Tensors], None] | None = None
        self._sessions: dict[Path, Any] = {}
        self._lock = threading.RLock()

    @property
    def loaded(self) -> list[Path]:
        return list(self._sessions)

    def run(self, path: Path, inputs: Tensors) -> Tensors:
        """Run a graph on any batch size. Outputs are finite and float32."""
        with self._lock:
            try:
                return self._run(path, inputs)
            except OutOfMemoryError:
                if self._sessions.keys() <= {path}:
                    raise
            log.warning("Out of memory: holding one graph at a time from here on.")
            self.low_memory = True
            self.unload()
            return self._run(path, inputs)

    def unload(self, unwanted: Callable[[Path], bool] = lambda path: True) -> None:
        with self._lock:
            paths = list(filter(unwanted, self._sessions))
            for path in paths:
                del self._sessions[path]
            if paths:
                release_memory()

    def _run(self, path: Path, inputs: Tensors) -> Tensors:
        if path not in self._sessions:
            # Graphs in one folder share weights, and each would hold its own copy of them.
            self.unload(lambda other: self.low_memory or other.parent == path.parent)
            self._sessions[path] = self._load(path)
        stage = path.parent.name
        with _ort_errors(path, GenerationError, "run", "Try --provider cpu."):
            outputs = self._run_in_batches(path, inputs)
        for values in outputs.values():
            require_finite(
                values,
                stage,
                "Try a lower guidance or an fp32 export, and check the files with `info --verify`.",
            )
        return outputs

    def _load(self, path: Path) -> Any:
        options = onnxruntime().SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        # A memory pattern is a second copy of the working memory, for every shape seen.
        options.enable_mem_pattern = False
        # An arena would keep the VAE's gigabytes, which are needed once an image.
        options.enable_cpu_mem_arena = not path.parent.name.startswith("vae")
        with _ort_errors(path, ModelError, "load", "Check it with `ortdiffusion info --verify`."):
            return open_session(str(path), self.provider, options)

    def _run_in_batches(self, path: Path, inputs: Tensors) -> Tensors:
        session = self._sessions[path]
        declared = {entry.name: entry for entry in session.get_inputs()}
        declared |= {entry.name: entry for entry in session.get_overridable_initializers()}
        first = session.get_inputs()[0]
        rows = len(inputs[first.name])
        batch = first.shape[0] if isinstance(first.shape[0], int) else rows
        results = []
        for start in range(0, rows, batch):
            # A static graph gets whole batches: the last row fills what is missing.
            picked = np.minimum(np.arange(start, start + batch), rows - 1)
            feeds = {
                name: _as_declared(values, declared[name], None if batch == rows else picked)
                for name, values in inputs.items()
            }
            if self.observer:
                self.observer(path, feeds)
            results.append(session.run(None, feeds))
        return {
            entry.name: np.concatenate(pieces, dtype=np.float32)[:rows]
            for entry, *pieces in zip(session.get_outputs(), *results, strict=True)
        }


def _as_declared(values: Array, declared: Any, rows: Array | None) -> Array:
    if values.ndim and rows is not None:
        values = values[rows]
    if values.ndim and not declared.shape:  # a scalar timestep
        values = values[0]
    return np.asarray(values, _DTYPES[declared.type], order="C")


@contextmanager
def _ort_errors(
    path: Path, kind: type[OrtDiffusionError], action: str, remedy: str
) -> Iterator[None]:
    try:
        yield
    except (OrtDiffusionError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(
                f"There isn't enough memory to {action} the {path.parent.name}. Try a smaller "
                "image, --low-memory, or an export with a lower --precision."
            ) from error
        raise kind(f"Can't {action} {path}: {first_line(error)}. {remedy}") from error
