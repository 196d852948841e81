"""`--fast`: calling the denoiser at only some steps, and forecasting its estimate at the others.

The sampler still takes every step of its schedule, with the same noise. So the image follows the
full run's, where fewer steps would take another path.
"""

import math

import numpy as np

from ortdiffusion.runtime.arrays import Array

LEAST_STEPS = 10
_INTERVAL = 3


def is_forecast(index: int, steps: int) -> bool:
    """Tell whether a step does without the denoiser. The last two settle the details."""
    return 0 < index < steps - 2 and (steps - 2 - index) % _INTERVAL != 0


class Forecast:
    """Extrapolates one image's estimates of the clean latents, in `log(sigma)`.

    Under strong guidance or fresh noise, estimates swing back and forth. So it follows only the
    share of a trend that came true the last time.
    """

    def __init__(self) -> None:
        self._known: list[tuple[float, Array]] = []
        self._share = 0.0

    def note(self, sigma: float, clean: Array) -> None:
        earlier = [each for each in self._known if each[0] != sigma]  # Heun visits a level twice
        if len(earlier) == 2:
            trend, change = self._trend(sigma), clean - earlier[-1][1]
            fit = np.vdot(trend, change) / (np.vdot(trend, trend) or 1)
            self._share = float(np.clip(fit, 0, 1))
        self._known = [*earlier[-1:], (sigma, clean)]

    def at(self, sigma: float) -> Array:
        last = self._known[-1][1]
        return last + self._share * self._trend(sigma) if self._share else last

    def _trend(self, sigma: float) -> Array:
        (older_sigma, older), (last_sigma, last) = self._known
        distance = math.log(sigma / last_sigma) / math.log(last_sigma / older_sigma)
        trend: Array = (last - older) * distance
        return trend
