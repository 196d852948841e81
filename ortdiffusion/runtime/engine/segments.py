"""Cutting a VAE's graph before each group norm, so that the norm's statistics can be inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Tensors
from ortdiffusion.onnxgraph import protobuf
from ortdiffusion.onnxgraph.protobuf import Message
from ortdiffusion.onnxgraph.sites import FLOAT
from ortdiffusion.runtime.adapters.branches import Nodes
from ortdiffusion.runtime.adapters.splice import (
    GRAPH,
    NODE,
    NODE_INPUT,
    NODE_KIND,
    NODE_OUTPUT,
    reading_graph,
)
from ortdiffusion.runtime.engine.graph_edits import GraphEditor

MEAN, VARIANCE = "norm.mean", "norm.variance"

# Field numbers, from onnx.proto.
_INITIALIZER, _INPUT, _OUTPUT = 5, 11, 12
_NAME, _TENSOR_NAME, _DIMENSION = 1, 8, 1
_ATTRIBUTE, _INTEGER, _TENSOR, _SUBGRAPH = 5, 3, 5, 6
_FLOAT16 = 10
_FUSED_NORM = "GroupNorm"  # CUDA's. Elsewhere it is an InstanceNormalization of the reshaped map.
_LAYOUT = ("Cast", "Reshape", "Transpose")


class _Node(NamedTuple):
    kind: str
    inputs: list[str]  # with those that its subgraphs read
    outputs: list[str]
    message: Message

    def attribute(self, name: str) -> Message:
        found = (each for each in self.message.all(_ATTRIBUTE) if each.first(_NAME).text() == name)
        return next(found, Message.of(b""))


class Norm(NamedTuple):
    source: str  # the map that it normalises
    groups: int
    node: _Node

    @property
    def takes_channels(self) -> bool:
        """Whether its statistics are given for each channel, and not for each group."""
        return self.node.kind == _FUSED_NORM


@dataclass(frozen=True)
class Segment:
    """The nodes from one norm up to the next. It reads and writes only feature maps."""

    name: str
    reads: tuple[str, ...]
    lasting: frozenset[str] = field(repr=False)  # the maps that later segments read
    channel_axis: int  # of the maps between segments
    norm: Norm | None = field(compare=False, repr=False)
    nodes: list[_Node] = field(compare=False, repr=False)
    others: list[bytes] = field(compare=False, repr=False)  # its graph's other fields
    types: tuple[int, ...] = ()  # of `reads`, which a graph doesn't state

    @property
    def has_attention(self) -> bool:
        return any(node.kind in ("MultiHeadAttention", "Softmax") for node in self.nodes)

    def for_maps(self, maps: Tensors) -> "Segment":
        is_half = (maps[name].dtype == np.float16 for name in self.reads)
        return replace(self, types=tuple(_FLOAT16 if each else FLOAT for each in is_half))

    def apply(self, editor: GraphEditor) -> None:
        fields, norm = list(self.others), self.norm
        if norm:
            for number, (name, dtype) in enumerate(zip(self.reads, self.types, strict=True)):
                fields.append(_declared(name, dtype, [f"map_{number}_{n}" for n in range(4)]))
            fields += [_declared(name, FLOAT, ["statistics"]) for name in (MEAN, VARIANCE)]
        for node in self.nodes:
            written = [node.message.encoded()]
            if norm and node is norm.node:
                written = _given_statistics(node, self.types[self.reads.index(norm.source)])
            fields += [protobuf.field(NODE, each) for each in written]
        editor.replace_graph(b"".join(fields))


def cut_at_norms(path: Path) -> list[Segment]:
    """Return the graph's segments in order. A graph without group norms has only one."""
    with reading_graph(path):
        graph = Message.of(path.read_bytes()).first(GRAPH)
        nodes = list(map(_read_node, graph.all(NODE)))
        tensors = {each.first(_TENSOR_NAME).text(): each for each in graph.all(_INITIALIZER)}
        first, last = graph.first(_INPUT), graph.first(_OUTPUT)
        channels_last = any(node.kind == "NhwcConv" for node in nodes)
        norms = list(_norms(nodes, tensors, channels_last))

    # What comes from the picture's values. Constants and shapes are worked out again where needed.
    varying = {first.first(_NAME).text()}
    for node in nodes:
        if node.kind != "Shape" and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)

    segments: list[Segment] = []
    lasting = {last.first(_NAME).text()}
    for number, norm in reversed(list(enumerate([None, *norms]))):
        earlier = (
            _needed_for([norm.source], nodes, set())[1] if norm else {first.first(_NAME).text()}
        )
        earlier &= varying
        own, read = _needed_for(lasting - earlier, nodes, earlier)
        others = [
            protobuf.field(_INITIALIZER, t.encoded()) for n, t in tensors.items() if n in read
        ]
        others += [] if norm else [protobuf.field(_INPUT, first.encoded())]
        writes = sorted(lasting - earlier)
        others += [protobuf.field(_OUTPUT, protobuf.field(_NAME, name)) for name in writes]
        reads = tuple(sorted(read & earlier))
        segment = Segment(
            name=f"segment-{number}",
            reads=reads,
            lasting=frozenset(lasting),
            channel_axis=3 if channels_last else 1,
            norm=norm,
            nodes=own,
            others=others,
        )
        segments.append(segment)
        lasting = (lasting | read) & earlier
    return segments[::-1]


