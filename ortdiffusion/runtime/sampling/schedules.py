"""The noise levels of a run.

diffusers' schedulers each read a schedule's name in their own way. A `Convention` holds those
differences, so that the same seed gives the same image with every sampler.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Recipe, Training
from ortdiffusion.messages import option

SPACINGS = ("leading", "linspace", "trailing")
CURVES = ("karras", "exponential", "beta")
_COMFY_SPACINGS = ("simple", "sgm-uniform")  # these and `ays` are the same for every sampler
SCHEDULES = (*SPACINGS, *_COMFY_SPACINGS, *CURVES, "ays")
FLOW_SCHEDULES = ("trailing", *_COMFY_SPACINGS, "beta")
FLOW_TIMESTEPS = 1000
_LARGEST_EXPONENT = 80  # for float32
_PURE_NOISE_SIGMA = 2.0**24  # stands for infinity: in float32 nothing of the image is left
_KARRAS_RHO = 7
_BETA = 0.6  # both parameters of the distribution, as the paper recommends
_BETA_POINTS = 8192


class Level(NamedTuple):
    sigma: float
    timestep: float


@dataclass(frozen=True)
class Convention:
    # euler: fractional timesteps. solver: one more point, then the last is dropped.
    # ddim: whole timesteps a fixed stride apart. lcm: those that the model was distilled on.
    grid: Literal["euler", "solver", "ddim", "lcm"]
    # Whether diffusers' scheduler has the curves, and so inherits one from the model's config.
    has_curves: bool = False
    ends_at_zero: bool = True  # or else at the first timestep's sigma
    rounds_karras: bool = False  # to whole timesteps, as every solver does

    def default_schedule(self, training: Training, models_own: str | None) -> str | None:
        if self.grid == "lcm":
            return None
        if models_own in CURVES and self.has_curves:
            return models_own
        return self.spacing(training)

    def spacing(self, training: Training) -> str:
        return training.spacing or ("leading" if self.grid == "ddim" else "linspace")


@dataclass(frozen=True)
class Schedule:
    levels: tuple[Level, ...]  # one for each step, then the one that the run ends on
    noise_scale: float  # takes unit noise to the first latents
    training: Training
    stride: int | None = None
    trial: Level | None = None  # where PNDM's first step looks ahead to, if not the next level
    skipped: int = 0  # the steps of the whole run that come before these

    @property
    def steps(self) -> int:
        return len(self.levels) - 1

    def level_at(self, sigma: float) -> Level:
        """Return a level that lies between the schedule's own."""
        if self.training.prediction == "flow":
            return Level(sigma, FLOW_TIMESTEPS * sigma / (1 + sigma))
        return Level(sigma, float(_timesteps_of(np.array(sigma), np.array(self.training.sigmas))))

    def aim(self, index: int) -> float:
        """Return the sigma that DDIM and PNDM step to: a fixed stride down, not the next level."""
        if self.stride is None:
            return self.levels[index + 1].sigma
        timestep = int(self.levels[index].timestep) - self.stride
        return self.training.sigmas[timestep] if timestep >= 0 else self.levels[-1].sigma

    def origin(self, level: Level) -> float:
        """Return the sigma one stride above a level, which the first step reaches."""
        if self.stride is None:
            return self.levels[0].sigma
        sigmas = self.training.sigmas
        return sigmas[min(int(level.timestep) + self.stride, len(sigmas) - 1)]

    def from_step(self, first: int, repeats_a_call: bool = False) -> "Schedule":
        """Return the rest of the schedule. diffusers skips calls, of which PNDM has one more."""
        if not (first and repeats_a_call and self.stride):
            return replace(self, levels=self.levels[first:], skipped=first)
        levels = (self.levels[max(first - 1, 1)], *self.levels[first + 1 :])
        return replace(self, levels=levels, trial=self.levels[first], skipped=first)

    def steps_before(self, fraction: float) -> int:
        """Return how many steps fall in the first `fraction` of the training timesteps."""
        total = len(self.training.sigmas) or FLOW_TIMESTEPS
        cutoff = round(total - fraction * total)
        return sum(level.timestep >= cutoff for level in self.levels[:-1])


def make_schedule(
    training: Training,
    convention: Convention,
    name: str | None,
    steps: int,
    latents: Size,
    ays_sigmas: tuple[float, ...] = (),
) -> Schedule:
    """Return the noise levels of a whole run, for latents of this size."""
    if training.prediction == "flow":
        return _flow_schedule(training, name, steps, latents)
    table = np.array(training.sigmas, np.float32)
    spacing = name if name in SPACINGS else convention.spacing(training)
    if name is None:
        timesteps = _distilled_timesteps(training, steps)
    elif name in _COMFY_SPACINGS:
        timesteps = _comfy_timesteps(name, len(table), steps)
    else:
        timesteps = _spaced_timesteps(training, convention, spacing, steps)
    sigmas = np.interp(timesteps, np.arange(len(table)), table)
    if name in CURVES:
        ends = (table[-1], table[0]) if convention.grid == "solver" else (sigmas[0], sigmas[-1])
        sigmas = curve(name, float(ends[0]), float(ends[1]), steps)
        timesteps = _timesteps_of(sigmas, table)
        if name == "karras" and (convention.grid == "solver" or convention.rounds_karras):
            timesteps = timesteps.round()
        elif convention.grid == "solver":  # the table's float32 logarithms can make 999 into 998
            timesteps = np.floor(timesteps)
    elif name == "ays":
        sigmas = stretched(ays_sigmas, steps)
        timesteps = _timesteps_of(sigmas, table)

    end, stride = 0.0 if convention.ends_at_zero else training.sigmas[0], None
    if convention.grid == "ddim":
        if training.ends_at_zero is not None:
            end = 0.0 if training.ends_at_zero else training.sigmas[0]
        stride = len(table) // steps if name in SPACINGS else None
    first = float(sigmas[0])
    starts_at_sigma = convention.grid == "euler" and spacing != "leading"
    return Schedule(
        levels=(*map(Level, sigmas.tolist(), timesteps.tolist()), Level(end, 0)),
        noise_scale=first if starts_at_sigma else math.hypot(1, first),
        training=training,
        stride=stride,
    )


