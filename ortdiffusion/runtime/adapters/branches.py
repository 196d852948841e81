"""The nodes that apply a LoRA's changes beside a graph's layers, and embeddings at its table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, TypeAlias

from ortdiffusion.onnxgraph import FLOAT, Site
from ortdiffusion.onnxgraph.layouts import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from ortdiffusion.runtime.adapters.active import KEPT, VECTORS, BranchSizes, input_name

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_Pieces: TypeAlias = Mapping[str, BranchSizes]  # one layer's sizes, by the piece of its change


@dataclass(frozen=True)
class AddBranches:
    """An edit that gives a branch to each layer that `sizes` names."""

    sizes: BranchSizes

    def apply(self, editor: "GraphEditor") -> None:
        layers, sites = _by_layer(self.sizes), editor.file.sites()
        without_site = layers.keys() - {site.layer for site in sites}
        for name in editor.initializers:
            if (layer := name.rpartition(".")[0]) in without_site:
                _add_to_parameter(editor, name, layers[layer])
        changed = {site.y: site for site in sites if site.layer in layers}
        # In the graph's order, since branches share the nodes that are equal.
        for site in filter(None, map(changed.get, editor.wiring.positions)):
            _Branch(editor, site, layers[site.layer]).write()


def _by_layer(sizes: BranchSizes) -> dict[str, _Pieces]:
    layers: dict[str, dict[str, dict[str, int | None]]] = defaultdict(lambda: defaultdict(dict))
    for key, size in sizes.items():
        layer, piece, name = key.split(" ") if " " in key else (key, "", "")
        layers[layer][piece][name] = size
    return {layer: dict(pieces) for layer, pieces in layers.items()}


def _add_to_parameter(editor: "GraphEditor", name: str, pieces: _Pieces) -> None:
    """Add its change, if it has one, to a norm's weight or bias or to a table."""
    (layer, _, attribute), tensor = name.rpartition("."), editor.initializers[name]
    shape = list(tensor.dims)
    if attribute == "bias" and "bias" in pieces.get("vectors", {}):
        change, flat = input_name(layer, "vectors", "bias"), [1, shape[0]]
    elif attribute == "weight" and pieces.keys() - {"vectors"}:
        (dense,) = (piece for piece in pieces if piece.startswith("dense"))
        change, flat = input_name(layer, dense, "values"), [shape[0], math.prod(shape[1:])]
    else:
        return
    values = editor.added.cast(editor.added.input(change, flat), FLOAT, tensor.data_type)
    editor.add_to(name, editor.added.op("Reshape", values, shape))


