"""Building, editing and describing ONNX graphs.

A plain generation reads no graph, and shouldn't wait for protobuf. So only `builder`, `files` and
`editor` import it, and the runtime reaches them through `reading`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self, TypeAlias

from ortdiffusion.errors import ModelError, OrtDiffusionError, first_line

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.builder import pb
    from ortdiffusion.onnxgraph.editor import GraphEditor
    from ortdiffusion.onnxgraph.files import OnnxFile


FLOAT, FLOAT16 = 1, 10  # as `onnx.TensorProto` numbers them
STANDARD_DOMAINS, CONTRIB_DOMAIN = ("", "ai.onnx"), "com.microsoft"
KERNELS_DOMAIN = "ortdiffusion"  # of the operators in a graph for the CPU kernels
RMS_NORM = "SimplifiedLayerNormalization"  # ONNX Runtime's, though in the standard domain
SITES_KEY = "ortdiffusion.sites"  # in a model's metadata

SiteKind: TypeAlias = Literal["linear", "conv", "upsampled", "table"]


@dataclass(frozen=True)
class Site:
    """The values that a layer reads and writes, where a LoRA or an add-on can add its nodes."""

    layer: str
    kind: SiteKind
    x: str
    y: str
    shape: list[int]  # of the layer's weight, in torch's layout
    # The first output and the one past the last, if `y` has only some of them.
    rows: list[int] = field(default_factory=list)
    strides: list[int] = field(default_factory=list)
    pads: list[int] = field(default_factory=list)
    channels_last: bool = False
    x_type: int = FLOAT
    y_type: int = FLOAT


class Edit(Protocol):
    """A change to a graph, as a frozen dataclass. Equal edits give equal graphs."""

    def apply(self, editor: "GraphEditor") -> None: ...


@dataclass(frozen=True)
class Value:
    """An input or an output of a graph."""

    name: str
    type: str  # of its elements, or else "sequence", "map" and so on
    shape: list[int | str | None] | None  # None for an unknown size, or an unknown rank
    optional: bool

    @classmethod
    def of(cls, value: "pb.ValueInfoProto", has_default: bool = False) -> Self:
        from ortdiffusion.onnxgraph.builder import TYPE_NAMES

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


@contextmanager
def reading(path: Path, edits: Iterable[Edit] = ()) -> Iterator["OnnxFile"]:
    """Yield an ONNX file with these edits made in memory, and its weights unread.

    Whatever a damaged graph leads to, here or in the caller's block, becomes a `ModelError`.
    """
    from ortdiffusion.onnxgraph.editor import GraphEditor
    from ortdiffusion.onnxgraph.files import OnnxFile

    try:
        file = OnnxFile.without_weights(path)
        for number, edit in enumerate(edits):
            editor = GraphEditor(file, f"edit_{number}")
            edit.apply(editor)
            editor.finish()
        yield file
    except (OrtDiffusionError, MemoryError):
        raise
    except Exception as error:  # protobuf's own, or a name or a size that makes no sense
        raise ModelError(
            f"Can't read {path} as ONNX: {first_line(error)}. Copy or export it again."
        ) from error


def summarise(path: Path) -> GraphSummary:
    """Return a file's inputs, outputs and operators, without reading its weights."""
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
