"""Passes over an emitted graph: slimming, stages, plain upsamplers and built-in guidance.

A graph has no weights yet, so it stays small however large the model is.
"""

import copy
from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from ortdiffusion.onnxgraph import RMS_NORM
from ortdiffusion.onnxgraph.builder import FLOAT, FLOAT16, Dimensions, Graph, Upsampler
from ortdiffusion.onnxgraph.wiring import Wiring, assign, rename

_LARGEST_FOLDED_BYTES = 1 << 20
_SHAPED_LIKE_FIRST_INPUT = ("MultiHeadAttention", "GroupNorm", "RotaryEmbedding", RMS_NORM)
_SHARED_INPUTS = ("sample", "timestep")
_OUTPUT = "out_sample"
INNER = "guidance/{}"  # what the body calls an input


def slim(model: onnx.ModelProto, weights: Collection[str], is_static: bool) -> onnx.ModelProto:
    """Return the model as onnxslim simplifies it. `weights` name the inputs that stand for them."""
    if not is_static:
        return _slim(model, weights)
    # With every shape known, the nodes that compute shapes fold away. Each round shows more.
    while True:
        before = _shape_nodes(model)
        del model.graph.value_info[:]
        model.graph.value_info.extend(_infer_shapes(model))
        model = _slim(model, weights)
        if _shape_nodes(model) in (0, before):
            return model


def cut_into_stages(graph: Graph) -> dict[str, Graph]:
    """Return the stages by name. Work on shapes is repeated in each one that needs it."""
    handed = {name: shape for values in graph.handovers.values() for name, shape in values.items()}
    wiring, stages = Wiring(graph.nodes), {}
    for name, outputs in (graph.handovers | {"last": graph.outputs}).items():
        given = {key: shape for key, shape in (graph.inputs | handed).items() if key not in outputs}
        stage = stages[name] = copy.copy(graph)
        stage.name = f"{graph.name}.{name}"
        stage.nodes, needed = wiring.upstream(outputs, given)
        stage.inputs = _own_batches({key: shape for key, shape in given.items() if key in needed})
        stage.outputs = _own_batches(outputs)
        stage.weights = {key: weight for key, weight in graph.weights.items() if key in needed}
    return stages


def with_plain_upsamplers(graph: Graph) -> None:
    """Turn upsamplers back into Resize and Conv, in place, over the weights stored tap by tap.

    On a card, the taps' sums would double a decoder's memory. Call it after the conversion to
    fp16, which settles the types of the shared weights.
    """
    upsamplers = {upsampler.y: upsampler for upsampler in graph.upsamplers}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.name in upsamplers:
            with graph.scope(node.name):
                _write_upsampler(graph, upsamplers[node.name])
        else:
            graph.nodes.append(node)
    handed = (name for values in graph.handovers.values() for name in values)
    graph.nodes = graph.nodes_for([*graph.outputs, *handed])


def with_guidance(
    body: onnx.ModelProto, weights: Collection[str], optional: bool
) -> onnx.ModelProto:
    """Add `cfg_scale`, and a `negative_` twin of each condition. `optional` puts them behind If.

    The body is written once. Small steps before and after it double the batch and combine the
    halves; with `If`, only those steps are conditional. Weights inside a branch would load twice,
    and weights used from one would lose ONNX Runtime's faster convolution layout.
    """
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


def _shape_nodes(model: onnx.ModelProto) -> int:
    return sum(node.op_type == "Shape" for node in model.graph.node)


def _slim(model: onnx.ModelProto, weights: Collection[str]) -> onnx.ModelProto:
    import onnxslim  # late, so that an export's first checks don't wait for it

    # Its time grows with inputs times nodes, which for SDXL is minutes: it sees weights as values.
    declared = list(model.graph.input)
    model.graph.ClearField("input")
    for value in declared:
        (model.graph.value_info if value.name in weights else model.graph.input).append(value)
    # onnxslim's own inference stops at fused attention, and takes most of its time.
    slimmed: onnx.ModelProto = onnxslim.slim(
        model, no_shape_infer=True, size_threshold=_LARGEST_FOLDED_BYTES
    )
    slimmed.ir_version = model.ir_version
    assign(slimmed.graph.value_info, (v for v in slimmed.graph.value_info if v.name not in weights))
    assign(slimmed.graph.input, declared)
    return slimmed


def _infer_shapes(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the values' shapes, inferred on a copy that has only standard operators."""
    standard = copy.deepcopy(model)
    nodes = []
    for node in standard.graph.node:
        if node.op_type == "MatMulNBits":
            shape = [helper.get_node_attr_value(node, side) for side in ("K", "N")]
            name = f"{node.output[0]}/weight"
            standard.graph.input.append(helper.make_tensor_value_info(name, FLOAT, shape))
            node.CopyFrom(helper.make_node("MatMul", [node.input[0], name], node.output))
        elif node.op_type == "MatMulIntegerToFloat":
            sums = f"{node.output[0]}/sums"
            nodes.append(helper.make_node("MatMulInteger", node.input[:2], [sums]))
            node.CopyFrom(helper.make_node("Cast", [sums], node.output, to=FLOAT))
        elif node.op_type in _SHAPED_LIKE_FIRST_INPUT:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        nodes.append(node)
    assign(standard.graph.node, nodes)
    return list(onnx.shape_inference.infer_shapes(standard, data_prop=True).graph.value_info)


def _own_batches(values: dict[str, Dimensions]) -> dict[str, Dimensions]:
    """Name each value's batch apart, since one row of latents may meet two of prompts."""
    return {
        name: [batch if isinstance(batch, int) else f"{name}.batch", *rest]
        for name, (batch, *rest) in values.items()
    }


def _write_upsampler(graph: Graph, upsampler: Upsampler) -> None:
    op, result_type = graph.op, graph.dtypes[upsampler.y]
    values = (*upsampler.taps, upsampler.bias, upsampler.y)
    dtype = FLOAT16 if all(graph.dtypes[name] == FLOAT16 for name in values) else FLOAT

    def typed(name: str) -> str:
        return name if graph.dtypes[name] == dtype else op("Cast", name, to=dtype)

    # ONNX Runtime works the kernel out once, while it loads.
    taps = op("Concat", *map(typed, upsampler.taps), axis=0)
    shape = [3, 3, *upsampler.channels]
    kernel = op("Transpose", op("Reshape", taps, shape), perm=[3, 2, 0, 1])
    x = graph.upsample(typed(upsampler.x), upsampler.sides)
    name = upsampler.y if dtype == result_type else None
    y = op("Conv", x, kernel, typed(upsampler.bias), name=name, kernel_shape=[3, 3], pads=[1] * 4)
    if y != upsampler.y:
        op("Cast", y, name=upsampler.y, to=result_type)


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
