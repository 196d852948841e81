"""The LoRA and the embeddings that one request applies to one model, as inputs of its graphs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.runtime.adapters.changes import Change, Factors, Hadamard, Kronecker
from ortdiffusion.runtime.adapters.embeddings import Embeddings
from ortdiffusion.runtime.adapters.lora import Changes

TOKEN_TABLE = "token_embedding"
KEPT, VECTORS = "embedding.kept", "embedding.vectors"
ADDED = ("lora.", "embedding.")  # the prefixes of the inputs that branches add

# What a graph's branches depend on, under names such as "LAYER factors.0 rank". None is dynamic.
BranchSizes: TypeAlias = Mapping[str, int | None]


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

    def sizes(self, part: str, fixed: bool) -> dict[str, int | None]:
        """Return what the part's branches depend on. Ranks are dynamic unless `fixed`."""
        sizes: dict[str, int | None] = {TOKEN_TABLE: None} if part in self.embeddings else {}
        for layer, change in self.lora.get(part, {}).items():
            sizes |= sizes_of(layer, change, fixed)
        return sizes

    @cached_property
    def feeds(self) -> dict[str, Tensors]:
        """Return the LoRA's arrays as inputs of each part's graph."""
        return {part: _feeds(layers) for part, layers in self.lora.items()}

    def token_inputs(self, part: str, ids: Sequence[int]) -> tuple[Array, Tensors]:
        """Return ids within the vocabulary, and the inputs that put embeddings in their place."""
        row = np.array([ids], np.int32)
        if part not in self.embeddings:
            return row, {}
        kept = (row >= 0)[..., None]
        vectors = np.where(kept, 0, self.embeddings[part].vectors[np.maximum(-1 - row, 0)])
        return np.maximum(row, 0), {KEPT: kept.astype(np.float32), VECTORS: vectors}


def input_name(layer: str, piece: str, name: str) -> str:
    return f"lora.{layer}.{piece}.{name}"


def sizes_of(layer: str, change: Change, fixed: bool) -> dict[str, int | None]:
    """Return what the layer's branch depends on. A dynamic rank spares the next LoRA a reload."""
    sizes: dict[str, int | None] = {}
    for piece, arrays, own in _pieces(change):
        if piece.startswith("factors") and not fixed:
            own = {"rank": None}
        named = dict.fromkeys(arrays) | own
        sizes |= {f"{layer} {piece} {name}": size for name, size in named.items()}
    return sizes


def _feeds(layers: Mapping[str, Change]) -> Tensors:
    """Return the branches' inputs. Each has two axes, so it stays on a device between runs."""
    return {
        input_name(layer, piece, name): np.ascontiguousarray(np.atleast_2d(values), np.float32)
        for layer, change in layers.items()
        for piece, arrays, _ in _pieces(change)
        for name, values in arrays.items()
    }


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


def _arrays(fields: Mapping[str, object]) -> dict[str, Array]:
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
