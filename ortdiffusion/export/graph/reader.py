"""Reading ONNX files that other tools wrote, a tensor at a time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from ortdiffusion.errors import InputError, first_line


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
