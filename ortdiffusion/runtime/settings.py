"""`Settings`: how an image was made, for a program that would draw it again."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ortdiffusion.imaging.inputs import ImageLike, open_image
from ortdiffusion.interop.metadata import Metadata, read_record
from ortdiffusion.interop.records import SD_CPP, UNKNOWN_PROGRAM, Record
from ortdiffusion.interop.webui import read_parameters, stated_in
from ortdiffusion.manifest import Manifest, Recipe
from ortdiffusion.request import Request
from ortdiffusion.runtime.generation.passes import skipped_steps
from ortdiffusion.runtime.library import AddOnInfo, ModelInfo, read_manifest
from ortdiffusion.runtime.models import FAMILIES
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


@dataclass(frozen=True)
class Settings:
    """Our record of an image, or another program's. It may come from anyone."""

    _record: Record = field(repr=False)
    text: str  # the web UI's text, or "" if the image has none

    @classmethod
    def of_image(cls, image: ImageLike) -> Self:
        """Read a file or a PIL image. One that has no record raises `InputError`."""
        opened = open_image(image)
        return cls(read_record(image, opened), Metadata.of(opened).texts.get("parameters", ""))

    @classmethod
    def of_text(cls, text: str) -> Self:
        """Read the web UI's text: the prompts, and a last line such as `Steps: 20, Seed: 1`."""
        return cls(read_parameters(text), text)

    @property
    def model(self) -> str | None:
        return self._record.model

    @property
    def refiner(self) -> str | None:
        return self._record.refiner

    @property
    def files(self) -> dict[str, Any]:
        """The names of its pictures, LoRAs and add-ons, by their fields. None has been checked."""
        return dict(self._record.files)

    @property
    def stated(self) -> dict[str, str]:
        """What `text` says, under the web UI's own names."""
        return stated_in(self.text) if self.text else {}

    def replaced_exports(self, exports: Iterable[ModelInfo | AddOnInfo]) -> list[str]:
        """Return a message for each of these that has a recorded name, and another fingerprint."""
        return self._record.replaced_exports({each.name: each.fingerprint for each in exports})

    def request_for(
        self, model: ModelInfo, given: Collection[str] = ()
    ) -> tuple[Request, dict[str, Any]]:
        """Return the nearest request on this model, without `files`, and what it can't honour.

        `given` names the pictures that the caller will add, which some settings need.
        """
        request, dropped = fitted_request(self._record, read_manifest(model.folder), given)
        return request, self._record.unhonoured | dropped
