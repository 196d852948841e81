"""Writing graphs, with their weights streamed to one data file."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ortdiffusion.errors import ModelError
from ortdiffusion.export.graph.builder import Weight
from ortdiffusion.runtime.arrays import Array

PROTOBUF_LIMIT = 2**31 - 2**24  # with room for the nodes
# ONNX Runtime maps large tensors straight from the file, which Windows allows at these offsets.
_LARGE_TENSOR, _LARGE_ALIGNMENT, _SMALL_ALIGNMENT = 1 << 20, 1 << 16, 64


class DataFile:
    def __init__(self, path: Path, location: str | None = None) -> None:
        self._file = path.open("wb")
        self._location = location or path.name

    def __enter__(self) -> "DataFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def append(self, name: str, dtype: int, shape: Iterable[int], data: memoryview) -> TensorProto:
        alignment = _LARGE_ALIGNMENT if data.nbytes >= _LARGE_TENSOR else _SMALL_ALIGNMENT
        self._file.write(bytes(-self._file.tell() % alignment))
        tensor = TensorProto(name=name, data_type=dtype, dims=shape, data_location="EXTERNAL")
        place = {"location": self._location, "offset": self._file.tell(), "length": data.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(data)
        return tensor


def store_weights(weights: dict[str, Weight], data_path: Path | None) -> list[TensorProto]:
    """Initializers that point into a new data file, or with no path hold their own bytes."""
    if data_path is None:
        return [numpy_helper.from_array(_load(name, w), name) for name, w in weights.items()]
    with DataFile(data_path) as file:
        return [
            file.append(name, w.dtype, w.shape, _load(name, w).ravel().view(np.uint8).data)
            for name, w in weights.items()
        ]


def write_graph(model: onnx.ModelProto, initializers: list[TensorProto], path: Path) -> None:
    """Turn the inputs that stood for weights into those initializers, and save."""
    declared = {value.name for value in model.graph.input}
    initializers = [tensor for tensor in initializers if tensor.name in declared]
    names = {tensor.name for tensor in initializers}
    inputs = [value for value in model.graph.input if value.name not in names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.graph.initializer.extend(initializers)
    path.write_bytes(model.SerializeToString())


def _load(name: str, weight: Weight) -> Array:
    values = np.asarray(weight.load(), order="C")
    if not np.isfinite(values).all():
        raise ModelError(f"The weight {name} holds NaN or infinite values. Get the model again.")
    return values
