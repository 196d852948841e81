"""A request with its defaults filled in and its passes laid out, before any graph has run."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.interop.prompts import prompt_at_each_step
from ortdiffusion.manifest import VAE_ENCODER, Recipe
from ortdiffusion.messages import as_flag
from ortdiffusion.options import MAX_SIDE, MAX_STEPS
from ortdiffusion.request import MAX_TOTAL_PIXELS, Request, as_request, check_side
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.controls import Controls, OpenAddOn, scales_at_each_step
from ortdiffusion.runtime.generation.inputs import (
    ReferenceImages,
    Supplied,
    check_shape,
    read_references,
    with_source,
)
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.family import AddOnUse
from ortdiffusion.runtime.models.upscaler import upscaled
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.runtime.sampling import forecast
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS, Sampler
from ortdiffusion.runtime.sampling.schedules import Schedule, make_schedule
from ortdiffusion.runtime.source_image import SourceImage, scaled_to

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


HIRES_WORDING = Wording("--hires-steps", "--hires-strength", " in the hires pass")
_LANCZOS, _LATENT = RESIZERS
_SETTINGS = ("hires_strength", "hires_steps", "upscaler")
# Enlarged latents decode to a blocky blur, which takes more noise to hide.
_STRENGTH, _LATENT_STRENGTH = 0.5, 0.7


def check_hires(request: Request, models: Sequence[Model]) -> Request:
    """Return the request with its upscaler named, or for a scale of 0 without hires."""
    if request.hires == 0:
        return replace(request, hires=None, hires_strength=None, hires_steps=None, upscaler=None)
    if request.hires is None:
        if name := next((n for n in _SETTINGS if getattr(request, n) is not None), None):
            raise InputError(f"{as_flag(name)} needs a second pass. Add --hires 2.")
        return request
    if request.hires < 1:
        raise InputError(
            f"--hires {request.hires:g} would shrink the image. Give 1 or more, or 0 for one pass."
        )
    if request.mask is not None or request.outpaint is not None:
        raise InputError(
            "--hires redraws the whole image, and inpainting keeps a part of it. For more detail "
            "under a mask, use --mask-padding. To enlarge the result, give it as --image to a "
            "second run with --hires."
        )
    if static := next((each for each in models if each.manifest.static), None):
        raise InputError(
            f"--hires draws at two sizes, and {static.folder.name} is static, so it has only one. "
            "Export without --static, or draw one pass with --hires 0."
        )
    if request.upscaler != _LATENT and not vae.has_encoder(models[0]):
        raise ModelError(
            f"{models[0].folder} has no {VAE_ENCODER}, so it can't redraw an enlarged image. Use "
            "--upscaler latent, or export the model again, or pack it without --text-only."
        )
    return replace(request, upscaler=request.upscaler or _LANCZOS)


def as_img2img(request: Request, recipe: Recipe) -> Request:
    """Return the second pass's request. By default it has the first's steps, or enough for one."""
    strength = request.hires_strength
    if strength is None:
        strength = _LATENT_STRENGTH if request.upscaler == _LATENT else _STRENGTH
    steps = request.hires_steps
    if steps is None and not recipe.training.fixed_times:
        counts = range(request.steps or 1, MAX_STEPS + 1)
        steps = next((n for n in counts if skipped_steps(n, strength, recipe) < n), request.steps)
    return replace(request, steps=steps, strength=strength)


@dataclass(frozen=True)
class Enlarger:
    model: Model
    size: Size  # that it enlarges to
    is_latent: bool
    upscaler: Model | None

    @classmethod
    def of(cls, model: Model, request: Request, first: Size, open_add_on: OpenAddOn) -> "Enlarger":
        size = first.scaled(request.hires or 1, model.recipe.side_multiple)
        if max(size) > MAX_SIDE:
            most = MAX_SIDE * 100 // max(first) / 100
            raise InputError(
                f"--hires {request.hires:g} would draw {size.width} x {size.height}, and a side "
                f"can have at most {MAX_SIDE} pixels. Use --hires {most:g} or less, or a smaller "
                "--width and --height."
            )
        name = str(request.upscaler)
        upscaler = None if name in RESIZERS else open_add_on(name, "upscaler")
        return cls(model, size, name == _LATENT, upscaler)

    def image(self, image: Image.Image) -> Image.Image:
        if self.upscaler:
            image = upscaled(self.upscaler, image)
        return image.resize(self.size, Image.Resampling.LANCZOS)

    def latents(self, latents: Array) -> Array:
        """Return them resized bilinearly, as the web UI's "Latent" does."""
        patch = FAMILIES[str(self.model.manifest.family)].latent_patch
        channels, height, width = self.model.latent_shape(self.size)
        # Neighbours that share one latent are laid side by side first, or they would be mixed up.
        squares = latents.reshape(-1, patch, patch, *latents.shape[2:]).transpose(0, 3, 1, 4, 2)
        planes = squares.reshape(len(squares), latents.shape[2] * patch, -1).astype(np.float32)
        size = (width * patch, height * patch)
        resized = (Image.fromarray(each).resize(size, Image.Resampling.BILINEAR) for each in planes)
        large: Array = np.stack([np.asarray(each) for each in resized])
        squares = large.reshape(-1, height, patch, width, patch).transpose(0, 2, 4, 1, 3)
        return squares.reshape(1, channels, height, width)


_REFINER_START = 0.8
_IMG2IMG_STRENGTH, _OUTPAINT_STRENGTH = 0.75, 0.8


