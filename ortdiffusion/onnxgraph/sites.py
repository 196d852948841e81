"""The places in a graph where a LoRA's nodes can be added."""

import dataclasses
from typing import Literal, TypeAlias

FLOAT = 1  # as ONNX numbers it


Kind: TypeAlias = Literal["linear", "conv", "upsampled", "table"]


@dataclasses.dataclass(frozen=True)
class Site:
    """The values that a layer reads and writes. A graph lists its sites in its metadata."""

    layer: str
    kind: Kind
    x: str
    y: str
    shape: list[int]  # of the layer's weight, in torch's layout
    # The first output and the one past the last, if `y` has only some of them.
    rows: list[int] = dataclasses.field(default_factory=list)
    strides: list[int] = dataclasses.field(default_factory=list)
    pads: list[int] = dataclasses.field(default_factory=list)
    channels_last: bool = False
    x_type: int = FLOAT
    y_type: int = FLOAT