def _read_node(node: Message) -> _Node:
    inputs, outputs = ([each.text() for each in node.all(n)] for n in (NODE_INPUT, NODE_OUTPUT))
    for attribute in node.all(_ATTRIBUTE):
        for inner in attribute.first(_SUBGRAPH).all(NODE):
            inputs += _read_node(inner).inputs
    return _Node(node.first(NODE_KIND).text(), inputs, outputs, node)


def _needed_for(
    values: Iterable[str], nodes: list[_Node], given: set[str]
) -> tuple[list[_Node], set[str]]:
    """Return the nodes that compute these values from `given` ones, and every value involved."""
    needed, found = set(values), []
    for node in reversed(nodes):
        if any(name in needed and name not in given for name in node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1], needed


def _norms(nodes: list[_Node], tensors: dict[str, Message], channels_last: bool) -> Iterator[Norm]:
    makers = {name: node for node in nodes for name in node.outputs}
    computed_with = {
        n for node in nodes if node.kind not in (*_LAYOUT, "Shape") for n in node.inputs
    }
    for node in nodes:
        if node.kind == _FUSED_NORM:
            yield Norm(node.inputs[0], node.attribute("groups").first(_INTEGER).integer(), node)
        elif node.kind == "InstanceNormalization":
            source, scale = node.inputs[:2]
            for kind in _LAYOUT[: 2 + channels_last]:
                source = makers[source].inputs[0] if makers[source].kind == kind else source
            # optimum-onnx's attention normalises a flattened view of the map that it is added to.
            viewed = source
            while viewed not in computed_with and makers[viewed].kind in _LAYOUT:
                viewed = makers[viewed].inputs[0]
            is_skip = any(each.kind == "Add" and viewed in each.inputs for each in nodes)
            ones = tensors.get(scale) or makers[scale].attribute("value").first(_TENSOR)
            yield Norm(viewed if is_skip else source, ones.first(_DIMENSION).integer(), node)


def _given_statistics(norm: _Node, dtype: int) -> list[bytes]:
    """Return nodes that do the norm's work with MEAN and VARIANCE, as a batch norm does."""
    (x, scale, bias), (y,), nodes = norm.inputs, norm.outputs, Nodes("norm")
    op, is_fused = nodes.op, norm.kind == _FUSED_NORM
    if is_fused:
        x = op("Transpose", nodes.cast(x, dtype, FLOAT), perm=[0, 3, 1, 2])
    x = op("BatchNormalization", x, scale, bias, MEAN, VARIANCE)
    nodes.written[-1] += protobuf.field(_ATTRIBUTE, norm.attribute("epsilon").encoded())
    if is_fused:
        if norm.attribute("activation").first(_INTEGER).integer():
            x = op("Mul", x, op("Sigmoid", x))
        x = nodes.cast(op("Transpose", x, perm=[0, 2, 3, 1]), FLOAT, dtype)
    op("Identity", x, output=y)
    return nodes.written


def _declared(name: str, dtype: int, dimensions: list[str]) -> bytes:
    put = protobuf.field
    shape = b"".join(put(1, put(2, each)) for each in dimensions)
    return put(_INPUT, put(_NAME, name) + put(2, put(1, put(1, dtype) + put(2, shape))))
