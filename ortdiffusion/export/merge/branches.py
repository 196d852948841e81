"""A model as a branch of an `If`, with its weights moved to a store that both share."""

import copy
import hashlib
from typing import BinaryIO

from onnx import GraphProto, TensorProto, helper, numpy_helper

from ortdiffusion.export.graph.reader import subgraphs
from ortdiffusion.export.graph.writer import append_tensor
from ortdiffusion.export.merge.sides import Side

# Shapes and axes must be inside the graph file, where shape inference can read them.
_LARGEST_INLINE_BYTES = 1024


class WeightStore:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self.tensors: dict[tuple[object, ...], TensorProto] = {}

    def add(self, name: str, tensor: TensorProto) -> str:
        """Store a tensor unless an equal one is there, and return the name it goes by."""
        if not tensor.HasField("raw_data"):
            tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
        data = tensor.raw_data
        key = (tensor.data_type, *tensor.dims, hashlib.sha256(data).digest(), *tensor.string_data)
        if key not in self.tensors:
            if len(data) > _LARGEST_INLINE_BYTES:
                stored = append_tensor(self._data, name, tensor.data_type, tensor.dims, data)
            else:
                stored = copy.deepcopy(tensor)
                stored.name = name
            self.tensors[key] = stored
        return self.tensors[key].name


def as_branch(side: Side, store: WeightStore) -> GraphProto:
    """Return the side's graph with its weights moved out, and its own names under a prefix."""
    names = {"": "", **{name: name for name in side.inputs}}
    graph = side.model.graph
    _move_out(graph, names, side, store)
    # A branch must produce its outputs itself, even one that is an input or a weight.
    for position, value in enumerate(graph.output):
        result = f"{side.label}.output_{position}"
        graph.node.append(helper.make_node("Identity", [value.name], [result]))
        value.name = result
    return helper.make_graph(graph.node, side.label, [], graph.output)


def _move_out(graph: GraphProto, outer: dict[str, str], side: Side, store: WeightStore) -> None:
    names = dict(outer)
    is_top = graph is side.model.graph
    for tensor in graph.initializer:
        if not (is_top and tensor.name in outer):
            label = f"{side.label}/{tensor.name}" + ("" if is_top else f"/{len(store.tensors)}")
            names[tensor.name] = store.add(label, side.loaded(tensor))
    if not is_top:
        for value in graph.input:
            names[value.name] = f"{side.label}/{value.name}"
            value.name = names[value.name]
    for node in graph.node:
        node.name = node.name and f"{side.label}/{node.name}"
        node.input[:] = [names[name] for name in node.input]
        for inner in subgraphs(node):
            _move_out(inner, names, side, store)
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                label = f"{side.label}.constant_{len(store.tensors)}"
                node.input.append(store.add(label, side.loaded(attribute.t)))
        if node.op_type == "Constant" and node.input:
            node.op_type = "Identity"
            del node.attribute[:]
        names |= {name: f"{side.label}/{name}" for name in node.output if name}
        node.output[:] = [names[name] for name in node.output]
    for value in graph.output:
        if not is_top and value.name in {tensor.name for tensor in graph.initializer}:
            result = f"{side.label}/{value.name}"
            graph.node.append(helper.make_node("Identity", [names[value.name]], [result]))
            names[value.name] = result
        value.name = names[value.name]
    del graph.initializer[:], graph.value_info[:]
