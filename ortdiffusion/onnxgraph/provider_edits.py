"""Edits that make up for a kernel which a provider lacks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ortdiffusion.onnxgraph import CONTRIB_DOMAIN, FLOAT
from ortdiffusion.onnxgraph.wiring import attributes_of

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_MULTIPLE = 8
_HIDDEN = -30000.0  # the bias of an added key, which fp16 holds too
_KEY, _VALUE, _BIAS = 1, 2, 5  # MultiHeadAttention's inputs


@dataclass(frozen=True)
class AlignKeys:
    """Pads the keys of masked attention to a multiple of 8, which CUDA's fused kernel needs.

    ONNX Runtime chooses that kernel by the number of queries, and it fails on the number of keys.
    """

    def apply(self, editor: "GraphEditor") -> None:
        for node in editor.wiring.nodes:
            if node.op_type == "MultiHeadAttention" and any(node.input[_BIAS:]):
                key, value, bias = (node.input[at] for at in (_KEY, _VALUE, _BIAS))
                editor.replace_inputs(node, _padded(editor, key, value, bias))


@dataclass(frozen=True)
class UseContribOperators:
    """Moves standard operators to ONNX Runtime's own domain, where they have no attributes."""

    operators: tuple[str, ...]

    def apply(self, editor: "GraphEditor") -> None:
        for node in (node for node in editor.wiring.nodes if node.op_type in self.operators):
            if node.op_type == "Gelu" and [a.s for a in node.attribute] == [b"tanh"]:
                node.op_type = "FastGelu"
                del node.attribute[:]
            if not node.attribute:
                node.domain = CONTRIB_DOMAIN


@dataclass(frozen=True)
class LookUpBf16:
    """Widens bf16 weights through a table of all their values. OpenVINO takes no node in bf16."""

    def apply(self, editor: "GraphEditor") -> None:
        op, table = editor.added.op, (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
        for name, tensor in editor.initializers.items():
            if tensor.data_type == tensor.BFLOAT16:
                tensor.data_type = tensor.UINT16
                with editor.rewriting(name) as bits:
                    op("Gather", table, op("Cast", bits, to=tensor.INT32), name=name)


def _padded(editor: "GraphEditor", key: str, value: str, bias: str) -> dict[str, str]:
    """Repeat the last key and value, and hide the copies. CUDA has no Pad for bf16 in 1.26."""
    op, cast, producer = editor.added.op, editor.added.cast, editor.wiring.producer(key)
    # A transformer's keys are cast just before 16-bit attention.
    dtype = attributes_of(producer)["to"].i if producer.op_type == "Cast" else FLOAT
    # From the bias, which all blocks share, so that these nodes are written once.
    count = op("Gather", op("Shape", bias), 3)
    total = op("Mul", op("Div", op("Add", count, _MULTIPLE - 1), _MULTIPLE), _MULTIPLE)
    rows = op("Min", op("Range", 0, total, 1), op("Sub", count, 1))
    pads = op("Concat", [0] * 7, op("Unsqueeze", op("Sub", total, count), [0]), axis=0)
    longer = op("Pad", cast(bias, dtype, FLOAT), pads, _HIDDEN)
    return {
        key: op("Gather", key, rows, axis=1),
        value: op("Gather", value, rows, axis=1),
        bias: cast(longer, FLOAT, dtype),
    }
