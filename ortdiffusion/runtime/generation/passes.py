"""The steps that draw an image at one size: the base model's, and then any refiner's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError
from ortdiffusion.interop.prompts import prompt_at_each_step
from ortdiffusion.manifest import Recipe
from ortdiffusion.request import Request
from ortdiffusion.runtime.generation.controls import Controls, scales_at_each_step
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.family import AddOnUse
from ortdiffusion.runtime.sampling import forecast
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS, Sampler
from ortdiffusion.runtime.sampling.schedules import Schedule, make_schedule

log = logging.getLogger(__name__)


class StepOptions(NamedTuple):
    """A step's prompts, and what it may leave out."""

    prompt: str
    negative: str | None
    guided: bool = True
    scales: tuple[float, ...] = ()  # of the pass's add-ons
    is_forecast: bool = False


class Pass(NamedTuple):
    """One model's run of steps at one size. It may end before its schedule does."""

    model: Model
    size: Size
    sampler: Sampler
    schedule: Schedule
    steps: list[StepOptions]
    add_ons: Sequence[AddOnUse] = ()


class Wording(NamedTuple):
    """What messages call the settings of these passes."""

    steps: str = "--steps"
    strength: str = "--strength"
    place: str = ""


def plan_passes(
    models: Sequence[Model],
    request: Request,
    prompt: str,
    size: Size,
    controls: Controls,
    wording: Wording,
) -> tuple[Request, list[Pass]]:
    """Return the request with its size and its sampling settled, and its passes."""
    base, *refiners = models
    family, recipe = FAMILIES[str(base.manifest.family)], base.recipe
    name = request.sampler or recipe.defaults.sampler
    sampler, steps = _sampler(name, recipe), _steps(request, recipe, wording)
    skipped = skipped_steps(steps, request.strength, recipe)
    if skipped == steps:
        raise InputError(
            f"A strength of {request.strength:g} leaves none of {steps} steps. "
            f"Raise {wording.strength} or {wording.steps}."
        )
    request = replace(
        _with_speedups(request, steps - skipped, wording),
        **size._asdict(),
        steps=steps,
        sampler=name,
        schedule=request.schedule
        or sampler.convention.default_schedule(recipe.training, recipe.defaults.schedule),
    )

    def schedule_of(model: Model) -> Schedule:
        _check_static(model, size)
        latents = size.divided(recipe.latents.downscale)
        training, convention = model.recipe.training, sampler.convention
        return make_schedule(
            training, convention, request.schedule, steps, latents, family.ays_sigmas
        )

    schedule = schedule_of(base).from_step(skipped, name == "pndm")
    total = schedule.steps
    handover = _steps_before_refiner(schedule, request.refiner_start, wording)
    uses = controls.uses(size)
    scales = scales_at_each_step(uses, total)[:handover] + [()] * (total - handover)
    options = _options(request, prompt, family.has_prompt_syntax, scales, handover)
    if request.fast and not any(step.is_forecast for step in options):
        cause = "the prompt or an add-on's scale changes at every step that it could skip"
        log.warning("--fast is ignored%s: %s.", wording.place, cause)
        request = replace(request, fast=False)
    passes = [Pass(controls.applied_to(base), size, sampler, schedule, options[:handover], uses)]
    if handover < total:
        rest = schedule_of(refiners[0]).from_step(skipped + handover)
        passes.append(Pass(refiners[0], size, sampler, rest, options[handover:]))
    return request, passes


def skipped_steps(steps: int, strength: float | None, recipe: Recipe) -> int:
    """Return how many steps the source image stands in for."""
    if strength is None:
        return 0
    # diffusers rounds the steps that are left up for flow matching, and down for the others.
    is_flow = recipe.training.prediction == "flow"
    return int(steps - steps * strength) if is_flow else steps - int(steps * strength)


def _with_speedups(request: Request, steps: int, wording: Wording) -> Request:
    """Settle `fast` and `guidance_end`, for the number of steps that will run."""
    fast = request.fast and steps >= forecast.LEAST_STEPS
    if request.fast and not fast:
        log.warning("--fast is ignored below %d steps%s.", forecast.LEAST_STEPS, wording.place)
    guidance_end = 1.0 if request.guidance_end is None else request.guidance_end
    return replace(request, fast=fast, guidance_end=guidance_end)


def _options(
    request: Request, prompt: str, has_syntax: bool, scales: list[tuple[float, ...]], handover: int
) -> list[StepOptions]:
    """Return the options of each step of the run. A refiner takes over at `handover`."""
    total = len(scales)

    def at_each_step(text: str) -> list[str]:
        is_scheduled = has_syntax and request.weighting
        return prompt_at_each_step(text, total) if is_scheduled else [text] * total

    negatives = [None] * total if request.negative is None else at_each_step(request.negative)
    options: list[StepOptions] = []
    for index, text in enumerate(at_each_step(prompt)):
        is_guided = index / total < (request.guidance_end or 0)
        step = StepOptions(text, negatives[index], is_guided, scales[index])
        # After any change to what a step is told, the earlier estimates are another image's.
        continues = index not in (0, handover) and step == options[-1]._replace(is_forecast=False)
        is_forecast = request.fast and continues and forecast.is_forecast(index, total)
        options.append(step._replace(is_forecast=is_forecast))
    return options


def _sampler(name: str, recipe: Recipe) -> Sampler:
    if recipe.training.prediction == "flow" and name not in FLOW_SAMPLERS:
        raise InputError(
            f"The {name} sampler doesn't work with a flow-matching model. "
            f"Choose from: {', '.join(FLOW_SAMPLERS)}."
        )
    return SAMPLERS[name]


def _steps(request: Request, recipe: Recipe, wording: Wording) -> int:
    if not (times := recipe.training.fixed_times):
        return request.steps or recipe.defaults.steps
    if request.steps not in (None, len(times)):
        message = "%s has no effect: this model knows only its own %d."
        log.warning(message, wording.steps, len(times))
    return len(times)


def _steps_before_refiner(schedule: Schedule, start: float | None, wording: Wording) -> int:
    if start is None or start == 1:
        return schedule.steps
    if not 0 < (steps := schedule.steps_before(start)) < schedule.steps:
        idle, change = ("refiner", "lower") if steps else ("base model", "higher")
        more = f"a higher {wording.strength}" if schedule.skipped and not steps else "more steps"
        raise InputError(
            f"With {schedule.steps} steps and a refiner start of {start}, the {idle} gets "
            f"no step{wording.place}. Use {more} or a {change} --refiner-start."
        )
    return steps


def _check_static(model: Model, size: Size) -> None:
    if (static := model.manifest.static) and size != (static.width, static.height):
        raise InputError(
            f"This export is static and draws only {static.width} x {static.height}, not "
            f"{size.width} x {size.height}. Use that size, or export without --static."
        )
