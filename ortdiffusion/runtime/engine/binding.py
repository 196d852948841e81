"""Where values live: in the CPU's shared arena, or on a GPU by IO binding."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Values
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import PROBE_MODEL, onnxruntime, open_session

# Weights would pin an arena's regions, and be rounded up to their sizes.
WEIGHTS_APART = {"session.use_device_allocator_for_initializers": "1"}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"  # a run's option, which names arenas
# By default a value may take a free chunk that is 128 MB too large, which raises the peak.
_ARENA_CONFIG = {"max_dead_bytes_per_chunk": 1 << 20}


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
    _probe().run(None, {"x": np.zeros(1, np.float32)}, run_options_with(_SHRINKAGE, "cpu:0"))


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
        self._session, self._device, self.run_options_with = session, device, run_options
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
        self._session.run_with_iobinding(binding, self.run_options_with)
        outputs: list[Any] = binding.get_outputs() if keep else binding.copy_outputs_to_cpu()
        return outputs

    def shrink(self) -> None:
        """Give back the free regions of the session's arena on a CUDA card.

        ONNX Runtime does that only at the end of a run, so this starts one and stops it at once.
        """
        if self._device.kind != "cuda":
            return
        options = run_options_with(_SHRINKAGE, f"gpu:{self._device.number}")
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


@functools.cache
def _probe() -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    for name, value in sharing().items():
        options.add_session_config_entry(name, value)
    return open_session(PROBE_MODEL, PROVIDERS["cpu"], options)


def run_options_with(name: str, value: str) -> Any:
    """Return ONNX Runtime's options for a run, with one config entry."""
    options = onnxruntime().RunOptions()
    options.add_run_config_entry(name, value)
    return options
