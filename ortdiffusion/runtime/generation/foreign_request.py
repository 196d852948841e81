"""Fitting another program's settings to the model that is to draw them."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ortdiffusion.manifest import Manifest, Recipe
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.generation.passes import skipped_steps
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.results.foreign.translation import SD_CPP, UNKNOWN_PROGRAM
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS
from ortdiffusion.runtime.sampling.schedules import schedules_for


def fitted_request(
    record: Record, manifest: Manifest, given: Collection[str] = ()
) -> tuple[Request, dict[str, Any]]:
    """Return the request that comes nearest on this model, and the fields that it had to drop.

    `given` names the fields that the caller adds, such as the pictures that some settings need.
    """
    request, recipe = record.request, manifest.recipe
    if record.is_exact or recipe is None:
        return request, {}
    family = FAMILIES[str(manifest.family)]
    changes: dict[str, Any] = {}
    for name in ("width", "height"):
        if (side := getattr(request, name)) and side % recipe.side_multiple:
            changes[name] = max(side - side % recipe.side_multiple, recipe.side_multiple)
    if recipe.training.prediction == "flow":
        if request.schedule == "linspace":  # even steps, as its own are
            request = replace(request, schedule=None)
        schedules = schedules_for(recipe.training)
        for name, known in (("sampler", FLOW_SAMPLERS), ("schedule", schedules)):
            if getattr(request, name) not in (None, *known):
                changes[name] = None
    if not family.has_prompt_syntax:  # and so no CLIP, for which other programs ignore the skip
        negative = request.negative and _unescaped(request.negative)
        request = replace(request, prompt=_unescaped(request.prompt), negative=negative)
        request = replace(request, clip_skip=None)
    dropped = {name: getattr(request, name) for name in changes}
    for name, needs in _pictures_needed(request, given).items():
        if (value := getattr(request, name)) is not None and (
            lacking := [n for n in needs if n not in given]
        ):
            changes[name] = None
            dropped[name] = f"{value} (needs {' and '.join(f'--{n}' for n in lacking)})"
    if steps := request.hires_steps:
        changes["hires_steps"] = _hires_steps(steps, request.hires_strength or 1, recipe)
    if record.program != "ortdiffusion":
        changes["guidance"], lost = _guidance(record, recipe, family.neutral_guidance)
        dropped |= lost
    return replace(request, **changes), dropped


def _pictures_needed(request: Request, given: Collection[str]) -> dict[str, tuple[str, ...]]:
    masked = ("image",) if request.outpaint or "outpaint" in given else ("image", "mask")
    return {
        "strength": ("image",),
        "outpaint": ("image",),
        "mask_blur": masked,
        "mask_padding": masked,
    }


def _hires_steps(steps: int, strength: float, recipe: Recipe) -> int | None:
    """Return the steps of which as many run on this model as the record counts on."""
    if recipe.training.fixed_times:
        return None
    run = int(steps * strength)
    return next(
        (n for n in range(steps, 0, -1) if n - skipped_steps(n, strength, recipe) <= run), 1
    )


def _guidance(record: Record, recipe: Recipe, neutral: int) -> tuple[float | None, dict[str, Any]]:
    """Return our one guidance for another program's two kinds, and those that can't be had."""
    cfg, embedded, conditioning = (
        record.request.guidance,
        record.embedded_guidance,
        recipe.conditioning,
    )
    lost_cfg = {} if cfg in (None, 1) else {"CFG scale": cfg}
    is_flow = recipe.training.prediction == "flow"  # an LCM's input does take the CFG scale
    if is_flow and conditioning.guidance_embedding_width is not None:
        # One scale without a program's name is diffusers', which means what ours does.
        return (cfg, {}) if record.program == UNKNOWN_PROGRAM else (embedded, lost_cfg)
    is_idle = embedded is None or record.program == SD_CPP  # which states it for every model
    lost = {} if is_idle else {"embedded guidance": embedded}
    if conditioning.is_distilled:
        return None, lost | lost_cfg
    # In other programs, guidance is off at 1 for every model.
    return max(cfg - 1, 0) if cfg and not neutral else cfg, lost


def _unescaped(prompt: str) -> str:
    return re.sub(r"\\([][()])", r"\1", prompt)
