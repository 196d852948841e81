"""The nodes that apply a change beside a layer, and the inputs that feed them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.onnxgraph.protobuf import field
from ortdiffusion.onnxgraph.sites import FLOAT, Site
from ortdiffusion.runtime.adapters.changes import Change, Factors, Hadamard, Kronecker

TOKEN_TABLE = "token_embedding"
KEPT, VECTORS = "embedding.kept", "embedding.vectors"
ADDED = ("lora.", "embedding.")  # the prefixes of the inputs that branches add
_GRAPH_INPUT = 11  # the field's number

# What a graph's nodes depend on, under names such as "LAYER factors.0 rank". None is dynamic.
Sizes: TypeAlias = Mapping[str, int | None]
Pieces: TypeAlias = Mapping[str, Sizes]  # one layer's sizes, by the piece of its change


def sizes_of(layer: str, change: Change, fixed: bool) -> dict[str, int | None]:
    """Return what the layer's branch depends on. A dynamic rank spares the next LoRA a reload."""
    sizes: dict[str, int | None] = {}
    for piece, arrays, own in _pieces(change):
        if piece.startswith("factors") and not fixed:
            own = {"rank": None}
        named = dict.fromkeys(arrays) | own
        sizes |= {f"{layer} {piece} {name}": size for name, size in named.items()}
    return sizes


def feeds_of(layer: str, change: Change) -> Tensors:
    """Return the branch's inputs. Each has two axes, so that it stays on a device between runs."""
    return {
        _input_name(layer, piece, name): np.ascontiguousarray(np.atleast_2d(values), np.float32)
        for piece, arrays, _ in _pieces(change)
        for name, values in arrays.items()
    }


def by_layer(sizes: Sizes) -> dict[str, Pieces]:
    layers: dict[str, dict[str, dict[str, int | None]]] = defaultdict(lambda: defaultdict(dict))
    for key, size in sizes.items():
        layer, piece, name = key.split(" ") if " " in key else (key, "", "")
        layers[layer][piece][name] = size
    return {layer: dict(pieces) for layer, pieces in layers.items()}


def _pieces(change: Change) -> Iterator[tuple[str, Tensors, dict[str, int | None]]]:
    """Yield the name, the arrays and the sizes of each term, and then of the layer's vectors."""
    for index, term in enumerate(change.terms):
        sizes: dict[str, int | None] = {}
        if isinstance(term, Factors):
            sizes = {"rank": len(term.down)}
        elif isinstance(term, Hadamard):
            sizes = {"rank": len(term.down), "other_rank": len(term.other_down)}
        elif isinstance(term, Kronecker):
            blocks, groups = term.left.shape
            sizes = {"blocks": blocks, "groups": groups, "height": len(term.right)}
            sizes["start"] = term.start
        yield f"{type(term).__name__.lower()}.{index}", _arrays(term._asdict()), sizes
    if vectors := _arrays(vars(change)):
        yield "vectors", vectors, {}


def _arrays(values: Mapping[str, object]) -> dict[str, Array]:
    return {name: each for name, each in values.items() if isinstance(each, np.ndarray)}


def _input_name(layer: str, piece: str, name: str) -> str:
    return f"lora.{layer}.{piece}.{name}"


class Nodes:
    """New nodes and inputs for a graph. A node that is asked for twice is written once."""

    def __init__(self, prefix: str = "adapter") -> None:
        self._prefix = prefix  # of the new values' names
        self.written: list[bytes] = []
        self.inputs: dict[str, bytes] = {}
        self._outputs: dict[bytes, str] = {}

    def input(self, name: str, dimensions: Sequence[int | str], dtype: int = FLOAT) -> str:
        shape = b"".join(field(1, field(1 if isinstance(d, int) else 2, d)) for d in dimensions)
        tensor = field(1, field(1, FLOAT) + field(2, shape))
        self.inputs[name] = field(_GRAPH_INPUT, field(1, name) + field(2, tensor))
        return self.cast(name, FLOAT, dtype)

    def cast(self, value: str, dtype: int, wanted: int) -> str:
        return value if dtype == wanted else self.op("Cast", value, to=wanted)

    def op(self, kind: str, *inputs: str | list[int], **attributes: int | str | list[int]) -> str:
        names = [x if isinstance(x, str) else self.op("Constant", value_ints=x) for x in inputs]
        output = str(attributes.pop("output", f"{self._prefix}/{kind}_{len(self._outputs)}"))
        node = b"".join([*(field(1, name) for name in names), field(4, kind)])
        node += b"".join(field(5, _attribute(name, value)) for name, value in attributes.items())
        if node not in self._outputs:
            self._outputs[node] = output
            self.written.append(node + field(2, output))
        return self._outputs[node]

    def add_to_parameter(
        self, name: str, base: str, pieces: Pieces, shape: list[int], dtype: int
    ) -> None:
        """Write `name`, a norm's weight or bias or a table, as `base` plus its change."""
        layer, _, attribute = name.rpartition(".")
        if attribute == "bias":
            values = self.input(_input_name(layer, "vectors", "bias"), [1, shape[0]], dtype)
        else:
            (piece,) = (each for each in pieces if each.startswith("dense"))
            flat = [shape[0], math.prod(shape[1:])]
            values = self.input(_input_name(layer, piece, "values"), flat, dtype)
        self.op("Add", base, self.op("Reshape", values, shape), output=name)


