"""CUDA graphs: a run's kernels are recorded once for each set of shapes, and then replayed."""

import itertools
import logging
from typing import Any

import numpy as np

from ortdiffusion.arrays import Array, Values
from ortdiffusion.errors import first_line
from ortdiffusion.runtime.engine.binding import (
    Binding,
    Device,
    allocate,
    copy_to,
    layout,
    run_options_with,
    to_host,
)

log = logging.getLogger(__name__)


_MOST_RECORDINGS = 8  # each keeps its buffers, so further shapes run as usual


_GRAPH_ID = "gpu_graph_id"  # a run's option, which numbers its recording


_UNRECORDED = "-1"


_TOLERANCE = 0.002  # the same kernels run, but some add in no fixed order


class Replays:
    """A runner of a session with capture on, which replays its recordings where that is safe.

    A replay writes all over the session's arena, whoever holds that memory by then. So nothing
    that outlasts a run may stay there.

    A recording would miss the changes of an input that the host reads. So the first time that an
    input changes, the replay is checked against a usual run.
    """

    def __init__(self, session: Any, device: Device) -> None:
        self._session, self._device = session, device
        self._usual = Binding(session, device, run_options_with(_GRAPH_ID, _UNRECORDED))
        self._recordings: dict[object, _Recording] = {}
        self._numbers = itertools.count(1)
        self._is_dropped = False

    def run(self, feeds: Values, keep: bool) -> list[Any]:
        key = tuple((name, layout(value)[0]) for name, value in feeds.items())
        recording = self._recordings.get(key)
        if recording and recording.follows(feeds):
            return recording.run(feeds, keep)
        outputs = self._usual.run(feeds, keep)
        if keep:
            outputs = [copy_to(self._device, value) for value in outputs]
        try:
            if recording:
                recording.check(feeds, outputs)
            elif len(self._recordings) < _MOST_RECORDINGS and not self._is_dropped:
                self._recordings[key] = _Recording(
                    self._session, self._device, next(self._numbers), feeds, outputs
                )
        except Exception as error:  # whatever it was, the usual run has given the result
            log.warning("Going on without CUDA graphs: %s.", first_line(error))
            self._recordings.clear()
            self._is_dropped = True
        return outputs


class _Recording:
    """One recorded run, with the buffers that each of its replays reads and writes."""

    def __init__(
        self, session: Any, device: Device, number: int, feeds: Values, outputs: list[Any]
    ) -> None:
        self._followed: set[str] = set()  # inputs whose changes have shown in a replay
        self._session, self._device = session, device
        self._options = run_options_with(_GRAPH_ID, str(number))
        self._inputs = {name: allocate(value, device) for name, value in feeds.items()}
        self._outputs = [allocate(value, device) for value in outputs]
        self._held: Values = {}  # what each input's buffer holds
        self._fill(feeds)  # binding copies those that the host reads
        self._binding = session.io_binding()
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for entry, buffer in zip(session.get_outputs(), self._outputs, strict=True):
            self._binding.bind_ortvalue_output(entry.name, buffer)
        self.run(feeds, keep=False)

    def follows(self, feeds: Values) -> bool:
        return self._changed(feeds) <= self._followed

    def run(self, feeds: Values, keep: bool) -> list[Any]:
        self._fill(feeds)
        self._session.run_with_iobinding(self._binding, self._options)
        if not keep:
            return list(self._binding.copy_outputs_to_cpu())
        # Copies, since another generation may replay before these are used.
        return [copy_to(self._device, buffer) for buffer in self._outputs]

    def check(self, feeds: Values, expected: list[Any]) -> None:
        before = [_wide(output) for output in self._binding.copy_outputs_to_cpu()]
        changed, moved = self._changed(feeds), []
        for actual, right, old in zip(self.run(feeds, keep=True), expected, before, strict=True):
            right = _wide(right)
            margin = _TOLERANCE * np.linalg.norm(right)
            if not np.linalg.norm(_wide(actual) - right) <= margin:
                raise ValueError("a replay gave another result than the usual run")
            moved.append(np.linalg.norm(old - right) > 2 * margin)
        if any(moved):  # or else a stale result would have passed too
            self._followed |= changed

    def _fill(self, feeds: Values) -> None:
        for name in self._changed(feeds):
            self._inputs[name].update_inplace(feeds[name])
            self._held[name] = feeds[name]

    def _changed(self, feeds: Values) -> set[str]:
        return {name for name, value in feeds.items() if self._held.get(name) is not value}


def _wide(value: Any) -> Array:
    return to_host(value).astype(np.float32)
