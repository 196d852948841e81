"""Padding the keys of masked attention to a multiple of 8, which CUDA's fused kernel needs.

ONNX Runtime chooses that kernel by the number of queries, and it fails on the number of keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ortdiffusion.onnxgraph.protobuf import Message
from ortdiffusion.onnxgraph.sites import FLOAT
from ortdiffusion.runtime.adapters.branches import Nodes
from ortdiffusion.runtime.adapters.splice import GRAPH, NODE, NODE_INPUT, NODE_KIND, NODE_OUTPUT
from ortdiffusion.runtime.engine.graph_edits import GraphEditor

_MULTIPLE = 8
_HIDDEN = -30000  # the bias of an added key, which fp16 holds too
_KEY, _VALUE, _BIAS = 1, 2, 5  # MultiHeadAttention's inputs
_CAST_TYPE = (5, 3)  # from onnx.proto: a node's first attribute, and that one's integer


@dataclass(frozen=True)
class AlignKeys:
    def apply(self, editor: GraphEditor) -> None:
        nodes = editor.model.first(GRAPH).all(NODE)
        makers = {node.first(NODE_OUTPUT).text(): node for node in nodes}
        for output, node in makers.items():
            inputs = [each.text() for each in node.all(NODE_INPUT)]
            if node.first(NODE_KIND).text() == "MultiHeadAttention" and any(inputs[_BIAS:]):
                key, value, bias = inputs[_KEY], inputs[_VALUE], inputs[_BIAS]
                padded = _padded(editor.added, key, value, bias, _type_of(makers[key]))
                editor.replace_inputs(output, padded)


def _type_of(maker: Message) -> int:
    """Return the type of a transformer's keys, which are cast just before 16-bit attention."""
    return maker.first(*_CAST_TYPE).integer() if maker.first(NODE_KIND).text() == "Cast" else FLOAT


def _padded(nodes: Nodes, key: str, value: str, bias: str, dtype: int) -> Mapping[str, str]:
    """Repeat the last key and value, and hide the copies. CUDA has no Pad for bf16 in 1.26."""
    op = nodes.op

    def scalar(number: int) -> str:
        return op("Constant", value_int=number)

    # From the bias, which all blocks share, so that these nodes are written once.
    count = op("Gather", op("Shape", bias), scalar(3))
    multiples = op("Div", op("Add", count, scalar(_MULTIPLE - 1)), scalar(_MULTIPLE))
    total = op("Mul", multiples, scalar(_MULTIPLE))
    rows = op("Min", op("Range", scalar(0), total, scalar(1)), op("Sub", count, scalar(1)))
    pads = op("Concat", [0] * 7, op("Unsqueeze", op("Sub", total, count), [0]), axis=0)
    hidden = op("Cast", scalar(_HIDDEN), to=FLOAT)
    longer = op("Pad", nodes.cast(bias, dtype, FLOAT), pads, hidden)
    gathered = {each: op("Gather", each, rows, axis=1) for each in (key, value)}
    return gathered | {bias: nodes.cast(longer, FLOAT, dtype)}
