"""The LoRA and the embeddings that one request applies to one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.runtime.adapters.branches import KEPT, TOKEN_TABLE, VECTORS, feeds_of, sizes_of
from ortdiffusion.runtime.adapters.embeddings import Embeddings
from ortdiffusion.runtime.adapters.lora import Changes


@dataclass(frozen=True, eq=False)
class Adapters:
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
        return {
            part: dict(feed for each in layers.items() for feed in feeds_of(*each).items())
            for part, layers in self.lora.items()
        }

    def token_inputs(self, part: str, ids: Sequence[int]) -> tuple[Array, Tensors]:
        """Return ids within the vocabulary, and the inputs that put embeddings in their place."""
        row = np.array([ids], np.int32)
        if part not in self.embeddings:
            return row, {}
        kept = (row >= 0)[..., None]
        vectors = np.where(kept, 0, self.embeddings[part].vectors[np.maximum(-1 - row, 0)])
        return np.maximum(row, 0), {KEPT: kept.astype(np.float32), VECTORS: vectors}
