"""Samplers: each walks latents down a schedule, and yields after every step.

`x` is `clean + sigma * noise` throughout. `denoise(x, level)` estimates `clean`, and a step
yields the new `x` with that estimate. `h` is a step's length in `-log(sigma)`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.manifest import Training
from ortdiffusion.runtime.sampling.schedules import Convention, Level, Schedule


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


Denoise: TypeAlias = Callable[[Array, Level], Array]
Draw: TypeAlias = Callable[[], Array]
Steps: TypeAlias = Iterator[tuple[Array, Array]]

_DEIS_FEW_STEPS = 15  # below this, diffusers takes the last step at first order
_TCD_GAMMA = 0.3  # the paper's choice
_ADAMS_BASHFORTH = {
    1: (1.0,),
    2: (3 / 2, -1 / 2),
    3: (23 / 12, -16 / 12, 5 / 12),
    4: (55 / 24, -59 / 24, 37 / 24, -9 / 24),
}


def _towards(clean: Array, x: Array, sigma: float, target: float) -> Array:
    """Take a first-order step: shrink the noise in `x` from `sigma` to `target`."""
    stepped: Array = clean + (x - clean) * (target / sigma)
    return stepped


def euler(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Karras et al. 2022, algorithm 1 without its correction."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        x = _towards(clean, x, now.sigma, then.sigma)
        yield x, clean


def _ancestral(clean: Array, x: Array, sigma: float, target: float, noise: Array) -> Array:
    """Step past `target`, then add fresh noise back up to it (Ho et al. 2020)."""
    down = target**2 / sigma
    return _towards(clean, x, sigma, down) + math.sqrt(max(target**2 - down**2, 0)) * noise


def euler_ancestral(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Euler, with fresh noise at each step."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        x = _ancestral(clean, x, now.sigma, then.sigma, noise())
        yield x, clean


def dpm2_ancestral(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Lu et al. 2022, DPM-Solver-2, with fresh noise. Two denoiser calls a step."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        # In log(sigma), the next level lies halfway to where an ancestral step goes.
        middle = _towards(clean, x, now.sigma, then.sigma)
        if then.sigma == 0:
            x = middle
        else:
            slope = (middle - denoise(middle, schedule.level_at(then.sigma))) / then.sigma
            x = _ancestral(x - now.sigma * slope, x, now.sigma, then.sigma, noise())
        yield x, clean


def dpmpp_2s_ancestral(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Lu et al. 2022, DPM-Solver++(2S), with fresh noise. Two denoiser calls a step."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        middle = _towards(clean, x, now.sigma, then.sigma)  # as in `dpm2_ancestral`
        if then.sigma == 0:
            x = middle
        else:
            x = _ancestral(denoise(middle, then), x, now.sigma, then.sigma, noise())
        yield x, clean


def dpmpp_sde(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Stochastic DPM-Solver++ with a call at each step's middle. Two denoiser calls a step."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        if then.sigma == 0:
            x = clean
        else:
            half = schedule.level_at(math.sqrt(now.sigma * then.sigma))
            # The half step and the whole step follow one Brownian path.
            share, first = (now.sigma - half.sigma) / (now.sigma - then.sigma), noise()
            whole = math.sqrt(share) * first + math.sqrt(1 - share) * noise()
            middle = _ancestral(clean, x, now.sigma, half.sigma, first)
            x = _ancestral(denoise(middle, half), x, now.sigma, then.sigma, whole)
        yield x, clean


def heun(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Karras et al. 2022, algorithm 1. Two denoiser calls a step."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        trial = _towards(clean, x, now.sigma, then.sigma)
        if then.sigma == 0:
            x = trial
        else:
            slopes = (x - clean) / now.sigma + (trial - denoise(trial, then)) / then.sigma
            x = x + slopes * ((then.sigma - now.sigma) / 2)
        yield x, clean


def lms(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Linear multistep: integrates the polynomial through the last four slopes."""
    history: list[tuple[float, Array]] = []
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        history = [*history[-3:], (now.sigma, (x - clean) / now.sigma)]
        # Two Gauss-Legendre points integrate a cubic exactly.
        middle, half = (now.sigma + then.sigma) / 2, (then.sigma - now.sigma) / 2
        points = (middle - half / math.sqrt(3), middle + half / math.sqrt(3))
        for sigma, slope in history:
            others = [other for other, _ in history if other != sigma]
            basis = (math.prod((at - other) / (sigma - other) for other in others) for at in points)
            x = x + slope * (half * sum(basis))
        yield x, clean


def _relabel(x: Array, reached: float, assumed: float) -> Array:
    """Carry unit-variance latents on to a level that the step missed, as DDIM and PNDM do."""
    return x * (signal_scale(reached) / signal_scale(assumed))