class Branch:
    """The nodes around one site. The last of them takes over the name of the layer's result."""

    def __init__(self, site: Site, pieces: Pieces, nodes: Nodes) -> None:
        self._site, self._pieces, self._nodes, self._op = site, pieces, nodes, nodes.op
        self._vectors = pieces.get("vectors", {})
        self._outputs, self._width = site.shape[0], math.prod(site.shape[1:])
        self._is_map = site.kind in ("conv", "upsampled")

    def scaled_input(self) -> str | None:
        """Return what a copy of the layer must read in place of `x`, if its inputs grow."""
        if "input_growth" not in self._vectors:
            return None
        site = self._site
        growth = self._input("vectors", "input_growth", [1, site.shape[1]])
        return self._op("Add", site.x, self._op("Mul", site.x, self._per_channel(growth)))

    def write(self, base: str, scaled_base: str | None, has_bias: bool) -> None:
        """`base` is the layer's own result, and `scaled_base` that of its copy."""
        site, op = self._site, self._op
        if site.kind == "table":
            kept = op("Mul", base, self._nodes.input(KEPT, [1, "tokens", 1], site.y_type))
            vectors = self._nodes.input(VECTORS, [1, "tokens", site.shape[1]], site.y_type)
            op("Add", kept, vectors, output=site.y)
            return
        self._base = total = scaled_base or base
        added = [self._term(piece) for piece in self._pieces if piece != "vectors"]
        if "output_growth" in self._vectors:
            if has_bias and "own_bias" in self._vectors:
                base = op("Sub", base, self._per_output("own_bias"))
            added.append(op("Mul", base, self._per_output("output_growth")))
        if "bias" in self._vectors:
            added.append(self._per_output("bias"))
        for each in added[:-1]:
            total = op("Add", total, each)
        op("Add", total, added[-1], output=site.y)

    def _term(self, piece: str) -> str:
        site, sizes = self._site, self._pieces[piece]
        match piece.partition(".")[0]:
            case "factors":
                rank = sizes["rank"] or f"{site.layer}.rank"
                down = self._input(piece, "down", [rank, self._width])
                y = self._low_rank(down, self._input(piece, "up", [self._outputs, rank]))
            case "hadamard":
                y = self._hadamard(piece, int(sizes["rank"] or 0), int(sizes["other_rank"] or 0))
            case "kronecker":
                names = ("blocks", "groups", "height", "start")
                y = self._kronecker(piece, *(sizes[name] or 0 for name in names))
            case _:
                y = self._dense(self._input(piece, "values", [self._outputs, self._width]))
        if self._is_map and site.channels_last:
            y = self._op("Transpose", y, perm=[0, 2, 3, 1])
        return self._nodes.cast(y, site.x_type, site.y_type)

    def _low_rank(self, down: str, up: str) -> str:
        op, x, up = self._op, self._product(self._x(), down), self._own_rows(up, axis=0)
        if self._is_map:
            return op("Conv", x, op("Unsqueeze", up, [2, 3]), kernel_shape=[1, 1])
        return op("MatMul", x, op("Transpose", up))

    def _dense(self, weight: str) -> str:
        return self._product(self._x(), self._own_rows(weight, axis=0))

    def _hadamard(self, piece: str, rank: int, other_rank: int) -> str:
        """Form the product at each run, so that only one layer's is held at a time."""
        op, nodes, site = self._op, self._nodes, self._site
        # A zero that depends on the data, or every layer's product could be formed first.
        sample = nodes.cast(op("Slice", op("Reshape", site.x, [-1]), [0], [1]), site.x_type, FLOAT)
        zero = op("Sub", sample, sample)
        down, up, other_down, other_up = (
            op("Add", self._input(piece, prefix + name, shape, FLOAT), zero)
            for prefix, size in (("", rank), ("other_", other_rank))
            for name, shape in (("down", [size, self._width]), ("up", [self._outputs, size]))
        )
        if rank * other_rank * (self._width + self._outputs) >= self._width * self._outputs:
            weight = op("Mul", op("MatMul", up, down), op("MatMul", other_up, other_down))
            return self._dense(nodes.cast(weight, FLOAT, site.x_type))
        # Each pair of their ranks makes one rank of the product.
        down = op("Mul", op("Unsqueeze", down, [1]), other_down)
        up = op("Mul", op("Unsqueeze", up, [2]), op("Unsqueeze", other_up, [1]))
        down, up = op("Reshape", down, [-1, self._width]), op("Reshape", up, [self._outputs, -1])
        return self._low_rank(*(nodes.cast(each, FLOAT, site.x_type) for each in (down, up)))

    def _kronecker(self, piece: str, blocks: int, groups: int, height: int, start: int) -> str:
        """Apply `right` to each group of channels, and mix the groups by `left`."""
        op, site, x = self._op, self._site, self._x()
        channels, trailing = site.shape[1], [1, 1] * self._is_map
        left = self._input(piece, "left", [blocks, groups])
        right = self._input(piece, "right", [height, self._width // groups])
        if "input_gains" in self._pieces[piece]:
            gains = self._input(piece, "input_gains", [1, channels])
            x = op("Mul", x, op("Reshape", gains, [-1, *trailing]))
        if self._is_map:
            x = self._product(self._reshaped(x, [-1, channels // groups], x, 2), right, groups)
            flat = op("Reshape", x, [0, -1])
            mixed = self._mixed(left, self._reshaped(flat, [-1, groups], flat, 1))
            y = self._reshaped(mixed, [-1, blocks * height], x, 2)
        else:
            x = self._product(op("Reshape", x, [-1, groups, channels // groups]), right)
            y = op("Reshape", self._mixed(left, x), [-1, blocks * height])
        if blocks * height > self._outputs:
            y = op("Slice", y, [start], [start + self._outputs], [1])
        if "output_gains" in self._pieces[piece]:
            gains = self._input(piece, "output_gains", [1, self._outputs])
            y = op("Mul", y, op("Reshape", gains, [-1, *trailing]))
        y = self._own_rows(y, axis=1)
        return y if self._is_map else op("Reshape", y, op("Shape", self._base))

    def _mixed(self, left: str, groups: str) -> str:
        """Return `left @ groups`. To broadcast by itself, CUDA would copy tables from the host."""
        op = self._op
        shape = op("Concat", op("Slice", op("Shape", groups), [0], [1]), [1, 1], axis=0)
        return op("MatMul", op("Expand", left, shape), groups)

    def _x(self) -> str:
        """Return what the layer multiplies. A map has its channels first."""
        site, op = self._site, self._op
        x = op("Transpose", site.x, perm=[0, 3, 1, 2]) if site.channels_last else site.x
        if site.kind == "upsampled":
            sides = op("Gather", op("Shape", self._base), [1, 2] if site.channels_last else [2, 3])
            sizes = op("Concat", op("Slice", op("Shape", x), [0], [2]), sides, axis=0)
            nearest = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            x = op("Resize", x, "", "", sizes, **nearest)
        return x

    def _product(self, x: str, weight: str, groups: int = 1) -> str:
        """Apply a flattened weight as the layer applies its own, to one of `groups` of inputs."""
        site, op = self._site, self._op
        if not self._is_map:
            return op("MatMul", x, op("Transpose", weight))
        _, inputs, *kernel = site.shape
        weight = op("Reshape", weight, [-1, inputs // groups, *kernel])
        return op("Conv", x, weight, kernel_shape=kernel, strides=site.strides, pads=site.pads)

    def _reshaped(self, value: str, first: list[int], like: str, axis: int) -> str:
        """Reshape to the sizes `first`, and then those of `like` from `axis` on."""
        rest = self._op("Slice", self._op("Shape", like), [axis], [4])
        return self._op("Reshape", value, self._op("Concat", first, rest, axis=0))

    def _own_rows(self, value: str, axis: int) -> str:
        rows = self._site.rows
        return self._op("Slice", value, rows[:1], rows[1:], [axis]) if rows else value

    def _per_output(self, name: str) -> str:
        values = self._input("vectors", name, [1, self._outputs], self._site.y_type)
        return self._per_channel(self._own_rows(values, axis=1))

    def _per_channel(self, values: str) -> str:
        is_first = self._is_map and not self._site.channels_last
        return self._op("Reshape", values, [-1, 1, 1] if is_first else [-1])

    def _input(self, piece: str, name: str, shape: Sequence[int | str], dtype: int = 0) -> str:
        name = _input_name(self._site.layer, piece, name)
        return self._nodes.input(name, shape, dtype or self._site.x_type)


def _attribute(name: str, value: int | str | list[int]) -> bytes:
    if isinstance(value, list):
        return field(1, name) + b"".join(field(8, each) for each in value) + field(20, 7)
    number, kind = (3, 2) if isinstance(value, int) else (4, 3)
    return field(1, name) + field(number, value) + field(20, kind)
