"""Building, editing and describing ONNX graphs.

A plain generation reads no graph, and shouldn't wait for protobuf. So only `proto`, `builder`,
`files` and `editor` import it, and the runtime reaches them through `reading`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from ortdiffusion.errors import ModelError, OrtDiffusionError, first_line

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor
    from ortdiffusion.onnxgraph.files import OnnxFile

FLOAT, FLOAT16 = 1, 10  # as `onnx.TensorProto` numbers them
STANDARD_DOMAINS, CONTRIB_DOMAIN = ("", "ai.onnx"), "com.microsoft"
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
