"""IO binding: values that stay on a GPU from one run, or one graph, to the next."""

from typing import Any

import numpy as np

from ortdiffusion.runtime.arrays import Array, Values
from ortdiffusion.runtime.providers import onnxruntime

_LEAST_RESIDENT = 64  # smaller inputs, such as lengths and switches, are often read by the host


def allocate(like: Any, device: str) -> Any:
    """A buffer for an array, or for a value that is on the device already."""
    shape, dtype = layout(like)
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(shape, dtype, device)


def layout(value: Any) -> tuple[tuple[int, ...], Any]:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.type
    return tuple(value.shape()), value.element_type()


def to_host(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else np.asarray(value.numpy())


class Binding:
    def __init__(self, session: Any, device: str, run_options: Any = None) -> None:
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
            binding.bind_output(name, self._device if keep else "cpu")
        self._session.run_with_iobinding(binding, self._run_options)
        outputs: list[Any] = binding.get_outputs() if keep else binding.copy_outputs_to_cpu()
        return outputs

    def _resident(self, name: str, array: Array) -> Any:
        last, buffer = self._seen.get(name, (None, None))
        if last is not array or array.size < _LEAST_RESIDENT:
            self._seen[name] = (array, None)
            # Not `bind_cpu_input`, which knows no optional inputs.
            return onnxruntime().OrtValue.ortvalue_from_numpy(array)
        if buffer is None:
            buffer = allocate(array, self._device)
            buffer.update_inplace(array)
            self._seen[name] = (array, buffer)
        return buffer
