"""The two models to be merged."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from ortdiffusion.errors import InputError, first_line


@dataclass(frozen=True)
class Side:
    label: str
    path: Path
    model: onnx.ModelProto

    @property
    def inputs(self) -> dict[str, ValueInfoProto]:
        graph = self.model.graph
        # Before IR version 4, every weight had to be listed as an input.
        weights = {t.name for t in graph.initializer} if self.model.ir_version < 4 else set()
        return {value.name: value for value in graph.input if value.name not in weights}


def open_side(label: str, path: Path) -> Side:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output:
            raise ValueError("it has no outputs")
    except Exception as error:  # protobuf's DecodeError, among others
        raise InputError(f"Can't read {path} as ONNX: {first_line(error)}. Check it.") from error
    side = Side(label, path, model)
    if any(graph.sparse_initializer for graph in _graphs(model.graph)):
        raise conflict(f"{path} has sparse weights", "Make them dense")
    for file in files_of(side):
        if not file.is_file():
            raise InputError(f"{path} keeps its weights in {file}, which is missing. Restore it.")
    return side


def subgraphs(node: onnx.NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from _graphs(inner)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for each in _graphs(graph):
        yield from each.initializer
        yield from (a.t for node in each.node for a in node.attribute if a.HasField("t"))


def files_of(side: Side) -> set[Path]:
    entries = (entry for tensor in _tensors(side.model.graph) for entry in tensor.external_data)
    return {side.path, *(side.path.parent / e.value for e in entries if e.key == "location")}


def conflict(reason: str, remedy: str) -> InputError:
    return InputError(f"The graphs can't be merged: {reason}. {remedy}.")


def loaded(tensor: TensorProto, side: Side) -> TensorProto:
    if not uses_external_data(tensor):
        return tensor
    whole = copy.deepcopy(tensor)
    try:
        load_external_data_for_tensor(whole, str(side.path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(
            f"Can't read the weights of {side.path}: {first_line(error)}. Restore its data file."
        ) from error
    whole.data_location = TensorProto.DEFAULT
    del whole.external_data[:]
    return whole
