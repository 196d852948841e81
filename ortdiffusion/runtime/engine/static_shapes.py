"""Loading a dynamic graph for the shapes of its inputs, for providers that need them at load."""

import contextlib
import dataclasses
import hashlib
import logging
from typing import Any

from ortdiffusion.runtime.arrays import Values
from ortdiffusion.runtime.engine.binding import layout
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.session_options import SessionFactory
from ortdiffusion.runtime.engine.sessions import Observer, Session
from ortdiffusion.runtime.protobuf import Message, mapped

log = logging.getLogger(__name__)

# Each has its own copy of the weights. One image can need two, with guidance and without.
_MOST_SESSIONS = 2
# Field numbers, from onnx.proto.
_GRAPH, _INPUT, _NAME, _DIMENSION, _DIMENSION_NAME = 7, 11, 1, 1, 2
_SHAPE = (2, 1, 2)  # an input's type, its tensor type, and that one's shape


class StaticSessions:
    """Runs like a `Session`, and holds one for each of the latest sets of shapes."""

    def __init__(self, graph: GraphFile, factory: SessionFactory) -> None:
        self.graph, self._factory = graph, factory
        self._sessions: dict[str, Session] = {}  # the most recently used last
        self._most = _MOST_SESSIONS
        if changed := graph.changed():
            self._dimensions = _dimension_names(Message.of(changed))
        else:
            with mapped(graph.path) as model:
                self._dimensions = _dimension_names(model)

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


def _dimension_names(model: Message) -> dict[str, list[str]]:
    """Return each input's dimension names. A dimension of fixed size has an empty one."""
    return {
        entry.first(_NAME).text(): [
            each.first(_DIMENSION_NAME).text() for each in entry.first(*_SHAPE).all(_DIMENSION)
        ]
        for entry in model.first(_GRAPH).all(_INPUT)
    }
