"""Fitting another program's settings to the model that is to draw them."""

import re
from dataclasses import replace
from typing import Any

from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS
from ortdiffusion.runtime.sampling.schedules import FLOW_SCHEDULES


def fitted_request(record: Record, manifest: Manifest) -> tuple[Request, dict[str, Any]]:
    """Return the request that comes nearest on this model, and the fields that it had to drop."""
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
        for name, known in (("sampler", FLOW_SAMPLERS), ("schedule", FLOW_SCHEDULES)):
            if getattr(request, name) not in (None, *known):
                changes[name] = None
    if not family.has_prompt_syntax:  # and so no CLIP, for which other programs ignore the skip
        negative = request.negative and _unescaped(request.negative)
        request = replace(request, prompt=_unescaped(request.prompt), negative=negative)
        request = replace(request, clip_skip=None)
    if request.guidance and not family.neutral_guidance and record.program != "ortdiffusion":
        # In other programs, guidance is off at 1 for every model.
        request = replace(request, guidance=max(request.guidance - 1, 0))
    return replace(request, **changes), {name: getattr(request, name) for name in changes}


def _unescaped(prompt: str) -> str:
    return re.sub(r"\\([][()])", r"\1", prompt)
