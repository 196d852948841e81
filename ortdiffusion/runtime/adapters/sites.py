"""Where a layer reads and writes in a graph. A graph lists its sites in its metadata."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

SITES_KEY = "ortdiffusion.sites"
TOKEN_TABLE = "token_embedding"

Kind: TypeAlias = Literal["linear", "conv", "upsampled", "table"]


@dataclass(frozen=True)
class Site:
    layer: str
    kind: Kind
    x: str
    y: str
    shape: list[int]  # of the layer's weight, in torch's layout
    rows: list[int] = field(default_factory=list)  # start and stop, if `y` has only some outputs
    strides: list[int] = field(default_factory=list)
    pads: list[int] = field(default_factory=list)
    channels_last: bool = False
    x_type: int = 1  # as ONNX numbers them
    y_type: int = 1
