"""A request with the model's defaults filled in, checked against what the model can do."""

import dataclasses
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Recipe, StaticSizes
from ortdiffusion.runtime.arrays import Pace, Tensors
from ortdiffusion.runtime.request.request import Request, check_side
from ortdiffusion.runtime.request.supplied import Supplied
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS

log = logging.getLogger(__name__)

T = TypeVar("T")

_IMG2IMG_STRENGTH = 0.75
_LEAST_FAST_STEPS = 10
_FAST_GUIDANCE_END = 0.6
_FAST_OPENING = 0.1  # the share of the steps that settle the composition, and always run whole


@dataclass(frozen=True)
class Settings:
    prompt: str  # without its LoRA tags
    negative: str | None
    steps: int
    seed: int
    guidance: float
    width: int
    height: int
    sampler: str
    schedule: str | None
    guidance_end: float
    fast: bool
    clip_skip: int | None
    weighting: bool
    strength: float | None
    skipped_steps: int  # those that the picture stands in for
    supplied: Supplied = dataclasses.field(default_factory=Supplied)

    @classmethod
    def resolve(cls, request: Request, recipe: Recipe) -> "Settings":
        defaults = recipe.defaults
        sampler = request.sampler or defaults.sampler
        if recipe.training.prediction == "flow" and sampler not in FLOW_SAMPLERS:
            raise InputError(
                f"The {sampler} sampler doesn't work with a flow-matching model. "
                f"Choose from: {', '.join(FLOW_SAMPLERS)}."
            )
        convention = SAMPLERS[sampler].convention
        steps = request.steps or defaults.steps
        strength = request.strength
        if request.image is not None:
            strength = _given(strength, _IMG2IMG_STRENGTH if request.mask is None else 1.0)
        skipped_steps = _skipped_steps(steps, _given(strength, 1.0), recipe)
        fast = request.fast and steps - skipped_steps >= _LEAST_FAST_STEPS
        if request.fast and not fast:
            log.warning("--fast steps aside: below %d steps, each one counts.", _LEAST_FAST_STEPS)
        settings = cls(
            prompt=request.prompt,
            negative=request.negative,
            steps=steps,
            seed=_given(request.seed, secrets.randbits(32)),
            guidance=_given(request.guidance, defaults.guidance),
            width=request.width or defaults.width,
            height=request.height or defaults.height,
            sampler=sampler,
            schedule=request.schedule
            or convention.default_schedule(recipe.training, defaults.schedule),
            guidance_end=_given(request.guidance_end, _FAST_GUIDANCE_END if fast else 1.0),
            fast=fast,
            clip_skip=request.clip_skip,
            weighting=request.weighting,
            strength=strength,
            skipped_steps=skipped_steps,
        )
        check_side("width", settings.width, recipe.side_multiple)
        check_side("height", settings.height, recipe.side_multiple)
        return settings

    @property
    def steps_run(self) -> int:
        return self.steps - self.skipped_steps

    def pace(self, step: int, is_models_first: bool) -> Pace:
        """`step` counts from 0."""
        was_guided, guided = (n / self.steps_run < self.guidance_end for n in (step - 1, step))
        # At a change of model or of guidance, what could be reused is another image's.
        goes_on = not is_models_first and guided == was_guided
        return Pace(
            guided, may_reuse=self.fast and goes_on and step >= _FAST_OPENING * self.steps_run
        )

    def embeds(self, negative: bool, encode: Callable[[str, bool, int | None], Tensors]) -> Tensors:
        """One prompt's, as they were supplied or from the family's `encode`."""
        prompt = (self.negative or "") if negative else self.prompt
        return self.supplied.embeds(negative) or encode(prompt, self.weighting, self.clip_skip)

    @property
    def has_negative(self) -> bool:
        return bool(self.negative or self.supplied.embeds(negative=True))

    def check_static(self, static: StaticSizes | None) -> None:
        if static and (self.width, self.height) != (static.width, static.height):
            raise InputError(
                f"This export is static and draws only {static.width} x {static.height}, not "
                f"{self.width} x {self.height}. Use that size, or export without --static."
            )

    def fill(self, request: Request) -> Request:
        shared = vars(self).keys() & vars(request).keys() - {"prompt"}
        return dataclasses.replace(request, **{name: getattr(self, name) for name in shared})


def _skipped_steps(steps: int, strength: float, recipe: Recipe) -> int:
    # diffusers rounds the steps that are left up for Z-Image, and down for the others.
    is_flow = recipe.training.prediction == "flow"
    skipped = int(steps - steps * strength) if is_flow else steps - int(steps * strength)
    if skipped == steps:
        raise InputError(
            f"A strength of {strength:g} leaves none of {steps} steps. Raise --strength or --steps."
        )
    return skipped


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
