"""onnxslim, on a graph without its weights: it stays small, however large the model."""

import copy
from collections.abc import Collection

import onnx
import onnxslim

from ortdiffusion.export.graph.builder import FLOAT
from ortdiffusion.export.layers.plain import RMS_NORM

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
