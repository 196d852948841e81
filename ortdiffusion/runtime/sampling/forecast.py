"""`--fast`: calling the denoiser at only some steps, and forecasting its estimate at the others.

The sampler still takes every step of its schedule, with the same noise. So the image follows the
full run's, where fewer steps would take another path.
"""

import math

from ortdiffusion.runtime.arrays import Array

LEAST_STEPS = 10
_INTERVAL = 3
# Estimates level off, so following their whole trend overshoots.
_TREND_SHARE = 0.5


def is_forecast(index: int, steps: int) -> bool:
    """Tell whether a step does without the denoiser. The last two settle the details."""
    return 0 < index < steps - 2 and (steps - 2 - index) % _INTERVAL != 0


class Forecast:
    """Extrapolates one image's estimates of the clean latents, in `log(sigma)`."""

    def __init__(self, adds_noise: bool) -> None:
        # With fresh noise at each step, one change says nothing about the next.
        self._share = 0 if adds_noise else _TREND_SHARE
        self._known: list[tuple[float, Array]] = []

    def note(self, sigma: float, clean: Array) -> None:
        earlier = [each for each in self._known if each[0] != sigma]  # Heun visits a level twice
        self._known = [*earlier[-1:], (sigma, clean)]

    def at(self, sigma: float) -> Array:
        (older_sigma, older), (last_sigma, last) = self._known[0], self._known[-1]
        if older_sigma == last_sigma:
            return last
        distance = math.log(sigma / last_sigma) / math.log(last_sigma / older_sigma)
        forecast: Array = last + (last - older) * (self._share * distance)
        return forecast
