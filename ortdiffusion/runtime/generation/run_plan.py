"""A request with its defaults filled in and its passes laid out, before any graph has run."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Recipe
from ortdiffusion.runtime.arrays import Size
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.families.add_on import AddOnUse
from ortdiffusion.runtime.generation.controls import Controls, OpenAddOn, scales_at_each_step
from ortdiffusion.runtime.generation.references import (
    ReferenceImages,
    read_references,
    with_source,
)
from ortdiffusion.runtime.generation.safety import Filter
from ortdiffusion.runtime.generation.source_image import SourceImage, scaled_to
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import MAX_TOTAL_PIXELS, Request, as_request, check_side
from ortdiffusion.runtime.request.supplied import Supplied, check_shape
from ortdiffusion.runtime.sampling import forecast
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS, Sampler
from ortdiffusion.runtime.sampling.schedules import Schedule, make_schedule
from ortdiffusion.runtime.text.scheduling import prompt_at_each_step

log = logging.getLogger(__name__)
_REFINER_START = 0.8
_IMG2IMG_STRENGTH = 0.75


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


@dataclass(frozen=True)
class RunPlan:
    request: Request  # with every default filled in
    seeds: list[int]
    source: SourceImage | None
    supplied: Supplied
    passes: list[Pass]
    refiner: str | None  # its name, if one takes part
    references: Sequence[Image.Image] = ()  # fitted
    filters: Sequence[Filter] = ()  # an image that any of them flags is withheld


def plan_run(
    models: Sequence[Model],
    request: Request,
    prompt: str,
    supplied: Supplied,
    open_add_on: OpenAddOn,
) -> RunPlan:
    """Check all that needs no graph. `prompt` is the request's, without its LoRA tags."""
    base, *refiners = models
    family = FAMILIES[str(base.manifest.family)]
    recipe, source = base.recipe, SourceImage.of(request, base.recipe.latents.has_alpha)
    if request.refiner_start is not None and not refiners:
        raise InputError("A refiner start needs a refiner. Add --refiner MODEL.")
    controls = Controls.of(base, _with_defaults(request, recipe, bool(refiners)), open_add_on)
    request = controls.request
    references = read_references(base, request)
    shape = source or (SourceImage(controls.picture, None) if controls.picture else None)
    size = _size(request, base, shape, references, supplied)
    name = request.sampler or recipe.defaults.sampler
    sampler, steps = _sampler(name, recipe), _steps(request, recipe)
    skipped = _skipped_steps(steps, request.strength, recipe)
    request = replace(
        _with_speedups(request, steps - skipped),
        **size._asdict(),
        steps=steps,
        sampler=name,
        schedule=request.schedule
        or sampler.convention.default_schedule(recipe.training, recipe.defaults.schedule),
    )
    _check_sizes(request.count, size, base, supplied)

    def schedule_of(model: Model) -> Schedule:
        _check_static(model, size)
        latents = size.divided(recipe.latents.downscale)
        training, convention = model.recipe.training, sampler.convention
        return make_schedule(
            training, convention, request.schedule, steps, latents, family.ays_sigmas
        )

    schedule, refiner = schedule_of(base).from_step(skipped, name == "pndm"), None
    total = schedule.steps
    handover = _steps_before_refiner(schedule, request.refiner_start)
    uses = controls.uses(size)
    scales = scales_at_each_step(uses, total)[:handover] + [()] * (total - handover)
    options = _options(request, prompt, family.has_prompt_syntax, scales, handover)
    passes = [Pass(controls.applied_to(base), size, sampler, schedule, options[:handover], uses)]
    if handover < total:
        rest = schedule_of(refiners[0]).from_step(skipped + handover)
        passes.append(Pass(refiners[0], size, sampler, rest, options[handover:]))
        refiner = refiners[0].folder.name
    seeds = [((request.seed or 0) + offset) % 2**64 for offset in range(request.count)]
    pictures = with_source(base, references.fitted, source, size)
    return RunPlan(request, seeds, source, supplied, passes, refiner, pictures)