class Hires(NamedTuple):
    """How the images are enlarged, and the img2img that then redraws each."""

    enlarger: Enlarger
    plan: "RunPlan"


@dataclass(frozen=True)
class RunPlan:
    request: Request  # with every default filled in
    seeds: list[int]
    source: SourceImage | None
    supplied: Supplied
    passes: list[Pass]
    references: Sequence[Image.Image] = ()  # fitted
    filters: Sequence[Filter] = ()  # an image that any of them flags is withheld
    hires: Hires | None = None
    is_second: bool = False  # whether it is the plan in another's `hires`
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its exports, by name

    @property
    def size(self) -> Size:
        return self.passes[0].size

    @property
    def last(self) -> "RunPlan":
        """The plan that finishes the images."""
        return self.hires.plan if self.hires else self

    @property
    def image_size(self) -> Size:
        source = self.source
        return Size(*source.picture.size) if source and source.mask else self.last.size

    @property
    def refiner(self) -> str | None:
        """Its name, if one takes part."""
        return self.passes[-1].model.folder.name if self.passes[1:] else None


def plan_run(
    models: Sequence[Model],
    request: Request,
    prompt: str,
    supplied: Supplied,
    open_add_on: OpenAddOn,
) -> RunPlan:
    """Check all that needs no graph. `prompt` is the request's, without its LoRA tags."""
    base, *refiners = models
    recipe, request = base.recipe, check_hires(request, models)
    source = SourceImage.of(request, recipe.latents.has_alpha)
    if request.refiner_start is not None and not refiners:
        raise InputError("A refiner start needs a refiner. Add --refiner MODEL.")
    controls = Controls.of(base, _with_defaults(request, recipe, bool(refiners)), open_add_on)
    asked, references = controls.request, read_references(base, request)
    shape = source or (SourceImage(controls.picture) if controls.picture else None)
    size = _size(asked, base, shape, references, supplied)
    source = source and source.drawn_at(size)
    controls = replace(controls, source=source)
    request, passes = plan_passes(models, asked, prompt, size, controls, Wording())
    _check_supplied(supplied, request.count, size, base)
    seeds = [((request.seed or 0) + offset) % 2**64 for offset in range(request.count)]
    pictures = with_source(base, references.fitted, source, size)
    plan = RunPlan(request, seeds, source, supplied, passes, pictures)
    if request.hires:
        plan = _with_hires(plan, models, prompt, controls, open_add_on)
    _check_count(request.count, plan.image_size, plan.last.size)
    if shape and not (asked.width or asked.height):
        _warn_if_scaled_down(source or shape, "picture" if source else "control image", size, base)
    return plan


def _with_hires(
    first: RunPlan, models: Sequence[Model], prompt: str, controls: Controls, open_: OpenAddOn
) -> RunPlan:
    """Add the second plan, and fill the settings that it took into the request."""
    enlarger = Enlarger.of(models[0], first.request, first.size, open_)
    asked = as_img2img(replace(first.request, fast=controls.request.fast), models[0].recipe)
    second, passes = plan_passes(models, asked, prompt, enlarger.size, controls, HIRES_WORDING)
    supplied = replace(first.supplied, latents=None)
    plan = RunPlan(second, first.seeds, None, supplied, passes, first.references, is_second=True)
    settled = {"hires_steps": second.steps, "hires_strength": second.strength}
    request = as_request(first.request, settled | {"fast": first.request.fast or second.fast})
    return replace(first, request=request, hires=Hires(enlarger, plan))


def _with_defaults(request: Request, recipe: Recipe, has_refiner: bool) -> Request:
    """Fill the fields for which 0 is a value like any other."""
    defaults = {"seed": secrets.randbits(32), "guidance": recipe.defaults.guidance}
    if request.image is not None:
        defaults["strength"] = _default_strength(request, recipe)
    if has_refiner:
        defaults["refiner_start"] = _REFINER_START
    return as_request(request, {n: v for n, v in defaults.items() if getattr(request, n) is None})


def _default_strength(request: Request, recipe: Recipe) -> float:
    if request.mask is not None:
        return 1.0
    if request.outpaint is None:
        return _IMG2IMG_STRENGTH
    # From pure noise, a model that wasn't trained to inpaint gives the margins other colours.
    has_one_step = (request.steps or recipe.defaults.steps) == 1
    return 1.0 if recipe.is_inpainting or has_one_step else _OUTPAINT_STRENGTH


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


def _warn_if_scaled_down(picture: SourceImage, title: str, size: Size, model: Model) -> None:
    remedy = "--width chooses another size"
    if model.manifest.static:
        remedy = "An export without --static draws other sizes"
    if picture.mask and not picture.region:
        remedy += ", and --mask-padding draws only the masked region"
    picture.warn_if_scaled_down(title, size, model.recipe.side_multiple, f"{remedy}.")


def _check_count(count: int, *sizes: Size) -> None:
    if count > (most := MAX_TOTAL_PIXELS // max(width * height for width, height in sizes)):
        raise InputError(
            f"One request holds at most {most} images of that size. Lower --count, or use "
            "`ortdiffusion batch`."
        )


def _check_supplied(supplied: Supplied, count: int, size: Size, model: Model) -> None:
    if supplied.latents is not None:
        check_shape("latents", supplied.latents, [count, *model.latent_shape(size)])
    supplied.check_embeds(model.manifest.parts[model.denoiser].interface)
