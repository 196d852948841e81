"""A request's LoRA and embeddings, as branches beside a graph's layers and as their inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.onnxgraph import FLOAT, Site
from ortdiffusion.onnxgraph.layouts import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from ortdiffusion.runtime.adapters.changes import Change, Hadamard
from ortdiffusion.runtime.adapters.embeddings import Embeddings
from ortdiffusion.runtime.adapters.lora import Changes

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

TOKEN_TABLE = "token_embedding"
KEPT, VECTORS = "embedding.kept", "embedding.vectors"
ADDED = ("lora.", "embedding.")  # the prefixes of the inputs that branches add


class Piece(NamedTuple):
    """What a branch needs to know of one term of a layer's change, or of the layer's vectors."""

    shapes: dict[str, list[Any]]  # of its inputs, by name. A dynamic rank has a name for a size.
    start: int = 0  # a Kronecker product's first row


Pieces: TypeAlias = dict[str, Piece]  # by names such as "factors.0" and "vectors"
Branches: TypeAlias = dict[str, Pieces]  # by layer
_NO_PIECE = Piece({})


@dataclass(frozen=True, eq=False)
class Adapters:
    """A model's LoRA changes and embeddings, by part."""

    key: object = None  # equal for equal files and scales
    lora: Changes = field(default_factory=dict)
    embeddings: dict[str, Embeddings] = field(default_factory=dict)

    def with_embeddings(self, key: object, embeddings: dict[str, Embeddings]) -> "Adapters":
        adapters = Adapters((self.key, key), self.lora, embeddings)
        vars(adapters)["feeds"] = self.feeds  # the same arrays, which a device may hold already
        return adapters

    def sizes(self, part: str, fixed: bool) -> Branches:
        """Return what the part's branches depend on. Ranks are dynamic unless `fixed`."""
        table: Branches = {TOKEN_TABLE: {}} if part in self.embeddings else {}
        changes = self.lora.get(part, {}).items()
        return table | {layer: pieces_of(layer, change, fixed) for layer, change in changes}

    @cached_property
    def feeds(self) -> dict[str, Tensors]:
        """The LoRA's arrays, as inputs of each part's graph."""
        return {part: _feeds(layers) for part, layers in self.lora.items()}

    def token_inputs(self, part: str, ids: Sequence[int]) -> tuple[Array, Tensors]:
        """Return ids within the vocabulary, and the inputs that put embeddings in their place."""
        row = np.array([ids], np.int32)
        if part not in self.embeddings:
            return row, {}
        kept = (row >= 0)[..., None]
        vectors = np.where(kept, 0, self.embeddings[part].vectors[np.maximum(-1 - row, 0)])
        return np.maximum(row, 0), {KEPT: kept.astype(np.float32), VECTORS: vectors}


def pieces_of(layer: str, change: Change, fixed: bool) -> Pieces:
    """Return what the layer's branch depends on. A dynamic rank spares the next LoRA a reload."""
    pieces = {}
    for piece, fields in _fields(change).items():
        shapes: dict[str, list[Any]] = {n: list(v.shape) for n, v in _arrays(fields).items()}
        if piece.startswith("factors") and not fixed:
            shapes["down"][0] = shapes["up"][1] = f"{layer}.rank"
        if shapes:
            pieces[piece] = Piece(shapes, fields.get("start", 0))
    return pieces


@dataclass(frozen=True)
class AddBranches:
    """An edit that gives a branch to each layer that `layers` names."""

    layers: Branches

    def apply(self, editor: "GraphEditor") -> None:
        layers, sites = self.layers, editor.file.sites()
        without_site = layers.keys() - {site.layer for site in sites}
        for name in editor.initializers:
            if (layer := name.rpartition(".")[0]) in without_site:
                _add_to_parameter(editor, name, layers[layer])
        changed = {site.y: site for site in sites if site.layer in layers}
        # In the graph's order, since branches share the nodes that are equal.
        for site in filter(None, map(changed.get, editor.wiring.positions)):
            _Branch(editor, site, layers[site.layer]).write()


def _input_name(layer: str, piece: str, name: str) -> str:
    return f"lora.{layer}.{piece}.{name}"


