"""Planning a request before any graph runs: its inputs, its defaults and its passes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from PIL import Image

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError, about
from ortdiffusion.interop.prompts import prompt_at_each_step
from ortdiffusion.manifest import VAE_ENCODER, Recipe
from ortdiffusion.messages import Message, option, warn
from ortdiffusion.options import FIELDS, MAX_SIDE, MAX_STEPS, check_needs
from ortdiffusion.request import MAX_TOTAL_PIXELS, Request, as_request, check_side
from ortdiffusion.runtime.generation.inputs import (
    CallerArrays,
    check_embeds_stand_alone,
    open_add_ons,
    read_references,
)
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import family_of
from ortdiffusion.runtime.models.family import AddOnGroup, FilledRequest
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.runtime.sampling import forecast
from ortdiffusion.runtime.sampling.samplers import SAMPLERS, samplers_for
from ortdiffusion.runtime.sampling.schedules import Schedule, make_schedule, skipped_steps
from ortdiffusion.runtime.source_image import SourceImage, scaled_to
from ortdiffusion.runtime.upscaling import LANCZOS, LATENT

_REFINER_START = 0.8
_IMG2IMG_STRENGTH, _OUTPAINT_STRENGTH = 0.75, 0.8
# Enlarged latents decode to a blocky blur, which takes more noise to hide.
_HIRES_STRENGTH, _LATENT_HIRES_STRENGTH = 0.5, 0.7
_HIRES_SETTINGS = [n for n, row in FIELDS.items() for need in row.needs if "hires" in need.options]


class StepOptions(NamedTuple):
    """A step's prompts, and what it may leave out."""

    prompt: str
    negative: str
    guided: bool
    scales: tuple[tuple[float, ...], ...]  # for each of the pass's groups of add-ons
    is_forecast: bool = False


@dataclass(frozen=True, eq=False)
class Pass:
    """One model's run of steps at one size. It ends before its schedule, if a refiner follows."""

    model: Model
    size: Size
    schedule: Schedule
    steps: list[StepOptions]
    is_fast: bool
    add_ons: Sequence[AddOnGroup] = ()
    is_hires: bool = False  # if so, it starts from the last pass's result, enlarged


@dataclass(frozen=True)
class RunPlan:
    request: FilledRequest
    passes: list[Pass]
    source: SourceImage | None
    references: Sequence[Image.Image]  # fitted
    arrays: CallerArrays
    add_ons: list[Model]  # every one that the request names
    refiner: Model | None  # if one takes part
    upscaler: Model | None  # for hires
    filters: Sequence[Filter] = ()  # an image that any of them flags is withheld
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its exports, by name
    warnings: list[Message] = field(default_factory=list)  # so far

    @property
    def recorded(self) -> Request:
        """The request that generates these images again."""
        return replace(self.request.recorded, fast=any(pass_.is_fast for pass_ in self.passes))

    @property
    def image_size(self) -> Size:
        source = self.source
        return Size(*source.image.size) if source and source.mask else self.passes[-1].size


