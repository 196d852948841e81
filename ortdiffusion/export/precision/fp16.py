"""fp16 for all but the nodes that need more range or precision."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
from onnx import NodeProto, helper

from ortdiffusion.export.layers import scores_of
from ortdiffusion.onnxgraph.builder import FLOAT, FLOAT16, Graph

_LARGEST = float(np.finfo(np.float16).max)
# Other prompts and sizes peak higher than the measured ones, and so do a matmul's partial sums.
SAFE_PEAK = _LARGEST / 8
# A group norm fixes a map's mean square, so a peak after it can grow at most as the side does.
# That is 64 times from the smallest measured image to the largest, and leaves 4 for the content.
SAFE_PEAK_AT_ANY_SIZE = _LARGEST / 256
_FP32_SCALES = ("Resize", "GroupNorm")  # their kernels take all but the first input in float32
_LINEAR = ("Conv", "NhwcConv", "MatMul")
_NORMS = ("InstanceNormalization", "GroupNorm")
# Their result has the scale of their float inputs.
_SCALE_KEEPING = ("Add", "Concat", "Gather", "Identity", "Pad", "Reshape", "Slice", "Transpose")
_FIXED = ""  # marks a group whose scale must stay as it is


def to_fp16(graph: Graph, peaks: dict[str, float], limit: float, native_io: bool) -> int:
    """Convert in place the nodes whose values peak below `limit`. Return how many stay fp32."""

    def is_large(name: str) -> bool:
        return not peaks.get(name, 0) < limit

    def needs_range(node: NodeProto) -> bool:
        return any(map(is_large, (*node.input, *node.output, scores_of(node.name))))

    floats = {name for name, dtype in graph.dtypes.items() if dtype == FLOAT}
    if native_io:
        for name in floats & graph.inputs.keys() - graph.precise:
            graph.dtypes[name] = FLOAT if is_large(name) else FLOAT16
    wanted: dict[str, int] = {}
    kept = 0
    for node in graph.nodes:
        if node.name in graph.outputs:
            is_half = native_io and not needs_range(node)
        else:
            is_half = node.name not in graph.precise and not needs_range(node)
            kept += node.name not in graph.precise and not is_half and node.name in floats
        wanted[node.name] = FLOAT16 if is_half else FLOAT

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        for position, name in enumerate(node.input):
            is_scales = node.op_type in _FP32_SCALES and position > 0
            if name in floats and node.op_type != "Shape" and not is_scales:
                node.input[position] = _as_type(graph, name, wanted[node.name])
        if node.name in floats:
            graph.dtypes[node.name] = wanted[node.name]
        graph.nodes.append(node)
    return kept


def narrow_io(graph: Graph) -> None:
    """Put fp16 inputs and outputs around a graph that has them in fp32, in place."""
    wide = {
        name: f"{name}/fp32"
        for name in graph.inputs
        if graph.dtypes[name] == FLOAT and name not in graph.precise
    }
    narrow = graph.outputs.keys() - graph.precise
    for node in graph.nodes:
        if node.op_type != "Shape":
            node.input[:] = [wide.get(name, name) for name in node.input]
        if node.name in narrow:
            node.CopyFrom(helper.make_node("Cast", node.input, node.output, node.name, to=FLOAT16))
    graph.nodes[:0] = [helper.make_node("Cast", [n], [w], w, to=FLOAT) for n, w in wide.items()]
    graph.dtypes |= dict.fromkeys([*wide, *narrow], FLOAT16)


def report_peaks(graph: Graph) -> list[str]:
    """Make each value's largest magnitude the graph's only output. Return the values' names."""
    names: list[str] = []
    nodes, graph.nodes = graph.nodes, []

    def watch(name: str) -> None:
        # Right after its value, so that the value can be freed as early as it always was.
        if graph.dtypes[name] == FLOAT:
            names.append(name)
            with graph.scope(f"peak/{name}"):
                peak = graph.op("ReduceMax", graph.op("Abs", name), keepdims=0)
                graph.op("Reshape", peak, [1], name=f"peak/{name}")

    for name in graph.inputs:
        watch(name)
    for node in nodes:
        graph.nodes.append(node)
        watch(node.name)
    graph.op("Concat", *(f"peak/{name}" for name in names), name="peaks", axis=0)
    graph.outputs = {"peaks": [len(names)]}
    return names


def rescale(graph: Graph, peaks: dict[str, float], limit: float) -> dict[str, float]:
    """Bring values below `limit` where that is possible, in place. Return the new peaks.

    A norm ignores the scale of its input, and a linear layer can take a scale in or out through its
    weights. So the values between such layers can all be divided by a power of two, which is exact.
    """
    factors: dict[str, float] = defaultdict(lambda: 1.0)
    for values in _sharing_a_scale(graph):
        peak = max(peaks.get(name, 0) for name in values)
        if _FIXED not in values and limit <= peak < math.inf:
            factors |= dict.fromkeys(values, 2.0 ** -(math.floor(math.log2(peak / limit)) + 1))
    for node in graph.nodes:
        if _is_linear(graph, node):
            factors[node.input[1]] = factors[node.name] / factors[node.input[0]]
        elif node.op_type in _NORMS:
            epsilon = next(entry for entry in node.attribute if entry.name == "epsilon")
            epsilon.f *= factors[node.input[0]] ** 2
    for name, weight in graph.weights.items():
        if factors[name] != 1:
            graph.weights[name] = weight.mapped(partial(np.multiply, factors[name]))
    return {name: peak * factors[name] for name, peak in peaks.items()}


def _as_type(graph: Graph, name: str, dtype: int) -> str:
    if graph.dtypes[name] == dtype:
        return name
    if name in graph.weights:  # each has one reader, so it changes type and keeps its name
        return graph.weight(name, graph.weights[name].as_type(FLOAT16))
    converted = f"{name}/{'fp16' if dtype == FLOAT16 else 'fp32'}"
    if converted not in graph.dtypes:
        graph.dtypes[converted] = dtype
        if name in graph.constants:
            graph.constants[converted] = graph.constants[name].astype(np.float16)
        else:
            graph.nodes.append(helper.make_node("Cast", [name], [converted], converted, to=dtype))
    return converted


def _sharing_a_scale(graph: Graph) -> set[frozenset[str]]:
    """Return the groups of values and biases that can only be scaled together."""
    groups: dict[str, frozenset[str]] = {}
    given = [[name, _FIXED] for name in (*graph.inputs, *graph.outputs, *graph.constants)]
    for tied in (*given, *(_tied_by(graph, node) for node in graph.nodes)):
        parts = (groups.get(name, {name}) for name in tied if name != _FIXED)
        joined = frozenset(tied).union(*parts)
        groups |= dict.fromkeys(joined, joined)
    return set(groups.values())


def _tied_by(graph: Graph, node: NodeProto) -> list[str]:
    floats = [name for name in node.input if name and graph.dtypes[name] == FLOAT]
    if node.op_type == "Shape":
        return []
    if _is_linear(graph, node):
        return [node.name, *floats[2:]]  # its bias
    if node.op_type in _NORMS:
        return [node.name, _FIXED]
    if node.op_type == "Resize":
        return [node.name, node.input[0]]
    return [node.name, *floats, *([] if node.op_type in _SCALE_KEEPING else [_FIXED])]


def _is_linear(graph: Graph, node: NodeProto) -> bool:
    return node.op_type in _LINEAR and node.input[1] in graph.weights