def ddim(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Song et al. 2021, with eta 0."""
    for index, (now, then) in enumerate(pairwise(schedule.levels)):
        clean = denoise(x, now)
        aim = schedule.aim(index)
        x = _relabel(_towards(clean, x, now.sigma, aim), aim, then.sigma)
        yield x, clean


def pndm(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Liu et al. 2022, PLMS. Its first step calls the denoiser twice."""
    prediction = PREDICTIONS[schedule.training.prediction]

    def advance(x: Array, output: Array, sigma: float, aim: float) -> Array:
        return _towards(prediction.clean(x, sigma, output), x, sigma, aim)

    outputs: list[Array] = []  # raw outputs, newest first: diffusers blends v, not the noise
    for index, (now, then) in enumerate(pairwise(schedule.levels)):
        clean = denoise(x, now)
        outputs = [prediction.output(x, now.sigma, clean), *outputs[:3]]
        blend = np.tensordot(np.array(_ADAMS_BASHFORTH[len(outputs)], np.float32), outputs, 1)
        aim = schedule.aim(index)
        stepped = advance(x, blend, now.sigma, aim)
        if index == 0 and (schedule.steps > 1 or schedule.trial):
            ahead = schedule.trial or then
            trial, origin = _relabel(stepped, aim, ahead.sigma), schedule.origin(ahead)
            aim = ahead.sigma
            second = prediction.output(trial, aim, denoise(trial, ahead))
            stepped = advance(_relabel(x, now.sigma, origin), (blend + second) / 2, origin, aim)
        x = _relabel(stepped, aim, then.sigma)
        yield x, clean


def _midpoint(clean: Array, previous: Array | None, schedule: Schedule, index: int) -> Array:
    """Extrapolate a step's estimate to the step's middle, from the previous step's."""
    now, then = schedule.levels[index : index + 2]
    if previous is None or then.sigma == 0:
        return clean
    last_h = math.log(schedule.levels[index - 1].sigma / now.sigma)
    middle: Array = clean + (clean - previous) * (math.log(now.sigma / then.sigma) / last_h / 2)
    return middle


def dpmpp_2m(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Lu et al. 2022, DPM-Solver++(2M)."""
    clean = None
    for index, (now, then) in enumerate(pairwise(schedule.levels)):
        previous, clean = clean, denoise(x, now)
        midpoint = _midpoint(clean, previous, schedule, index)
        x = _towards(midpoint, x, now.sigma, then.sigma)
        yield x, clean


def dpmpp_2m_sde(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Lu et al. 2022, SDE-DPM-Solver++(2M) with the midpoint rule."""
    clean = None
    for index, (now, then) in enumerate(pairwise(schedule.levels)):
        previous, clean = clean, denoise(x, now)
        midpoint = _midpoint(clean, previous, schedule, index)
        kept = (then.sigma / now.sigma) ** 2
        x = kept * x + (1 - kept) * midpoint + then.sigma * math.sqrt(1 - kept) * noise()
        yield x, clean


def dpmpp_3m_sde(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Lu et al. 2022, third-order multistep DPM-Solver++, with fresh noise as in k-diffusion."""
    history: list[tuple[float, Array]] = []
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        history = [(now.sigma, clean), *history[:2]]
        estimate = _third_order_estimate(history, then.sigma) if then.sigma else clean
        x = _ancestral(estimate, x, now.sigma, then.sigma, noise())
        yield x, clean


def _third_order_estimate(history: list[tuple[float, Array]], target: float) -> Array:
    """Return the estimate for a stochastic step, from up to three, the newest first."""
    sigma, clean = history[0]
    h = math.log(sigma / target)
    gaps = [math.log(older / newer) / h for (newer, _), (older, _) in pairwise(history)]
    slopes = [(a - b) / r for ((_, a), (_, b)), r in zip(pairwise(history), gaps, strict=True)]
    if not slopes:
        return clean
    bend = (slopes[0] - slopes[-1]) / sum(gaps)
    phi_1 = -math.expm1(-2 * h)
    phi_2 = 1 - phi_1 / (2 * h)
    phi_3 = phi_2 / (2 * h) - 1 / 2
    estimate: Array = clean + (phi_2 * (slopes[0] + gaps[0] * bend) - phi_3 * bend) / phi_1
    return estimate


def deis(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Zhang and Chen 2023: integrates the line through the last two slopes, in log(sigma)."""
    last: tuple[float, Array] | None = None
    ends_simply = schedule.skipped + schedule.steps < _DEIS_FEW_STEPS
    for index, (now, then) in enumerate(pairwise(schedule.levels), start=1):
        clean = denoise(x, now)
        slope, length = (x - clean) / now.sigma, then.sigma - now.sigma
        x = x + slope * length
        if last and not (ends_simply and index == schedule.steps):
            area = then.sigma * math.log(then.sigma / now.sigma) - length
            x = x + (slope - last[1]) * (area / math.log(now.sigma / last[0]))
        last = now.sigma, slope
        yield x, clean


def unipc(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Zhao et al. 2023, second order with B(h) = e^h - 1.

    Its predictor is DPM-Solver++(2M). The corrector then redoes each step, knowing the estimate
    at that step's end.
    """
    clean = None
    history: list[tuple[float, Array]] = []
    start = x
    for index, (now, then) in enumerate(pairwise(schedule.levels)):
        previous, clean = clean, denoise(x, now)
        midpoint = _midpoint(clean, previous, schedule, index)
        if history:
            corrected = _unipc_estimate(history, now.sigma, clean)
            start = _towards(corrected, start, history[-1][0], now.sigma)
        history = [*history[-1:], (now.sigma, clean)]
        x = _towards(midpoint, start, now.sigma, then.sigma)
        yield x, clean


def _unipc_estimate(history: list[tuple[float, Array]], sigma: float, clean: Array) -> Array:
    (older_sigma, older), (last_sigma, last) = history[0], history[-1]
    older_weight, new_weight = 0.0, 0.5
    if len(history) == 2:
        h = math.log(last_sigma / sigma)
        r = math.log(last_sigma / older_sigma) / h
        phi_1 = math.expm1(-h)
        phi_2 = phi_1 / -h - 1
        phi_3 = phi_2 / -h - 1 / 2
        rho = (phi_2 - 2 * phi_3) / phi_1 / (1 - r)
        older_weight, new_weight = rho / r, phi_2 / phi_1 - rho
    estimate: Array = last + (older - last) * older_weight + (clean - last) * new_weight
    return estimate


def lcm(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Luo et al. 2023: jump to the clean latents, then add the next level's noise."""
    sigma_data = 0.5
    for now, then in pairwise(schedule.levels):
        time = now.timestep * schedule.training.lcm_timestep_scale
        norm = math.hypot(time, sigma_data)
        skip = (sigma_data / norm) ** 2 * signal_scale(now.sigma)
        clean = (time / norm) * denoise(x, now) + skip * x
        x = clean + then.sigma * noise()
        yield x, clean


def tcd(denoise: Denoise, x: Array, schedule: Schedule, noise: Draw) -> Steps:
    """Zheng et al. 2024: step to an earlier timestep than the next, then add noise up to it."""
    for now, then in pairwise(schedule.levels):
        clean = denoise(x, now)
        timestep = int(np.float32(1 - _TCD_GAMMA) * np.float32(then.timestep))
        down = schedule.training.sigmas[timestep]
        up = math.sqrt(max(then.sigma**2 - down**2, 0))
        x = _towards(clean, x, now.sigma, down) + up * noise()
        yield x, clean


class Sampler(NamedTuple):
    run: Callable[[Denoise, Array, Schedule, Draw], Steps]
    convention: Convention


SAMPLERS = {
    "pndm": Sampler(pndm, Convention("ddim", ends_at_zero=False)),
    "ddim": Sampler(ddim, Convention("ddim")),
    "euler": Sampler(euler, Convention("euler", has_curves=True)),
    "euler-a": Sampler(euler_ancestral, Convention("euler")),
    "heun": Sampler(heun, Convention("euler", has_curves=True)),
    "lms": Sampler(lms, Convention("euler", has_curves=True)),
    "dpm2-a": Sampler(dpm2_ancestral, Convention("euler", has_curves=True, rounds_karras=True)),
    "dpmpp-2s-a": Sampler(dpmpp_2s_ancestral, Convention("euler", has_curves=True)),
    "dpmpp-sde": Sampler(dpmpp_sde, Convention("euler", has_curves=True)),
    "dpmpp-2m": Sampler(dpmpp_2m, Convention("solver", has_curves=True)),
    "dpmpp-2m-sde": Sampler(dpmpp_2m_sde, Convention("solver", has_curves=True)),
    "dpmpp-3m-sde": Sampler(dpmpp_3m_sde, Convention("euler", has_curves=True)),
    "deis": Sampler(deis, Convention("solver", has_curves=True, ends_at_zero=False)),
    "unipc": Sampler(unipc, Convention("solver", has_curves=True)),
    "lcm": Sampler(lcm, Convention("lcm")),
    "tcd": Sampler(tcd, Convention("lcm", ends_at_zero=False)),
}
# Flow matching starts at an infinite sigma. The others integrate over sigma, or need its table.
FLOW_SAMPLERS = ("euler", "euler-a", *(name for name in SAMPLERS if "dpmpp" in name), "unipc")


def samplers_for(training: Training) -> tuple[str, ...]:
    return FLOW_SAMPLERS if training.prediction == "flow" else tuple(SAMPLERS)
