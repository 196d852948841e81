"""Cutting a VAE's graph before each group norm, so that the norm's statistics can be inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ortdiffusion.arrays import Tensors
from ortdiffusion.onnxgraph import FLOAT, FLOAT16, KERNELS_DOMAIN, reading
from ortdiffusion.onnxgraph.wiring import Wiring, attributes_of, downstream, inputs_of

if TYPE_CHECKING:
    from onnx import GraphProto

    from ortdiffusion.onnxgraph.editor import GraphEditor

MEAN, VARIANCE = "norm.mean", "norm.variance"
# CUDA's or the CPU kernels'. Elsewhere it is an InstanceNormalization of the reshaped map.
_FUSED_NORM = "GroupNorm"
_CHANNELS_LAST = ("NhwcConv", "PackedConv")
_LAYOUT = ("Cast", "Reshape", "Transpose")
_ATTENTION = ("MultiHeadAttention", "Softmax")


class Norm(NamedTuple):
    source: str  # the map that it normalises
    output: str
    groups: int
    is_fused: bool  # and so takes statistics for each channel, not for each group


@dataclass(frozen=True)
class Segment:
    """An edit that keeps the nodes from one norm up to the next, which pass only feature maps."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    lasting: frozenset[str] = field(repr=False)  # the maps that later segments read
    channel_axis: int  # of the maps between segments
    norm: Norm | None
    has_attention: bool
    types: tuple[int, ...] = ()  # of `reads`, which a graph doesn't state

    def for_maps(self, maps: Tensors) -> "Segment":
        types = (FLOAT16 if maps[name].dtype == np.float16 else FLOAT for name in self.reads)
        return replace(self, types=tuple(types))

    def apply(self, editor: "GraphEditor") -> None:
        if self.norm:
            for number, (name, dtype) in enumerate(zip(self.reads, self.types, strict=True)):
                editor.added.input(name, [f"map_{number}_{axis}" for axis in range(4)], dtype)
            _take_statistics(editor, self.norm)
        editor.cut_to({name: name for name in self.writes})


def cut_at_norms(path: Path) -> list[Segment]:
    """Return the graph's segments in order. A graph without group norms has only one."""
    with reading(path) as file:
        graph = file.model.graph
        wiring, image = Wiring(graph.node), graph.input[0].name
        channels_last = any(node.op_type in _CHANNELS_LAST for node in wiring.nodes)
        # What comes from the image's values. Constants and shapes are computed again where needed.
        on_values = (node for node in wiring.nodes if node.op_type != "Shape")
        maps = {image, *(name for node in downstream(image, on_values) for name in node.output)}

        segments, lasting = [], {graph.output[0].name}
        norms = [None, *_norms(graph, wiring, channels_last)]
        for number, norm in reversed(list(enumerate(norms))):
            earlier = maps & wiring.upstream([norm.source if norm else image])[1]
            nodes, involved = wiring.upstream(lasting - earlier, given=earlier)
            segment = Segment(
                name=f"segment-{number}",
                reads=tuple(sorted(involved & earlier)),
                writes=tuple(sorted(lasting - earlier)),
                lasting=frozenset(lasting),
                channel_axis=3 if channels_last else 1,
                norm=norm,
                has_attention=any(node.op_type in _ATTENTION for node in nodes),
            )
            segments.append(segment)
            lasting = (lasting | involved) & earlier
        return segments[::-1]


def _norms(graph: "GraphProto", wiring: Wiring, channels_last: bool) -> Iterator[Norm]:
    nodes, producer = wiring.nodes, wiring.producer
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    added = {name for node in nodes if node.op_type == "Add" for name in node.input}
    computing = (node for node in nodes if node.op_type not in (*_LAYOUT, "Shape"))
    computed_with = {name for node in computing for name in inputs_of(node)}
    for node in nodes:
        if node.op_type == _FUSED_NORM:
            groups = attributes_of(node)["groups"].i
            yield Norm(node.input[0], node.output[0], groups, is_fused=True)
        elif node.op_type == "InstanceNormalization":
            source, scale = node.input[:2]
            for kind in _LAYOUT[: 2 + channels_last]:
                source = producer(source).input[0] if producer(source).op_type == kind else source
            # optimum-onnx's attention normalises a flattened view of the map that it is added to.
            viewed = source
            for _ in nodes:  # a damaged graph may have a cycle
                if viewed in computed_with or producer(viewed).op_type not in _LAYOUT:
                    break
                viewed = producer(viewed).input[0]
            ones = tensors.get(scale) or attributes_of(producer(scale))["value"].t
            source = viewed if viewed in added else source
            yield Norm(source, node.output[0], groups=ones.dims[0], is_fused=False)


def _take_statistics(editor: "GraphEditor", norm: Norm) -> None:
    """Put nodes in the norm's place that take MEAN and VARIANCE, as a batch norm does."""
    added, op, node = editor.added, editor.added.op, editor.wiring.producer(norm.output)
    (x, scale, bias), attributes, dtype = node.input, attributes_of(node), added.dtypes[norm.source]
    statistics = [added.input(name, ["statistics"]) for name in (MEAN, VARIANCE)]
    with editor.rewriting(norm.output):
        if norm.is_fused:
            x = op("Transpose", added.cast(x, dtype, FLOAT), perm=[0, 3, 1, 2])
        if node.domain == KERNELS_DOMAIN:  # whose vectors have three axes
            scale, bias = (op("Reshape", values, [-1]) for values in (scale, bias))
        x = op("BatchNormalization", x, scale, bias, *statistics, epsilon=attributes["epsilon"].f)
        if norm.is_fused:
            if attributes["activation"].i:
                x = op("Mul", x, op("Sigmoid", x))
            x = added.cast(op("Transpose", x, perm=[0, 2, 3, 1]), FLOAT, dtype)
        op("Identity", x, name=norm.output)
