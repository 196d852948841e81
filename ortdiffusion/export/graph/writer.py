"""Writing graphs, with their weights streamed to one data file."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.export.graph.builder import Weight

PROTOBUF_LIMIT = 2**31 - 2**24  # less 16 MB for the nodes
# ONNX Runtime maps large tensors straight from the file, which Windows allows at these offsets.
_LARGE_TENSOR, _LARGE_ALIGNMENT, _SMALL_ALIGNMENT = 1 << 20, 1 << 16, 64


def append_tensor(
    file: BinaryIO, name: str, dtype: int, shape: Iterable[int], data: bytes | memoryview
) -> TensorProto:
    """Add the data to an external data file, and return an initializer that points there."""
    alignment = _LARGE_ALIGNMENT if len(data) >= _LARGE_TENSOR else _SMALL_ALIGNMENT
    file.write(bytes(-file.tell() % alignment))
    tensor = TensorProto(name=name, data_type=dtype, dims=shape, data_location="EXTERNAL")
    place = {"location": Path(file.name).name, "offset": file.tell(), "length": len(data)}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(data)
    return tensor


def store_weights(weights: dict[str, Weight], data_path: Path | None) -> list[TensorProto]:
    """Return initializers that point into a new data file, or with no path hold their bytes."""
    if data_path is None:
        return [numpy_helper.from_array(_load(name, w), name) for name, w in weights.items()]
    with data_path.open("wb") as file:
        return [
            append_tensor(file, name, w.dtype, w.shape, _load(name, w).ravel().view(np.uint8).data)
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
