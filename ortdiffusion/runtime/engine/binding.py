"""Where values live: in the CPU's shared arena, or on a GPU by IO binding.

With CUDA graphs, a run's kernels are recorded once for each set of shapes, and then replayed.
"""

import contextlib
import functools
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Values
from ortdiffusion.errors import first_line
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import PROBE_MODEL, onnxruntime, open_session

log = logging.getLogger(__name__)

# Weights would pin an arena's regions, and be rounded up to their sizes.
WEIGHTS_APART = {"session.use_device_allocator_for_initializers": "1"}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"  # a run's option, which names arenas
# By default a value may take a free chunk that is 128 MB too large, which raises the peak.
_ARENA_CONFIG = {"max_dead_bytes_per_chunk": 1 << 20}

_MOST_RECORDINGS = 8  # each keeps its buffers, so further shapes run as usual
_GRAPH_ID = "gpu_graph_id"  # a run's option, which numbers its recording
_UNRECORDED = "-1"
_TOLERANCE = 0.002  # the same kernels run, but some add in no fixed order


@functools.cache
def sharing() -> dict[str, str]:
    """Register the shared arena, and return the config entries of a session that uses it."""
    ort = onnxruntime()
    arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    with contextlib.suppress(RuntimeError):  # the application has registered its own
        ort.create_and_register_allocator(
            ort.OrtMemoryInfo("Cpu", arena, 0, default), ort.OrtArenaCfg(_ARENA_CONFIG)
        )
    return {"session.use_env_allocators": "1", **WEIGHTS_APART}


def shrink() -> None:
    """Give back the shared arena's free regions, which ONNX Runtime does only after a run."""
    _probe().run(None, {"x": np.zeros(1, np.float32)}, _run_options(_SHRINKAGE, "cpu:0"))


class Device(NamedTuple):
    kind: str
    number: int = 0


def allocate(like: Any, device: Device) -> Any:
    """Return a buffer, in no session's arena, for an array or a device's value like this."""
    shape, dtype = layout(like)
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(shape, dtype, *device)


def copy_to(device: Device, value: Any) -> Any:
    buffer = allocate(value, device)
    buffer.update_inplace(value)
    return buffer


def layout(value: Any) -> tuple[tuple[int, ...], Any]:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.type
    return tuple(value.shape()), value.element_type()


def to_host(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else np.asarray(value.numpy())


class Binding:
    """A runner of a session whose values can stay on its device from one run to the next."""

    def __init__(self, session: Any, device: Device, run_options: Any = None) -> None:
        self._session, self._device, self._run_options = session, device, run_options
        self._outputs = [entry.name for entry in session.get_outputs()]
        # Each input's last array. If it comes again, it is a condition, and gets a buffer.
        self._seen: dict[str, tuple[Array, Any]] = {}

    def run(self, feeds: Values, keep: bool) -> list[Any]:
        binding = self._session.io_binding()
        for name, value in feeds.items():
            if isinstance(value, np.ndarray):
                value = self._resident(name, value)
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, *(self._device if keep else Device("cpu")))
        self._session.run_with_iobinding(binding, self._run_options)
        outputs: list[Any] = binding.get_outputs() if keep else binding.copy_outputs_to_cpu()
        return outputs

    def shrink(self) -> None:
        """Give back the free regions of the session's arena on a CUDA card.

        ONNX Runtime does that only at the end of a run, so this starts one and stops it at once.
        """
        if self._device.kind != "cuda":
            return
        options = _run_options(_SHRINKAGE, f"gpu:{self._device.number}")
        options.terminate = True
        binding = self._session.io_binding()
        binding.bind_output(self._outputs[0])
        with contextlib.suppress(RuntimeError):
            self._session.run_with_iobinding(binding, options)

    def _resident(self, name: str, array: Array) -> Any:
        last, buffer = self._seen.get(name, (None, None))
        # Lengths and switches, which have one axis or none, are often read by the host.
        if last is not array or array.ndim < 2:
            self._seen[name] = (array, None)
            # Not `bind_cpu_input`, which knows no optional inputs.
            return onnxruntime().OrtValue.ortvalue_from_numpy(array)
        if buffer is None:
            buffer = copy_to(self._device, array)
            self._seen[name] = (array, buffer)
        return buffer


class Replays:
    """A runner of a session with capture on, which replays its recordings where that is safe.

    A replay writes all over the session's arena, whoever holds that memory by then. So nothing
    that outlasts a run may stay there.

    A recording would miss the changes of an input that the host reads. So the first time that an
    input changes, the replay is checked against a usual run.
    """

    def __init__(self, session: Any, device: Device) -> None:
        self._session, self._device = session, device
        self._usual = Binding(session, device, _run_options(_GRAPH_ID, _UNRECORDED))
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


@functools.cache
def _probe() -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    for name, value in sharing().items():
        options.add_session_config_entry(name, value)
    return open_session(PROBE_MODEL, PROVIDERS["cpu"], options)


class _Recording:
    """One recorded run, with the buffers that each of its replays reads and writes."""

    def __init__(
        self, session: Any, device: Device, number: int, feeds: Values, outputs: list[Any]
    ) -> None:
        self._followed: set[str] = set()  # inputs whose changes have shown in a replay
        self._session, self._device = session, device
        self._options = _run_options(_GRAPH_ID, str(number))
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


def _run_options(name: str, value: str) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry(name, value)
    return options