class _Branch:
    """The nodes around one site. The last of them takes over the name of the layer's result."""

    def __init__(self, editor: "GraphEditor", site: Site, pieces: _Pieces) -> None:
        self._editor, self._site, self._pieces = editor, site, pieces
        self._added, self._op, self._cast = editor.added, editor.added.op, editor.added.cast
        self._vectors = pieces.get("vectors", {})
        self._outputs, self._width = site.shape[0], math.prod(site.shape[1:])
        self._is_map = site.kind in ("conv", "upsampled")

    def write(self) -> None:
        site, op = self._site, self._op
        with self._editor.rewriting(site.y) as self._base:
            *terms, last = self._with_embeddings() if site.kind == "table" else self._with_change()
            op("Add", reduce(partial(op, "Add"), terms), last, name=site.y)

    def _with_embeddings(self) -> list[str]:
        """Return the table's rows that stay, and the vectors that take the others' places."""
        site, added = self._site, self._added
        kept = self._cast(added.input(KEPT, [1, "tokens", 1]), FLOAT, site.y_type)
        vectors = self._cast(added.input(VECTORS, [1, "tokens", site.shape[1]]), FLOAT, site.y_type)
        return [self._op("Mul", self._base, kept), vectors]

    def _with_change(self) -> list[str]:
        """Return the layer's result, and the terms that the change adds to it."""
        site, op, base = self._site, self._op, self._base
        if "input_growth" in self._vectors:
            growth = self._per_channel(self._input("vectors", "input_growth", [1, site.shape[1]]))
            # A copy, since layers with one input may share the nodes that round it.
            scaled = op("Add", site.x, op("Mul", site.x, growth))
            self._base = self._editor.copy_between(site.x, site.y, scaled)
        terms = [self._base, *(self._term(piece) for piece in self._pieces if piece != "vectors")]
        if "output_growth" in self._vectors:
            # CUDA's GEGLU adds the bias later, in a node of its own.
            has_bias = self._editor.wiring.producer(site.y).op_type != "MatMul"
            if has_bias and "own_bias" in self._vectors:
                base = op("Sub", base, self._per_output("own_bias"))
            terms.append(op("Mul", base, self._per_output("output_growth")))
        if "bias" in self._vectors:
            terms.append(self._per_output("bias"))
        return terms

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
                y = self._kronecker(piece)
            case _:
                y = self._dense(self._input(piece, "values", [self._outputs, self._width]))
        if self._is_map and site.channels_last:
            y = self._op("Transpose", y, perm=TO_CHANNELS_LAST)
        return self._cast(y, site.x_type, site.y_type)

    def _low_rank(self, down: str, up: str) -> str:
        op, x, up = self._op, self._product(self._x(), down), self._own_rows(up, axis=0)
        if self._is_map:
            return op("Conv", x, op("Unsqueeze", up, [2, 3]), kernel_shape=[1, 1])
        return op("MatMul", x, op("Transpose", up))

    def _dense(self, weight: str) -> str:
        return self._product(self._x(), self._own_rows(weight, axis=0))

    def _hadamard(self, piece: str, rank: int, other_rank: int) -> str:
        """Form the product at each run, so that only one layer's is held at a time."""
        op, cast, site = self._op, self._cast, self._site
        # A zero that depends on the data, or every layer's product could be formed first.
        sample = cast(op("Slice", op("Reshape", site.x, [-1]), [0], [1]), site.x_type, FLOAT)
        zero = op("Sub", sample, sample)
        down, up, other_down, other_up = (
            op("Add", self._input(piece, prefix + name, shape, FLOAT), zero)
            for prefix, size in (("", rank), ("other_", other_rank))
            for name, shape in (("down", [size, self._width]), ("up", [self._outputs, size]))
        )
        if rank * other_rank * (self._width + self._outputs) >= self._width * self._outputs:
            weight = op("Mul", op("MatMul", up, down), op("MatMul", other_up, other_down))
            return self._dense(cast(weight, FLOAT, site.x_type))
        # Each pair of their ranks makes one rank of the product.
        down = op("Mul", op("Unsqueeze", down, [1]), other_down)
        up = op("Mul", op("Unsqueeze", up, [2]), op("Unsqueeze", other_up, [1]))
        down, up = op("Reshape", down, [-1, self._width]), op("Reshape", up, [self._outputs, -1])
        return self._low_rank(cast(down, FLOAT, site.x_type), cast(up, FLOAT, site.x_type))

    def _kronecker(self, piece: str) -> str:
        """Apply `right` to each group of channels, and mix the groups by `left`."""
        op, site, x = self._op, self._site, self._x()
        blocks, groups, height, start = (
            self._pieces[piece][name] or 0 for name in ("blocks", "groups", "height", "start")
        )
        channels, trailing = site.shape[1], [1, 1] * self._is_map
        left = self._input(piece, "left", [blocks, groups])
        right = self._input(piece, "right", [height, self._width // groups])
        if "input_gains" in self._pieces[piece]:
            gains = self._input(piece, "input_gains", [1, channels])
            x = op("Mul", x, op("Reshape", gains, [-1, *trailing]))
        if self._is_map:
            reshape, shape = self._added.reshape, self._added.shape
            x = self._product(reshape(x, -1, channels // groups, shape(x, 2, 4)), right, groups)
            flat = op("Reshape", x, [0, -1])
            mixed = self._mixed(left, reshape(flat, -1, groups, shape(flat, 1, 2)))
            y = reshape(mixed, -1, blocks * height, shape(x, 2, 4))
        else:
            x = self._product(op("Reshape", x, [-1, groups, channels // groups]), right)
            y = op("Reshape", self._mixed(left, x), [-1, blocks * height])
        if blocks * height > self._outputs:
            y = op("Slice", y, [start], [start + self._outputs], [1])
        if "output_gains" in self._pieces[piece]:
            gains = self._input(piece, "output_gains", [1, self._outputs])
            y = op("Mul", y, op("Reshape", gains, [-1, *trailing]))
        y = self._own_rows(y, axis=1)
        return y if self._is_map else op("Reshape", y, self._added.shape(self._base))

    def _mixed(self, left: str, groups: str) -> str:
        """Return `left @ groups`. To broadcast by itself, CUDA would copy tables from the host."""
        shape = self._op("Concat", self._added.shape(groups, 0, 1), [1, 1], axis=0)
        return self._op("MatMul", self._op("Expand", left, shape), groups)

    def _x(self) -> str:
        """Return what the layer multiplies. A map has its channels first."""
        site, op = self._site, self._op
        x = op("Transpose", site.x, perm=TO_CHANNELS_FIRST) if site.channels_last else site.x
        if site.kind == "upsampled":
            sides = op(
                "Gather", self._added.shape(self._base), [1, 2] if site.channels_last else [2, 3]
            )
            x = self._added.upsample(x, sides)
        return x

    def _product(self, x: str, weight: str, groups: int = 1) -> str:
        """Apply a flattened weight as the layer applies its own, to one of `groups` of inputs."""
        site, op = self._site, self._op
        if not self._is_map:
            return op("MatMul", x, op("Transpose", weight))
        _, inputs, *kernel = site.shape
        weight = op("Reshape", weight, [-1, inputs // groups, *kernel])
        return op("Conv", x, weight, kernel_shape=kernel, strides=site.strides, pads=site.pads)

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
        value = self._added.input(input_name(self._site.layer, piece, name), shape)
        return self._cast(value, FLOAT, dtype or self._site.x_type)
