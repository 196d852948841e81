"""What a pipeline can be asked for, so that a program can offer only that."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.library.adapter_files import recent_library
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS
from ortdiffusion.runtime.sampling.schedules import schedules_for

_FIELDS = [field.name for field in dataclasses.fields(Request)]


@dataclass(frozen=True)
class Capabilities:
    fields: tuple[str, ...]  # those of `Request` that have an effect
    sampler: str  # the default
    schedule: str | None  # the default, or None if that depends on the sampler
    samplers: tuple[str, ...]
    schedules: tuple[str, ...]
    side_multiple: int  # of the width and the height
    neutral_guidance: int  # the guidance that turns it off
    is_inpainting: bool  # whether it was trained to inpaint
    refiner: str | None
    description: str
    subjects: tuple[str, ...]  # of a model that knows only a few
    # The names that a prompt can use. Some may be for other models.
    loras: tuple[str, ...]
    embeddings: tuple[str, ...]


def capabilities_of(
    models: Sequence[Model], lora_folder: Path | None, embedding_folder: Path | None
) -> Capabilities:
    base, *refiners = models
    recipe, family = base.recipe, FAMILIES[str(base.manifest.family)]
    lacking = _lacking(models)
    is_flow = recipe.training.prediction == "flow"
    return Capabilities(
        fields=tuple(name for name in _FIELDS if name not in lacking),
        sampler=recipe.defaults.sampler,
        schedule=recipe.defaults.schedule,
        samplers=tuple(FLOW_SAMPLERS if is_flow else SAMPLERS),
        schedules=schedules_for(recipe.training),
        side_multiple=recipe.side_multiple,
        neutral_guidance=family.neutral_guidance,
        is_inpainting=recipe.is_inpainting,
        refiner=refiners[0].folder.name if refiners else None,
        description=base.manifest.description,
        subjects=tuple(base.manifest.subjects),
        loras=_names(None if "lora" in lacking else lora_folder),
        embeddings=_names(None if "embedding" in lacking else embedding_folder),
    )


def _lacking(models: Sequence[Model]) -> set[str]:
    base = models[0]
    manifest, conditioning = base.manifest, base.recipe.conditioning
    family, has_encoder = FAMILIES[str(manifest.family)], vae.has_encoder(base)
    is_editable = base.takes_adapters(base.denoiser)
    has_one_size = any(each.manifest.static for each in models)
    has_own_steps = bool(base.recipe.training.fixed_times)
    needs = {
        "steps hires_steps": not has_own_steps,
        "guidance": not conditioning.is_distilled,
        "negative guidance_end guidance_rescale": not conditioning.has_guidance_built_in,
        "width height hires hires_strength hires_steps upscaler": not has_one_size,
        "refiner_start": len(models) > 1,
        "clip_skip weighting embedding": family.has_prompt_syntax,
        "image mask strength mask_blur mask_padding outpaint": has_encoder,
        "reference": has_encoder and manifest.most_references,
        "lora": is_editable,
        "controlnet control_image control_mode control_prep control_start control_end": (
            is_editable and "controlnet" in family.add_ons
        ),
        "ip_adapter ip_image": is_editable and "ip-adapter" in family.add_ons,
    }
    return {name for names, is_met in needs.items() if not is_met for name in names.split()}


def _names(folder: Path | None) -> tuple[str, ...]:
    return () if folder is None else tuple(sorted(recent_library(folder).names, key=str.casefold))
