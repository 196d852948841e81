"""What a denoiser's output means. Samplers keep latents as `clean + sigma * noise`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ortdiffusion.runtime.arrays import Array


def signal_scale(sigma: float) -> float:
    """Return the factor that gives latents unit variance, as they had in training."""
    return 1 / math.hypot(1, sigma)


@dataclass(frozen=True)
class Prediction:
    """The clean latents are `skip(sigma) * x - weight(sigma) * output`."""

    skip: Callable[[float], float]
    weight: Callable[[float], float]
    input_scale: Callable[[float], float] = signal_scale

    def clean(self, x: Array, sigma: float, output: Array) -> Array:
        return self.skip(sigma) * x - self.weight(sigma) * output

    def output(self, x: Array, sigma: float, clean: Array) -> Array:
        return (self.skip(sigma) * x - clean) / self.weight(sigma)


PREDICTIONS = {
    "epsilon": Prediction(skip=lambda sigma: 1, weight=lambda sigma: sigma),
    "v": Prediction(
        skip=lambda sigma: signal_scale(sigma) ** 2,
        weight=lambda sigma: sigma * signal_scale(sigma),
    ),
    # The denoiser sees `(1 - t) * clean + t * noise`, which is x / (1 + sigma), and gives
    # `noise - clean` (Liu et al. 2022).
    "flow": Prediction(
        skip=lambda sigma: 1 / (1 + sigma),
        weight=lambda sigma: sigma / (1 + sigma),
        input_scale=lambda sigma: 1 / (1 + sigma),
    ),
}
