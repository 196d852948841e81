"""Passes over an emitted graph: slimming it, cutting it into stages, and plain upsamplers.

A graph has no weights yet, so it stays small however large the model is.
"""

import copy
from collections.abc import Collection

import onnx

from ortdiffusion.export.layers import RMS_NORM
from ortdiffusion.onnxgraph.builder import FLOAT, FLOAT16, Dimensions, Graph, Upsampler
from ortdiffusion.onnxgraph.wiring import Wiring, assign

_LARGEST_FOLDED_BYTES = 1 << 20
_SHAPED_LIKE_FIRST_INPUT = ("MultiHeadAttention", "GroupNorm", "RotaryEmbedding", RMS_NORM)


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
            shape = [onnx.helper.get_node_attr_value(node, side) for side in ("K", "N")]
            name = f"{node.output[0]}/weight"
            standard.graph.input.append(onnx.helper.make_tensor_value_info(name, FLOAT, shape))
            node.CopyFrom(onnx.helper.make_node("MatMul", [node.input[0], name], node.output))
        elif node.op_type == "MatMulIntegerToFloat":
            sums = f"{node.output[0]}/sums"
            nodes.append(onnx.helper.make_node("MatMulInteger", node.input[:2], [sums]))
            node.CopyFrom(onnx.helper.make_node("Cast", [sums], node.output, to=FLOAT))
        elif node.op_type in _SHAPED_LIKE_FIRST_INPUT:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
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
    shape = [3, 3, *graph.weights[upsampler.taps[0]].shape]
    kernel = op("Transpose", op("Reshape", taps, shape), perm=[3, 2, 0, 1])
    x = graph.upsample(typed(upsampler.x), upsampler.sides)
    name = upsampler.y if dtype == result_type else None
    y = op("Conv", x, kernel, typed(upsampler.bias), name=name, kernel_shape=[3, 3], pads=[1] * 4)
    if y != upsampler.y:
        op("Cast", y, name=upsampler.y, to=result_type)