def plan_run(models: Sequence[Model], given: Request, prompt: str, arrays: CallerArrays) -> RunPlan:
    """Check all that needs no graph, and lay out the passes. `prompt` is without its LoRA tags."""
    base, family = models[0], family_of(models[0])
    if given.hires == 0:
        given = as_request(given, dict.fromkeys(["hires", *_HIRES_SETTINGS]))
    check_needs(vars(given))
    _check_hires(given, models)
    if given.refiner_start is not None and len(models) == 1:
        raise InputError(
            f"A refiner start needs a refiner. Add {option('refiner')}.", field="refiner_start"
        )

    # The inputs come first, since the default size, steps and scales depend on them.
    source = SourceImage.of(given, base.recipe.latents.has_alpha)
    exports = open_add_ons(base, given)
    kinds = [kind for kind in family.add_ons.values() if kind.field in exports]
    groups = [kind(base, given, exports[kind.field]) for kind in kinds]
    references, reference_size = read_references(base, given)
    if source or references:
        base.check_has_part(VAE_ENCODER, "start from an image", "image" if source else "reference")
    sizing_image = source or next(filter(None, (group.sizing_image() for group in groups)), None)
    size = _size(given, base, sizing_image, reference_size, arrays)
    request = _filled(given, models, size, groups)

    source = source and source.for_size(size)
    rules, has_room = family.references, len(references) < base.manifest.most_references
    if source and source.mask and rules and rules.includes_source and has_room:
        references = [source.resized(size), *references]
    groups = [group for group in groups if group.uses]
    passes = _passes(models, request, prompt, groups, size, source)
    refiner = models[1] if len(passes) > 1 else None
    if request.hires:
        size = _hires_size(size, request.hires, base.recipe)
        passes += _passes(models, request, prompt, groups, size, source=None, is_hires=True)

    add_ons = [export for of_kind in exports.values() for export in of_kind]
    upscaler = exports["upscaler"][0] if "upscaler" in exports else None
    plan = RunPlan(request, passes, source, references, arrays, add_ons, refiner, upscaler)
    arrays.check_fit(base, request.count, passes[0].size)
    if arrays.embeds("") or arrays.embeds("negative_"):
        check_embeds_stand_alone(base, references)
    _check_count(request.count, plan.image_size, size)
    _warn_of_idle_options(plan)
    if sizing_image and not (given.width or given.height):
        (source or sizing_image).warn_if_scaled_down(passes[0].size, base)
    return plan


def takes_negative(model: Model, guidance: float) -> bool:
    """Return True if this guidance makes the model run the negative prompt too."""
    is_on = guidance > family_of(model).neutral_guidance
    return is_on and not model.recipe.conditioning.has_guidance_built_in


def _check_hires(request: Request, models: Sequence[Model]) -> None:
    if request.hires is None:
        return
    hires = option("hires")
    if request.hires < 1:
        raise InputError(
            f"{option('hires', request.hires)} would shrink the image. Give 1 or more, or 0 for "
            "one pass.",
            field="hires",
        )
    if request.mask is not None or request.outpaint is not None:
        raise InputError(
            f"{hires} repaints the whole image, and inpainting keeps a part of it. For more detail "
            f"under a mask, use {option('mask_padding')}. To enlarge the result, give it as "
            f"{option('image')} to a second run with {hires}.",
            field="hires",
        )
    if static := next((model for model in models if model.manifest.static), None):
        raise InputError(
            f"{hires} generates at two sizes, and {static.folder.name} is static, so it has only "
            f"one. Export without --static, or take one pass with {option('hires', 0)}.",
            field="hires",
        )
    if request.upscaler != LATENT:
        purpose = f"refine an enlarged image, except with {option('upscaler', LATENT)}"
        models[0].check_has_part(VAE_ENCODER, purpose, "hires")


def _size(
    request: Request,
    model: Model,
    image: SourceImage | None,
    reference_size: Size | None,
    arrays: CallerArrays,
) -> Size:
    recipe = model.recipe
    width, height = recipe.defaults.width, recipe.defaults.height
    if arrays.latents is not None:
        height, width = (n * recipe.latents.downscale for n in arrays.latents.shape[2:])
    elif image and not model.manifest.static:
        width, height = image.size_for(request, recipe)
    elif reference_size:
        width, height = scaled_to(reference_size, request, recipe.side_multiple)
    size = Size(request.width or width, request.height or height)
    for name, side in size._asdict().items():
        check_side(name, side, recipe.side_multiple)
    return size