def schedules_for(training: Training) -> tuple[str, ...]:
    if training.prediction != "flow":
        return SCHEDULES
    return ("trailing",) if training.fixed_times else FLOW_SCHEDULES


def skipped_steps(steps: int, strength: float | None, recipe: Recipe) -> int:
    """Return how many steps a source image stands in for."""
    if strength is None:
        return 0
    # diffusers rounds the steps that are left up for flow matching, and down for the others.
    is_flow = recipe.training.prediction == "flow"
    return int(steps - steps * strength) if is_flow else steps - int(steps * strength)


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


def _flow_schedule(training: Training, name: str | None, steps: int, latents: Size) -> Schedule:
    """Return steps from pure noise, shifted towards it (Esser et al. 2024, equation 23)."""
    if name not in FLOW_SCHEDULES:
        raise InputError(
            f"The {name} schedule doesn't work with a flow-matching model. "
            f"Leave out {option('schedule')}, or choose from: {', '.join(FLOW_SCHEDULES)}.",
            field="schedule",
        )
    unshifted = np.linspace(1, 1 / steps, steps, dtype=np.float32)
    if training.fixed_times:
        if name != "trailing":
            raise InputError(
                f"This model knows only its own schedule. Leave out {option('schedule')}.",
                field="schedule",
            )
        unshifted = np.array(training.fixed_times, np.float32)
    elif name == "beta":
        unshifted = beta_quantiles(np.linspace(1, 1 / steps, steps))
    elif name in _COMFY_SPACINGS:
        unshifted = (_comfy_timesteps(name, FLOW_TIMESTEPS, steps) + 1) / FLOW_TIMESTEPS
    shift = _flow_shift(training, latents, steps)
    with np.errstate(all="ignore"):
        times = shift * unshifted / (1 + (shift - 1) * unshifted)
        if training.last_time and steps > 1:  # a single step starts from noise
            times = 1 - (1 - times) / ((1 - times[-1]) / (1 - training.last_time))
    if not (shift > 0 and (np.diff([1, *times[1:], 0]) < 0).all()):
        raise InputError(
            f"At this size the model shifts its timesteps by {shift:.3g}, and {steps} steps "
            "can't be told apart. Use a size nearer to the model's own.",
            field="width",
        )
    sigmas = [_PURE_NOISE_SIGMA, *(time / (1 - time) for time in times[1:].tolist())]
    levels = map(Level, sigmas, (times * FLOW_TIMESTEPS).tolist())
    return Schedule((*levels, Level(0, 0)), 1 + _PURE_NOISE_SIGMA, training)


def _flow_shift(training: Training, latents: Size, steps: int) -> float:
    if (dynamic := training.dynamic_shift) is None:
        return training.flow_shift
    tokens = math.prod(latents.divided(dynamic.patch))
    line = dynamic.intercept + dynamic.slope * tokens
    if (few := dynamic.few_steps) and tokens <= few.most_tokens:
        share = (few.many_steps - steps) / (few.many_steps - few.steps)
        line += share * (few.intercept + few.slope * tokens - line)
    return math.exp(min(line, _LARGEST_EXPONENT)) if dynamic.is_exponential else line


def _spaced_timesteps(
    training: Training, convention: Convention, spacing: str, steps: int
) -> Array:
    total = len(training.sigmas)
    points = steps + (convention.grid == "solver")
    timesteps: Array
    if spacing == "trailing":
        timesteps = np.arange(total, 0, -total / steps).round() - 1
    elif spacing == "leading":
        timesteps = np.arange(points)[::-1] * (total // points) + training.steps_offset
    else:
        timesteps = np.linspace(0, total - 1, points)[::-1]
        if convention.grid != "euler":
            timesteps = timesteps.round()
    return timesteps[:steps].astype(np.float32)


def _comfy_timesteps(name: str, total: int, steps: int) -> Array:
    """Return timesteps from the last one down, as ComfyUI and the web UI space them."""
    timesteps: Array = np.linspace(total - 1, 0, steps, endpoint=False)
    if name == "simple":
        timesteps = total - 1 - np.floor(np.arange(steps) * (total / steps))
    return timesteps


def _timesteps_of(sigmas: Array, table: Array) -> Array:
    timesteps: Array = np.interp(np.log(sigmas), np.log(table), np.arange(len(table)))
    return timesteps


def _distilled_timesteps(training: Training, steps: int) -> Array:
    known = training.lcm_steps
    if steps > known:
        raise InputError(f"lcm and tcd have only {known} timesteps. Use 4 to 8 steps.")
    skipped = np.floor(np.linspace(0, known, steps, endpoint=False))
    timesteps: Array = (known - skipped) * (len(training.sigmas) // known) - 1
    return timesteps