def _feeds(layers: Mapping[str, Change]) -> Tensors:
    return {
        _input_name(layer, piece, name): np.ascontiguousarray(values, np.float32)
        for layer, change in layers.items()
        for piece, fields in _fields(change).items()
        for name, values in _arrays(fields).items()
    }


def _fields(change: Change) -> dict[str, dict[str, Any]]:
    """Return the fields of each term, and then the layer's vectors, by the piece's name."""
    terms = enumerate(change.terms)
    named = {f"{type(term).__name__.lower()}.{index}": term._asdict() for index, term in terms}
    return named | {"vectors": vars(change)}


def _arrays(fields: Mapping[str, object]) -> Tensors:
    """Return the fields' arrays. Each has two axes, so it stays on a device between runs."""
    return {name: np.atleast_2d(v) for name, v in fields.items() if isinstance(v, np.ndarray)}


def _add_to_parameter(editor: "GraphEditor", name: str, pieces: Pieces) -> None:
    """Add a layer's change, if it has one, to a norm's weight or bias or to a table."""
    (layer, _, attribute), tensor = name.rpartition("."), editor.initializers[name]
    if attribute == "bias" and "bias" in pieces.get("vectors", _NO_PIECE).shapes:
        piece, field_name = "vectors", "bias"
    elif attribute == "weight" and pieces.keys() - {"vectors"}:
        (piece,) = (piece for piece in pieces if piece.startswith("dense"))
        field_name = "values"
    else:
        return
    added = editor.added
    change = added.input(_input_name(layer, piece, field_name), pieces[piece].shapes[field_name])
    values = added.cast(change, FLOAT, tensor.data_type)
    editor.add_to(name, added.op("Reshape", values, list(tensor.dims)))


class _Branch:
    """The nodes around one site. The last of them takes over the name of the layer's result."""

    def __init__(self, editor: "GraphEditor", site: Site, pieces: Pieces) -> None:
        self._editor, self._site, self._pieces = editor, site, pieces
        self._added, self._op, self._cast = editor.added, editor.added.op, editor.added.cast
        self._vectors = pieces.get("vectors", _NO_PIECE).shapes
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
            growth = self._per_channel(self._input("vectors", "input_growth"))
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
        site = self._site
        match piece.partition(".")[0]:
            case "factors":
                y = self._low_rank(self._input(piece, "down"), self._input(piece, "up"))
            case "hadamard":
                y = self._hadamard(piece)
            case "kronecker":
                y = self._kronecker(piece)
            case _:
                y = self._dense(self._input(piece, "values"))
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

    def _hadamard(self, piece: str) -> str:
        """Form the product at each run, so that only one layer's is held at a time."""
        op, cast, site = self._op, self._cast, self._site
        # A zero that depends on the data, or every layer's product could be formed first.
        sample = cast(op("Slice", op("Reshape", site.x, [-1]), [0], [1]), site.x_type, FLOAT)
        zero = op("Sub", sample, sample)
        down, up, other_down, other_up = (
            op("Add", self._input(piece, name, FLOAT), zero) for name in Hadamard._fields
        )
        shapes = self._pieces[piece].shapes
        rank = shapes["down"][0] * shapes["other_down"][0]  # of the product
        if rank * (self._width + self._outputs) >= self._width * self._outputs:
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
        shapes, start = self._pieces[piece]
        blocks, groups = shapes["left"]
        height = shapes["right"][0]
        channels, trailing = site.shape[1], [1, 1] * self._is_map
        left = self._input(piece, "left")
        right = self._input(piece, "right")
        if "input_gains" in shapes:
            x = op("Mul", x, op("Reshape", self._input(piece, "input_gains"), [-1, *trailing]))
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
        if "output_gains" in shapes:
            y = op("Mul", y, op("Reshape", self._input(piece, "output_gains"), [-1, *trailing]))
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
        values = self._input("vectors", name, self._site.y_type)
        return self._per_channel(self._own_rows(values, axis=1))

    def _per_channel(self, values: str) -> str:
        is_first = self._is_map and not self._site.channels_last
        return self._op("Reshape", values, [-1, 1, 1] if is_first else [-1])

    def _input(self, piece: str, name: str, dtype: int = 0) -> str:
        shape = self._pieces[piece].shapes[name]
        value = self._added.input(_input_name(self._site.layer, piece, name), shape)
        return self._cast(value, FLOAT, dtype or self._site.x_type)
