"""Adding branches to a serialised graph, at the sites that it lists."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from ortdiffusion.errors import ModelError
from ortdiffusion.runtime.protobuf import Message, field

SITES_KEY = "ortdiffusion.sites"
TOKEN_TABLE = "token_embedding"
DOWN, UP = "lora.{}.down", "lora.{}.up"
KEPT, VECTORS = "embedding.kept", "embedding.vectors"
ADDED = ("lora.", "embedding.")  # the prefixes of those inputs

# Field numbers, from onnx.proto.
_GRAPH, _METADATA = 7, 14
_NODE, _INPUT = 1, 11
_NODE_OUTPUT = 2
_FLOAT = 1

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
    x_type: int = 1  # as ONNX numbers them
    y_type: int = 1


def with_branches(path: Path, ranks: Mapping[str, int | None]) -> bytes:
    """Return the graph with a branch at each layer in `ranks`. A rank of None is dynamic."""
    model = Message.of(path.read_bytes())
    sites = {site.y: site for site in _sites(model, path) if site.layer in ranks}
    inputs: dict[str, bytes] = {}
    pieces = []
    for entry in model.first(_GRAPH).fields():
        output = entry.value.first(_NODE_OUTPUT).text() if entry.number == _NODE else ""
        if site := sites.get(output):
            branch = _Branch(site, inputs)
            renamed = (
                field(_NODE_OUTPUT, branch.base) if each.number == _NODE_OUTPUT else each.encoded()
                for each in entry.value.fields()
            )
            pieces += [field(_NODE, b"".join(renamed)), *branch.write(ranks[site.layer])]
        else:
            pieces.append(entry.encoded())
    rest = (each.encoded() for each in model.fields() if each.number not in (_GRAPH, _METADATA))
    return b"".join([*rest, field(_GRAPH, b"".join([*pieces, *inputs.values()]))])


def _sites(model: Message, path: Path) -> list[Site]:
    for entry in model.all(_METADATA):
        if entry.first(1).text() == SITES_KEY:
            return [Site(**each) for each in json.loads(entry.first(2).text())]
    raise ModelError(
        f"{path} can't take a LoRA or an embedding. Export the model with ortdiffusion, "
        "without --no-external-data, and don't `replace` that graph."
    )


class _Branch:
    """The layer's own result becomes `base`, and the branch's last node takes over its name."""

    def __init__(self, site: Site, inputs: dict[str, bytes]) -> None:
        self._site, self._inputs = site, inputs
        self._nodes: list[bytes] = []
        self.base = f"{site.y}/base"

    def write(self, rank: int | None) -> list[bytes]:
        site = self._site
        if site.kind == "table":
            base = self._op("Mul", self.base, self._input(KEPT, [1, "tokens", 1], site.y_type))
            added = self._input(VECTORS, [1, "tokens", site.shape[1]], site.y_type)
        else:
            base, added = self.base, self._low_rank(rank or f"{site.layer}.rank")
        self._op("Add", base, added, output=site.y)
        return self._nodes

    def _low_rank(self, rank: int | str) -> str:
        site, op = self._site, self._op
        outputs, *inputs = site.shape
        down = self._input(DOWN.format(site.layer), [rank, math.prod(inputs)], site.x_type)
        up = self._input(UP.format(site.layer), [outputs, rank], site.x_type)
        if site.rows:
            up = op("Slice", up, site.rows[:1], site.rows[1:])
        if site.kind == "linear":
            y = op("MatMul", op("MatMul", site.x, op("Transpose", down)), op("Transpose", up))
        else:
            y = self._convolved(op("Reshape", down, [-1, *inputs]), op("Unsqueeze", up, [2, 3]))
        return y if site.x_type == site.y_type else op("Cast", y, to=site.y_type)

    def _convolved(self, down: str, up: str) -> str:
        site, op = self._site, self._op
        x = op("Transpose", site.x, perm=[0, 3, 1, 2]) if site.channels_last else site.x
        if site.kind == "upsampled":
            sides = op("Gather", op("Shape", self.base), [1, 2] if site.channels_last else [2, 3])
            sizes = op("Concat", op("Slice", op("Shape", x), [0], [2]), sides, axis=0)
            nearest = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            x = op("Resize", x, "", "", sizes, **nearest)
        x = op("Conv", x, down, kernel_shape=site.shape[2:], strides=site.strides, pads=site.pads)
        y = op("Conv", x, up, kernel_shape=[1, 1])
        return op("Transpose", y, perm=[0, 2, 3, 1]) if site.channels_last else y

    def _input(self, name: str, dimensions: Sequence[int | str], dtype: int) -> str:
        shape = b"".join(field(1, field(1 if isinstance(d, int) else 2, d)) for d in dimensions)
        tensor = field(1, field(1, _FLOAT) + field(2, shape))
        self._inputs[name] = field(_INPUT, field(1, name) + field(2, tensor))
        return name if dtype == _FLOAT else self._op("Cast", name, to=dtype)

    def _op(self, kind: str, *inputs: str | list[int], **attributes: int | str | list[int]) -> str:
        names = [x if isinstance(x, str) else self._op("Constant", value_ints=x) for x in inputs]
        output = str(attributes.pop("output", f"{self._site.y}/branch_{len(self._nodes)}"))
        node = [field(1, name) for name in names] + [field(_NODE_OUTPUT, output), field(4, kind)]
        node += [field(5, _attribute(name, value)) for name, value in attributes.items()]
        self._nodes.append(field(_NODE, b"".join(node)))
        return output


def _attribute(name: str, value: int | str | list[int]) -> bytes:
    if isinstance(value, list):
        return field(1, name) + b"".join(field(8, each) for each in value) + field(20, 7)
    number, kind = (3, 2) if isinstance(value, int) else (4, 3)
    return field(1, name) + field(number, value) + field(20, kind)
