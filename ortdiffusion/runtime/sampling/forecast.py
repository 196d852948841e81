"""`fast`: calling the denoiser at only some steps, and forecasting its estimate at the others.

The sampler still takes every step of its schedule, with the same noise. So the image follows the
full run's, where fewer steps would take another path.
"""

import math
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array

LEAST_STEPS = 10
_INTERVAL = 3
_LEAST_TREND_SHARE = -0.5  # back to the middle of a swing
_HIGHEST_SIGMA = 15.0  # about SD's first. From an infinite one, guidance would vanish in a step.


def is_forecast(index: int, steps: int) -> bool:
    """Return True if a step does without the denoiser. The last two settle the details."""
    return 0 < index < steps - 2 and (steps - 2 - index) % _INTERVAL != 0


class _Estimate(NamedTuple):
    sigma: float
    clean: Array
    guidance: Array  # what guidance added to the prompt's own estimate


class Forecast:
    """Extrapolates one image's estimates of the clean latents, in `log(sigma)`.

    Under strong guidance or fresh noise, estimates swing back and forth. So it follows only the
    share of a trend that came true the last time, which is negative after a reversal.

    Guidance overshoots if it is held, most of all at the first step. So it is held only as far as
    it kept its direction between the last two estimates, and the rest shrinks with sigma.
    """

    def __init__(self) -> None:
        self._known: list[_Estimate] = []
        self._trend_share = self._held_guidance = 0.0

    def note(self, sigma: float, clean: Array, unguided: Array) -> None:
        new = _Estimate(sigma, clean, clean - unguided)
        earlier = [old for old in self._known if old.sigma != sigma]  # Heun visits a level twice
        if earlier:
            self._held_guidance = max(_cosine(earlier[-1].guidance, new.guidance), 0)
        if len(earlier) == 2:
            trend, change = self._trend(sigma), clean - earlier[-1].clean
            fit = np.vdot(trend, change) / (np.vdot(trend, trend) or 1)
            self._trend_share = float(np.clip(fit, _LEAST_TREND_SHARE, 1))
        self._known = [*earlier[-1:], new]

    def at(self, sigma: float) -> Array:
        last = self._known[-1]
        shrunk = min(sigma, _HIGHEST_SIGMA) / min(last.sigma, _HIGHEST_SIGMA)
        clean = last.clean - last.guidance * ((1 - self._held_guidance) * (1 - shrunk))
        return clean + self._trend_share * self._trend(sigma) if self._trend_share else clean

    def _trend(self, sigma: float) -> Array:
        older, last = self._known
        distance = math.log(sigma / last.sigma) / math.log(last.sigma / older.sigma)
        trend: Array = (last.clean - older.clean) * distance
        return trend


def _cosine(first: Array, second: Array) -> float:
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) or 1))
