"""Loaded graphs, which take any batch size and values of any float type."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Values
from ortdiffusion.onnxgraph import reading
from ortdiffusion.runtime.adapters.active import ADDED
from ortdiffusion.runtime.engine.binding import Binding, layout
from ortdiffusion.runtime.engine.cuda_graphs import CAPTURE_REFUSED, Replays, why_not_recorded
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.session_options import SessionFactory

log = logging.getLogger(__name__)

_DTYPES: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
# Of one graph with fixed shapes. Each has its own copy of the weights. One image can need two,
# with guidance and without.
_MOST_SESSIONS = 2

Observer: TypeAlias = Callable[[Values], None] | None


class Session:
    """One session of ONNX Runtime, whose inputs are fitted to the graph's types and batch."""

    def __init__(self, graph: GraphFile, factory: SessionFactory) -> None:
        self.graph = graph
        self._session, self._on_device = _open(graph, factory)
        entries = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._inputs = [entry.name for entry in entries]
        # What an earlier stage or an adapter made has a dot in its name, and needs no conversion.
        self._own_inputs = [
            (e.name, _DTYPES[e.type], e.shape) for e in entries if "." not in e.name
        ]
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        self._first = entries[0].name
        self._batch = entries[0].shape[0] if isinstance(entries[0].shape[0], int) else None

    def run(self, values: Values, keep: bool, observer: Observer, options: Any = None) -> Values:
        """Run on the inputs among `values`. Outputs to `keep` stay as and where they are made."""
        batches, runs = self._batches(values[self._first]), []
        for rows in batches:
            feeds = self._feeds(values, rows)
            if observer:
                observer(feeds)
            if self._on_device is None:
                runs.append(self._session.run(self._outputs, feeds, options))
            elif options and options.terminate:  # a bound run has options of its own
                raise RuntimeError("terminated")
            else:
                runs.append(self._on_device.run(feeds, keep and rows is None))
        outputs = runs[0]
        if batches[0] is not None:
            count = len(values[self._first])
            outputs = [np.concatenate(pieces)[:count] for pieces in zip(*runs, strict=True)]
        if not keep:
            # A result that lasts is copied, or it would pin its region of the arena.
            as_float = np.asarray if self.graph.computes_steps else np.array
            outputs = [as_float(output, np.float32) for output in outputs]
        return dict(zip(self._outputs, outputs, strict=True))

    def shrink(self) -> None:
        """Free the working memory on a card, unless a recording will write there again."""
        if isinstance(self._on_device, Binding):
            self._on_device.shrink()

    def _feeds(self, values: Values, rows: Array | None) -> Values:
        feeds = {name: values[name] for name in self._inputs if name in values}
        if rows is not None:
            batched = (n for n, value in feeds.items() if value.ndim and not n.startswith(ADDED))
            feeds |= {name: feeds[name][rows] for name in batched}
        for name, dtype, shape in self._own_inputs:
            if (value := feeds.get(name)) is not None:
                if name == "timestep":
                    value = _timestep(value, dtype, shape)
                feeds[name] = np.asarray(value, dtype, order="C")
        return feeds

    def _batches(self, first: Any) -> list[Array | None]:
        """Return the rows of each run, or None for all. The last row fills a static batch."""
        if self._batch is None or not isinstance(first, np.ndarray) or len(first) == self._batch:
            return [None]
        order = np.minimum(np.arange(len(first) + -len(first) % self._batch), len(first) - 1)
        return list(order.reshape(-1, self._batch))


class StaticSessions:
    """A `Session` for each of the latest sets of shapes, for a provider that needs them fixed."""

    def __init__(self, graph: GraphFile, factory: SessionFactory) -> None:
        self.graph, self._factory = graph, factory
        self._sessions: dict[str, Session] = {}  # the most recently used last
        self._most = _MOST_SESSIONS
        with reading(graph.path, graph.all_edits()) as file:
            self._dimensions = {  # by input. A dimension of fixed size has an empty name.
                name: [dimension.dim_param for dimension in value.type.tensor_type.shape.dim]
                for name, value in file.inputs.items()
            }

    def run(self, values: Values, keep: bool, observer: Observer, options: Any = None) -> Values:
        sizes = self._sizes(values)
        key = repr(sizes)
        session = self._sessions.pop(key) if key in self._sessions else self._load(sizes)
        self._sessions[key] = session
        return session.run(values, keep, observer, options)

    def shrink(self) -> None:
        for session in self._sessions.values():
            session.shrink()

    def _sizes(self, values: Values) -> dict[str, int]:
        """Return each named dimension's size, unless the inputs disagree on it."""
        seen: dict[str, set[int]] = {}
        for name, dimensions in self._dimensions.items():
            shape = layout(values[name])[0] if name in values else ()
            for dimension, size in zip(dimensions, shape, strict=False):
                seen.setdefault(dimension, set()).add(size)
        return {name: min(sizes) for name, sizes in seen.items() if name and len(sizes) == 1}

    def _load(self, sizes: dict[str, int]) -> Session:
        if len(self._sessions) == self._most:
            del self._sessions[next(iter(self._sessions))]
        if self.graph.computes_steps and self.graph.stage not in ("first", "last"):
            log.info("Preparing the %s for this size, which can take minutes.", self.graph.name)
        digest = hashlib.sha256(f"{self.graph.digest} {sizes}".encode()).hexdigest()[:32]
        graph = dataclasses.replace(self.graph, digest=digest, sizes=sizes)
        if self._sessions:
            with contextlib.suppress(Exception):  # perhaps two copies don't fit
                return Session(graph, self._factory)
            self._sessions.clear()
            self._most = 1
        return Session(graph, self._factory)


def _timestep(values: Array, dtype: type[np.generic], shape: list[Any]) -> Array:
    """Fit timesteps to a graph that takes one for the whole batch, or only whole numbers."""
    values = values.ravel()[:1].reshape(shape) if shape in ([], [1]) else values
    return values.round() if dtype in (np.int32, np.int64) else values


def _open(graph: GraphFile, factory: SessionFactory) -> tuple[Any, Binding | Replays | None]:
    provider, device = factory.provider, factory.device
    if device and provider.capture and graph.computes_steps:
        if reason := why_not_recorded(graph):
            log.info("No CUDA graphs for the %s's %s: %s.", graph.name, graph.path.name, reason)
        else:
            try:
                session = factory.open(graph, {provider.capture: "1"})
                return session, Replays(session, device)
            except Exception as error:  # ONNX Runtime's exceptions share no base class
                if not CAPTURE_REFUSED.search(str(error)):
                    raise
                log.info("No CUDA graphs for %s: some of it runs on the host.", graph.path.name)
    session = factory.open(graph, {})
    return session, Binding(session, device) if device else None
