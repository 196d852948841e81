"""Writing graphs, with their weights streamed to one data file."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from ortdiffusion.arrays import Array
from ortdiffusion.errors import InputError, ModelError, first_line
from ortdiffusion.onnxgraph.builder import Weight


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    model: onnx.ModelProto  # without its external data

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            file = cls(path, onnx.load_model_from_string(path.read_bytes()))
            if not file.model.graph.output:
                raise ValueError("it has no outputs")
        except Exception as error:  # protobuf's DecodeError, among others
            raise InputError(
                f"Can't read {path} as ONNX: {first_line(error)}. Check it."
            ) from error
        if any(graph.sparse_initializer for graph in file.graphs()):
            raise InputError(f"{path} has sparse weights. Make them dense.")
        for data in file.files():
            if not data.is_file():
                raise InputError(
                    f"{path} keeps its weights in {data}, which is missing. Restore it."
                )
        return file

    @property
    def inputs(self) -> dict[str, ValueInfoProto]:
        graph = self.model.graph
        # Before IR version 4, every weight had to be listed as an input.
        weights = {t.name for t in graph.initializer} if self.model.ir_version < 4 else set()
        return {value.name: value for value in graph.input if value.name not in weights}

    def graphs(self) -> Iterator[GraphProto]:
        return _with_inner(self.model.graph)

    def tensors(self) -> Iterator[TensorProto]:
        for graph in self.graphs():
            yield from graph.initializer
            yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))

    def files(self) -> set[Path]:
        entries = (entry for tensor in self.tensors() for entry in tensor.external_data)
        return {self.path, *(self.path.parent / e.value for e in entries if e.key == "location")}

    def loaded(self, tensor: TensorProto) -> TensorProto:
        if not uses_external_data(tensor):
            return tensor
        whole = copy.deepcopy(tensor)
        try:
            load_external_data_for_tensor(whole, str(self.path.parent))
        except (onnx.checker.ValidationError, ValueError) as error:
            raise InputError(
                f"Can't read the weights of {self.path}: {first_line(error)}. "
                "Restore its data file."
            ) from error
        whole.data_location = TensorProto.DEFAULT
        del whole.external_data[:]
        return whole


def subgraphs(node: onnx.NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _with_inner(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from _with_inner(inner)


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