def _filled(
    given: Request, models: Sequence[Model], size: Size, groups: list[AddOnGroup]
) -> FilledRequest:
    """Return the request with every default filled in. No other function chooses one."""
    recipe = models[0].recipe
    sampler = given.sampler or recipe.defaults.sampler
    if sampler not in (usable := samplers_for(recipe.training)):
        raise InputError(
            f"The {sampler} sampler doesn't work with a flow-matching model. "
            f"Choose from: {', '.join(usable)}.",
            field="sampler",
        )
    convention = SAMPLERS[sampler].convention
    defaults = {
        "seed": secrets.randbits(32),
        "guidance": recipe.defaults.guidance,
        "guidance_end": 1.0,
        "schedule": convention.default_schedule(recipe.training, recipe.defaults.schedule),
        "strength": _default_strength(given, recipe),
        "refiner_start": _REFINER_START if len(models) > 1 else None,
    }
    filled: dict[str, Any] = {n: v for n, v in defaults.items() if getattr(given, n) is None}
    least_steps = max([recipe.defaults.steps, *(group.least_steps() for group in groups)])
    steps = _steps(given, "steps", least_steps, recipe)
    if given.hires:
        strength = given.hires_strength
        if strength is None:
            strength = _LATENT_HIRES_STRENGTH if given.upscaler == LATENT else _HIRES_STRENGTH
        # The first pass's steps, or as many more as leave one to run.
        enough = (n for n in range(steps, MAX_STEPS + 1) if skipped_steps(n, strength, recipe) < n)
        filled["hires_steps"] = _steps(given, "hires_steps", next(enough, steps), recipe)
        filled |= {"hires_strength": strength, "upscaler": given.upscaler or LANCZOS}
    filled |= size._asdict() | {group.field: group.choices for group in groups}
    return FilledRequest(replace(given, sampler=sampler, steps=steps, **filled))


def _default_strength(request: Request, recipe: Recipe) -> float | None:
    if request.image is None:
        return None
    if request.mask is not None:
        return 1.0
    if request.outpaint is None:
        return _IMG2IMG_STRENGTH
    # From pure noise, a model that wasn't trained to inpaint gives the margins other colours.
    has_one_step = (request.steps or recipe.defaults.steps) == 1
    return 1.0 if recipe.is_inpainting or has_one_step else _OUTPAINT_STRENGTH


def _steps(request: Request, name: str, default: int, recipe: Recipe) -> int:
    """Return the value for the option `steps` or `hires_steps`."""
    steps: int | None = getattr(request, name)
    if not (times := recipe.training.fixed_times):
        return steps or default
    if steps not in (None, len(times)):
        warn(f"{option(name)} has no effect: this model knows only its own {len(times)}.", name)
    return len(times)


def _hires_size(first: Size, scale: float, recipe: Recipe) -> Size:
    size = first.scaled(scale, recipe.side_multiple)
    if max(size) > MAX_SIDE:
        most = MAX_SIDE * 100 // max(first) / 100
        raise InputError(
            f"{option('hires', scale)} would generate {size.width} x {size.height}, and a side "
            f"can have at most {MAX_SIDE} pixels. Use {option('hires', most)} or less, or a "
            f"smaller {option('width')} and {option('height')}.",
            field="hires",
        )
    return size


def _passes(
    models: Sequence[Model],
    request: FilledRequest,
    prompt: str,
    groups: list[AddOnGroup],
    size: Size,
    source: SourceImage | None,
    is_hires: bool = False,
) -> list[Pass]:
    """Return the base model's pass at this size, and then any refiner's."""
    base, place = models[0], " in the hires pass" if is_hires else ""
    steps_field = "hires_steps" if is_hires else "steps"
    strength_field = "hires_strength" if is_hires else "strength"
    steps, strength = getattr(request, steps_field), getattr(request, strength_field)
    if (skipped := skipped_steps(steps, strength, base.recipe)) == steps:
        raise InputError(
            f"A strength of {strength:g} leaves none of {steps} steps. "
            f"Raise {option(strength_field)} or {option(steps_field)}.",
            field=strength_field,
        )
    with about(steps_field):
        whole = _schedule(base, request, size, steps)
    schedule = whole.from_step(skipped, repeats_a_call=request.sampler == "pndm")

    handover = total = schedule.steps
    if (start := request.refiner_start) is not None and start < 1:
        handover = schedule.steps_before(start)
        if not 0 < handover < total:
            idle, change = ("refiner", "lower") if handover else ("base model", "higher")
            more = (
                f"a higher {option(strength_field)}" if skipped and not handover else "more steps"
            )
            raise InputError(
                f"With {total} steps and a refiner start of {start}, the {idle} gets no "
                f"step{place}. Use {more} or a {change} {option('refiner_start')}.",
                field="refiner_start",
            )

    edits = [group.edit(base, group.exports) for group in groups]
    model = base.edited(edits) if edits else base
    groups = [group.for_pass(model, size, source) for group in groups]
    options = _step_options(base, request, prompt, groups, total, handover)
    is_fast = any(step.is_forecast for step in options)
    if request.fast and total < forecast.LEAST_STEPS:
        warn(f"{option('fast')} is ignored below {forecast.LEAST_STEPS} steps{place}.", "fast")
    elif request.fast and not is_fast:
        cause = "the prompt or an add-on's scale changes at every step that it could skip"
        warn(f"{option('fast')} is ignored{place}: {cause}.", "fast")

    passes = [Pass(model, size, schedule, options[:handover], is_fast, groups, is_hires)]
    if handover < total:
        rest = _schedule(models[1], request, size, steps).from_step(skipped + handover)
        passes.append(Pass(models[1], size, rest, options[handover:], is_fast))
    return passes


