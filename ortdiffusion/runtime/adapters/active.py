"""The LoRA and the embeddings that one request applies to one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ortdiffusion.runtime.adapters.embeddings import Embeddings
from ortdiffusion.runtime.adapters.lora import Lora
from ortdiffusion.runtime.adapters.splice import DOWN, KEPT, TOKEN_TABLE, UP, VECTORS
from ortdiffusion.runtime.arrays import Array, Tensors


@dataclass(frozen=True, eq=False)
class Adapters:
    key: object = None  # equal for equal files and scales
    lora: Lora = field(default_factory=dict)
    embeddings: dict[str, Embeddings] = field(default_factory=dict)

    def ranks(self, part: str, fixed: bool) -> dict[str, int | None]:
        """Return each adapted layer's rank. A dynamic one, None, spares the next LoRA a reload."""
        layers = self.lora.get(part, {}).items()
        ranks = {layer: len(factors.down) if fixed else None for layer, factors in layers}
        return ranks | {TOKEN_TABLE: None} if part in self.embeddings else ranks

    @cached_property
    def feeds(self) -> dict[str, Tensors]:
        """Return the LoRA's factors as inputs of each part's graph."""
        return {
            part: {
                name.format(layer): values
                for layer, factors in layers.items()
                for name, values in zip((DOWN, UP), factors, strict=True)
            }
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
