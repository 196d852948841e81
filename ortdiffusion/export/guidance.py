"""Classifier-free guidance inside the denoiser's graph.

The body is written once. Small steps before and after it double the batch and combine the
halves; with `If`, only those steps are conditional. Weights inside a branch would load twice,
and weights used from one would lose ONNX Runtime's faster convolution layout.
"""

import copy
from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from ortdiffusion.onnxgraph.builder import FLOAT
from ortdiffusion.onnxgraph.wiring import assign, rename

_SHARED_INPUTS = ("sample", "timestep")
_OUTPUT = "out_sample"
INNER = "guidance/{}"  # what the body calls an input


def with_guidance(
    body: onnx.ModelProto, weights: Collection[str], optional: bool
) -> onnx.ModelProto:
    """Add `cfg_scale`, and a `negative_` twin of each condition. `optional` puts them behind If."""
    model = copy.deepcopy(body)
    graph = model.graph
    inputs = [value for value in body.graph.input if value.name not in weights]
    negatives = [
        _renamed(value, f"negative_{value.name}")
        for value in inputs
        if value.name not in _SHARED_INPUTS
    ]
    inner = {value.name: INNER.format(value.name) for value in (*inputs, graph.output[0])}
    del graph.value_info[:]  # the body's batch is no longer the inputs'
    rename(graph.node, inner)

    before = [node for value in inputs for node in _doubled(value, inner[value.name])]
    after = _combined(inner[_OUTPUT], graph.output[0].type.tensor_type.elem_type)
    scale = helper.make_tensor_value_info("cfg_scale", FLOAT, [])
    if optional:
        one = helper.make_node("Constant", [], ["guidance/one"], value_float=1.0)
        test = helper.make_node("Greater", ["cfg_scale", "guidance/one"], ["guidance/on"])
        before = [one, test, _if_guided(before, {inner[v.name]: v for v in inputs})]
        after = [_if_guided(after, {_OUTPUT: _renamed(graph.output[0], inner[_OUTPUT])})]
        graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), "cfg_scale"))
        graph.initializer.extend(map(_placeholder, negatives))
    assign(graph.node, [*before, *graph.node, *after])
    graph.input.extend([*negatives, scale])
    return model


def fix_batch(model: onnx.ModelProto, batch: int) -> None:
    """Fix the batch size of the inputs and outputs. The body still runs one batch or two."""
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim[:1]:
            if dimension.dim_param:
                dimension.dim_value = batch


def _doubled(value: ValueInfoProto, doubled: str) -> list[NodeProto]:
    name, dimensions = value.name, value.type.tensor_type.shape.dim
    if name not in _SHARED_INPUTS:
        return [helper.make_node("Concat", [name, f"negative_{name}"], [doubled], axis=0)]
    if not dimensions:
        return [helper.make_node("Identity", [name], [doubled])]
    if name == "sample":
        return [helper.make_node("Concat", [name, name], [doubled], axis=0)]
    return [  # one timestep may stand for the whole batch
        helper.make_node("Shape", ["sample"], ["guidance/shape"]),
        helper.make_node("Constant", [], ["guidance/first"], value_ints=[0]),
        helper.make_node("Gather", ["guidance/shape", "guidance/first"], ["guidance/batch"]),
        helper.make_node("Expand", [name, "guidance/batch"], ["guidance/timesteps"]),
        helper.make_node("Concat", ["guidance/timesteps"] * 2, [doubled], axis=0),
    ]


def _combined(both: str, dtype: int) -> list[NodeProto]:
    wide, positive, negative, gap, push, total = (
        f"guidance/{name}" for name in ("wide", "positive", "negative", "gap", "push", "total")
    )
    return [
        helper.make_node("Cast", [both], [wide], to=FLOAT),
        # Explicit sizes, since an even Split is spelt differently from opset 18.
        helper.make_node("Shape", ["sample"], ["guidance/outer_shape"]),
        helper.make_node("Constant", [], ["guidance/twice"], value_ints=[0, 0]),
        helper.make_node("Gather", ["guidance/outer_shape", "guidance/twice"], ["guidance/halves"]),
        helper.make_node("Split", [wide, "guidance/halves"], [positive, negative], axis=0),
        helper.make_node("Sub", [positive, negative], [gap]),
        helper.make_node("Mul", [gap, "cfg_scale"], [push]),
        helper.make_node("Add", [negative, push], [total]),
        helper.make_node("Cast", [total], [_OUTPUT], to=dtype),
    ]


def _if_guided(nodes: list[NodeProto], otherwise: dict[str, ValueInfoProto]) -> NodeProto:
    """Return an If whose results come from `nodes` when guided, and else from the values given."""
    rename(nodes, {name: f"{name}/guided" for name in otherwise})
    plain = [
        helper.make_node("Identity", [v.name], [f"{name}/plain"]) for name, v in otherwise.items()
    ]

    def branch(label: str, steps: list[NodeProto]) -> onnx.GraphProto:
        results = [_renamed(value, f"{name}/{label}") for name, value in otherwise.items()]
        for result in results:
            for dimension in result.type.tensor_type.shape.dim[:1]:
                dimension.Clear()  # the batch, or twice that
        return helper.make_graph(steps, label, [], results)

    return helper.make_node(
        "If",
        ["guidance/on"],
        list(otherwise),
        then_branch=branch("guided", nodes),
        else_branch=branch("plain", plain),
    )


def _placeholder(value: ValueInfoProto) -> onnx.TensorProto:
    """Return a default that lets the input be left out. If guidance reads it, the NaN shows."""
    tensor = value.type.tensor_type
    shape = [dimension.dim_value or 1 for dimension in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return numpy_helper.from_array(np.full(shape, np.nan, dtype), value.name)


def _renamed(value: ValueInfoProto, name: str) -> ValueInfoProto:
    twin = copy.deepcopy(value)
    twin.name = name
    return twin
