"""Rotary position embeddings (Su et al. 2021), in real numbers."""

import numpy as np

from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.runtime.arrays import Array


def signed(frequencies: Array, interleaved: bool) -> Array:
    """Return each channel's frequency. The first of a pair takes its partner's sine negated."""
    return np.stack([-frequencies, frequencies], axis=int(interleaved)).ravel()


class Rotation:
    """A rotation by `angles`: positions times `signed` frequencies, [batch or 1, tokens, width]."""

    def __init__(self, layers: Layers, angles: str, width: int, interleaved: bool) -> None:
        self._op = layers.op
        for_all_heads = layers.op("Unsqueeze", angles, [2])
        self._cos, self._sin = layers.op("Cos", for_all_heads), layers.op("Sin", for_all_heads)
        channels = np.arange(width)
        self._partners = channels ^ 1 if interleaved else np.roll(channels, width // 2)

    def __call__(self, x: str) -> str:
        """Rotate [batch, tokens, heads, width]."""
        op = self._op
        partners = op("Gather", x, self._partners, axis=3)
        return op("Add", op("Mul", x, self._cos), op("Mul", partners, self._sin))