def _schedule(model: Model, request: FilledRequest, size: Size, steps: int) -> Schedule:
    if (static := model.manifest.static) and size != (static.width, static.height):
        raise InputError(
            f"This export is static and generates only {static.width} x {static.height}, not "
            f"{size.width} x {size.height}. Use that size, or export without --static.",
            field="width",
        )
    recipe, convention = model.recipe, SAMPLERS[request.sampler].convention
    latents, ays_sigmas = size.divided(recipe.latents.downscale), family_of(model).ays_sigmas
    return make_schedule(recipe.training, convention, request.schedule, steps, latents, ays_sigmas)


def _step_options(
    model: Model,
    request: FilledRequest,
    prompt: str,
    groups: list[AddOnGroup],
    total: int,
    handover: int,
) -> list[StepOptions]:
    """Return the options of each step at one size. A refiner takes over at `handover`."""

    def at_each_step(text: str, name: str) -> list[str]:
        is_scheduled = family_of(model).has_prompt_syntax and request.weighting
        with about(name):
            return prompt_at_each_step(text, total) if is_scheduled else [text] * total

    negatives = at_each_step(request.negative or "", "negative")
    scales = [group.scales(total) for group in groups]
    may_forecast = request.fast and total >= forecast.LEAST_STEPS
    options: list[StepOptions] = []
    for index, text in enumerate(at_each_step(prompt, "prompt")):
        own_scales = tuple(of_group[index] for of_group in scales if index < handover)
        step = StepOptions(text, negatives[index], index / total < request.guidance_end, own_scales)
        # After any change to what a step is told, the earlier estimates are another image's.
        continues = index not in (0, handover) and step == options[-1]._replace(is_forecast=False)
        is_forecast = may_forecast and continues and forecast.is_forecast(index, total)
        options.append(step._replace(is_forecast=is_forecast))
    return options


def _check_count(count: int, *sizes: Size) -> None:
    if count > (most := MAX_TOTAL_PIXELS // max(width * height for width, height in sizes)):
        raise InputError(
            f"One request holds at most {most} images of that size. Lower {option('count')}, or "
            "use `ortdiffusion batch`.",
            field="count",
        )


def _warn_of_idle_options(plan: RunPlan) -> None:
    """Warn of each option of guidance that no pass can act on."""
    request, base = plan.request, plan.passes[0].model
    if any(takes_negative(pass_.model, request.guidance) for pass_ in plan.passes):
        return
    conditioning, neutral = base.recipe.conditioning, family_of(base).neutral_guidance
    if request.guidance > neutral and conditioning.is_distilled:
        reason = "this model is distilled to work without it"
        warn(f"{option('guidance')} has no effect: {reason}.", "guidance")
    is_built_in, reason = conditioning.has_guidance_built_in, f"guidance isn't above {neutral}"
    if is_built_in:
        reason = "this model has guidance built in"
    if is_built_in and request.guidance_end != 1:
        warn(f"{option('guidance_end')} has no effect: {reason}.", "guidance_end")
    if request.guidance_rescale:
        warn(f"{option('guidance_rescale')} has no effect: {reason}.", "guidance_rescale")
    if request.negative or plan.arrays.embeds("negative_"):
        warn(f"The negative prompt has no effect: {reason}.", "negative")
