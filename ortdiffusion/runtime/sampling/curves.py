"""The formulas of the schedules that don't space timesteps evenly."""

import numpy as np

from ortdiffusion.runtime.arrays import Array

_KARRAS_RHO = 7
_BETA = 0.6  # both parameters of the distribution, as the paper recommends
_BETA_POINTS = 8192


def curve(name: str, high: float, low: float, steps: int) -> Array:
    """Return sigmas from `high` down to `low`."""
    if name == "exponential":
        return np.geomspace(high, low, steps)
    if name == "beta":
        return low + (high - low) * beta_quantiles(np.linspace(1, 0, steps))
    # Karras et al. 2022, equation 5
    return np.linspace(high ** (1 / _KARRAS_RHO), low ** (1 / _KARRAS_RHO), steps) ** _KARRAS_RHO


def beta_quantiles(shares: Array) -> Array:
    """Return quantiles of a beta distribution, which crowd at 0 and 1 (Lee et al. 2024)."""
    # The density is symmetric, and in terms of `x ** _BETA` it is finite on the lower half.
    powers = np.linspace(0, 0.5**_BETA, _BETA_POINTS)
    middles = ((powers[1:] + powers[:-1]) / 2) ** (1 / _BETA)
    mass = np.cumsum([0, *(1 - middles) ** (_BETA - 1)])
    lower = np.interp(np.minimum(shares, 1 - shares), mass / mass[-1] / 2, powers) ** (1 / _BETA)
    quantiles: Array = np.where(shares > 0.5, 1 - lower, lower)
    return quantiles


def stretched(sigmas: tuple[float, ...], steps: int) -> Array:
    """Fit a published schedule to any number of steps (Sabour et al. 2024). Its end is left out."""
    places = np.linspace(0, len(sigmas) - 1, steps, endpoint=False)
    values: Array = np.exp(np.interp(places, np.arange(len(sigmas)), np.log(sigmas)))
    return values
