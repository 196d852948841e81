"""onnxslim, on a graph without its weights: it stays small, however large the model."""

import copy
from collections.abc import Collection

import onnx

from ortdiffusion.export.layers.plain import RMS_NORM
from ortdiffusion.onnxgraph.builder import FLOAT, FLOAT16, Dimensions, Graph, Upsampler

_LARGEST_FOLDED_BYTES = 1 << 20
_SHAPED_LIKE_FIRST_INPUT = ("MultiHeadAttention", "GroupNorm", "RotaryEmbedding", RMS_NORM)


def slim(model: onnx.ModelProto, weights: Collection[str], is_static: bool) -> onnx.ModelProto:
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
    values = [value for value in slimmed.graph.value_info if value.name not in weights]
    for field, entries in (("value_info", values), ("input", declared)):
        slimmed.graph.ClearField(field)
        getattr(slimmed.graph, field).extend(entries)
    return slimmed


def _infer_shapes(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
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
    standard.graph.ClearField("node")
    standard.graph.node.extend(nodes)
    return list(onnx.shape_inference.infer_shapes(standard, data_prop=True).graph.value_info)


def cut_into_stages(graph: Graph) -> dict[str, Graph]:
    """Return the stages by name. Work on shapes is repeated in each one that needs it."""
    handed = {name: each for values in graph.handovers.values() for name, each in values.items()}
    stages = {}
    for name, outputs in (graph.handovers | {"last": graph.outputs}).items():
        given = {key: each for key, each in (graph.inputs | handed).items() if key not in outputs}
        nodes = graph.nodes_for(outputs, given)
        needed = {name for node in nodes for name in node.input}
        stage = stages[name] = copy.copy(graph)
        stage.name, stage.nodes = f"{graph.name}.{name}", nodes
        stage.inputs = _own_batches({key: each for key, each in given.items() if key in needed})
        stage.outputs = _own_batches(outputs)
        stage.weights = {key: weight for key, weight in graph.weights.items() if key in needed}
    return stages


def _own_batches(values: dict[str, Dimensions]) -> dict[str, Dimensions]:
    """Name each value's batch apart, since one row of latents may meet two of prompts."""
    return {
        name: [batch if isinstance(batch, int) else f"{name}.batch", *rest]
        for name, (batch, *rest) in values.items()
    }


# Upsamplers as Resize and Conv again, over the weights that are stored tap by tap.
#
# On a card, the taps' sums would double a decoder's memory.


def with_plain_upsamplers(graph: Graph) -> None:
    """Convert in place. It comes after fp16, which has settled the types of the shared weights."""
    upsamplers = {upsampler.y: upsampler for upsampler in graph.upsamplers}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.name in upsamplers:
            with graph.scope(node.name):
                _write(graph, upsamplers[node.name])
        else:
            graph.nodes.append(node)
    handed = (name for each in graph.handovers.values() for name in each)
    graph.nodes = graph.nodes_for([*graph.outputs, *handed])


def _write(graph: Graph, upsampler: Upsampler) -> None:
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