def _with_defaults(request: Request, recipe: Recipe, has_refiner: bool) -> Request:
    """Fill the fields for which 0 is a value like any other."""
    defaults = {"seed": secrets.randbits(32), "guidance": recipe.defaults.guidance}
    if request.image is not None:
        defaults["strength"] = _IMG2IMG_STRENGTH if request.mask is None else 1.0
    if has_refiner:
        defaults["refiner_start"] = _REFINER_START
    return as_request(request, {n: v for n, v in defaults.items() if getattr(request, n) is None})


def _with_speedups(request: Request, steps: int) -> Request:
    """Settle `fast` and `guidance_end`, for the number of steps that will run."""
    fast = request.fast and steps >= forecast.LEAST_STEPS
    if request.fast and not fast:
        log.warning("--fast is ignored below %d steps.", forecast.LEAST_STEPS)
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


def _size(
    request: Request,
    model: Model,
    source: SourceImage | None,
    references: ReferenceImages,
    supplied: Supplied,
) -> Size:
    recipe = model.recipe
    width, height = recipe.defaults.width, recipe.defaults.height
    if supplied.latents is not None:
        height, width = (n * recipe.latents.downscale for n in supplied.latents.shape[2:])
    elif source and not model.manifest.static:
        width, height = source.size_for(request, recipe)
    elif references.size:
        width, height = scaled_to(references.size, request, recipe.side_multiple)
    size = Size(request.width or width, request.height or height)
    for name, side in size._asdict().items():
        check_side(name, side, recipe.side_multiple)
    return size


def _sampler(name: str, recipe: Recipe) -> Sampler:
    if recipe.training.prediction == "flow" and name not in FLOW_SAMPLERS:
        raise InputError(
            f"The {name} sampler doesn't work with a flow-matching model. "
            f"Choose from: {', '.join(FLOW_SAMPLERS)}."
        )
    return SAMPLERS[name]


def _steps(request: Request, recipe: Recipe) -> int:
    if not (times := recipe.training.fixed_times):
        return request.steps or recipe.defaults.steps
    if request.steps not in (None, len(times)):
        log.warning("--steps has no effect: this model knows only its own %d.", len(times))
    return len(times)


def _skipped_steps(steps: int, strength: float | None, recipe: Recipe) -> int:
    """Return how many steps the source image stands in for."""
    if strength is None:
        return 0
    # diffusers rounds the steps that are left up for flow matching, and down for the others.
    is_flow = recipe.training.prediction == "flow"
    skipped = int(steps - steps * strength) if is_flow else steps - int(steps * strength)
    if skipped == steps:
        raise InputError(
            f"A strength of {strength:g} leaves none of {steps} steps. Raise --strength or --steps."
        )
    return skipped


def _steps_before_refiner(schedule: Schedule, start: float | None) -> int:
    if start is None or start == 1:
        return schedule.steps
    if not 0 < (steps := schedule.steps_before(start)) < schedule.steps:
        idle, change = ("refiner", "lower") if steps else ("base model", "higher")
        raise InputError(
            f"With {schedule.steps} steps and a refiner start of {start}, the {idle} gets "
            f"no step. Use more steps or a {change} --refiner-start."
        )
    return steps


def _check_static(model: Model, size: Size) -> None:
    if (static := model.manifest.static) and size != (static.width, static.height):
        raise InputError(
            f"This export is static and draws only {static.width} x {static.height}, not "
            f"{size.width} x {size.height}. Use that size, or export without --static."
        )


def _check_sizes(count: int, size: Size, model: Model, supplied: Supplied) -> None:
    if count > (most := MAX_TOTAL_PIXELS // (size.width * size.height)):
        raise InputError(
            f"One request holds at most {most} images of that size. Lower --count, or use "
            "`ortdiffusion batch`."
        )
    if supplied.latents is not None:
        check_shape("latents", supplied.latents, [count, *model.latent_shape(size)])
    supplied.check_embeds(model.manifest.parts[model.denoiser].interface)
