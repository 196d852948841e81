"""An ONNX file's inputs, outputs and operators, read without its weights."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ortdiffusion.onnxgraph import STANDARD_DOMAINS, reading

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.proto import pb


@dataclass(frozen=True)
class Value:
    """An input or an output of a graph."""

    name: str
    type: str  # of its elements, or else "sequence", "map" and so on
    shape: list[int | str | None] | None  # None for an unknown size, or an unknown rank
    optional: bool

    @classmethod
    def of(cls, value: "pb.ValueInfoProto", has_default: bool = False) -> Self:
        from ortdiffusion.onnxgraph.proto import TYPE_NAMES

        is_optional = value.type.HasField("optional_type")
        kind = value.type.optional_type.elem_type if is_optional else value.type
        tensor, shape = kind.tensor_type, None
        label = (kind.WhichOneof("value") or "unknown").removesuffix("_type").replace("_", " ")
        if label == "tensor":
            label = TYPE_NAMES.get(tensor.elem_type, f"ONNX type {tensor.elem_type}")
        if tensor.HasField("shape"):
            shape = list(map(_size, tensor.shape.dim))
        return cls(_text(value.name), label, shape, is_optional or has_default)


@dataclass(frozen=True)
class GraphSummary:
    inputs: list[Value]
    outputs: list[Value]
    opset: int | None
    other_opsets: dict[str, int]  # by domain
    operators: dict[str, int]  # the most frequent first, with their domain unless it is standard


def summarise(path: Path) -> GraphSummary:
    with reading(path) as file:
        defaults = {tensor.name for tensor in file.model.graph.initializer}
        opsets = (o for o in file.model.opset_import if o.domain not in STANDARD_DOMAINS)
        return GraphSummary(
            inputs=[Value.of(value, name in defaults) for name, value in file.inputs.items()],
            outputs=list(map(Value.of, file.model.graph.output)),
            opset=file.opset or None,
            other_opsets={_text(opset.domain): opset.version for opset in opsets},
            operators=dict(Counter(map(_operator, file.nodes())).most_common()),
        )


def _operator(node: "pb.NodeProto") -> str:
    name, domain = _text(node.op_type), _text(node.domain)
    return name if domain in STANDARD_DOMAINS else f"{domain}.{name}"


def _size(dimension: "pb.TensorShapeProto.Dimension") -> int | str | None:
    is_fixed = dimension.HasField("dim_value") and dimension.dim_value >= 0  # some tools write -1
    return dimension.dim_value if is_fixed else _text(dimension.dim_param) or None


def _text(text: str | bytes) -> str:
    """Return a string field, or raise if it isn't UTF-8. protobuf then gives it as bytes."""
    return text if isinstance(text, str) else text.decode()
