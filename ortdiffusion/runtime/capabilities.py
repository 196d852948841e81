"""A pipeline's `Capabilities`, so that a program can offer only the options that work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.manifest import VAE_ENCODER
from ortdiffusion.options import FIELDS, Feature
from ortdiffusion.request import DEFAULTS
from ortdiffusion.runtime.library.adapter_files import recent_library
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import family_of
from ortdiffusion.runtime.sampling.samplers import samplers_for
from ortdiffusion.runtime.sampling.schedules import schedules_for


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
    recipe, family = base.recipe, family_of(base)
    lacking = _lacking(models)
    return Capabilities(
        fields=tuple(name for name in DEFAULTS if name not in lacking),
        sampler=recipe.defaults.sampler,
        schedule=recipe.defaults.schedule,
        samplers=samplers_for(recipe.training),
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
    """Return the fields of `Request` that would have no effect on these models."""
    base = models[0]
    manifest, conditioning = base.manifest, base.recipe.conditioning
    family, has_encoder = family_of(base), base.has_part(VAE_ENCODER)
    is_editable = base.takes_adapters(base.denoiser)
    has: dict[Feature, bool] = {
        "any steps": not base.recipe.training.fixed_times,
        "any size": not any(model.manifest.static for model in models),
        "guidance": not conditioning.is_distilled,
        "negative pass": not conditioning.has_guidance_built_in,
        "refiner": len(models) > 1,
        "prompt syntax": family.has_prompt_syntax,
        "VAE encoder": has_encoder,
        "references": has_encoder and manifest.most_references > 0,
        "LoRAs": is_editable,
        "controlnet": is_editable and "controlnet" in family.add_ons,
        "ip-adapter": is_editable and "ip-adapter" in family.add_ons,
    }
    lacking = {name for name, row in FIELDS.items() if row.feature and not has[row.feature]}
    needs = ((name, need) for name, row in FIELDS.items() for need in row.needs)
    return lacking | {name for name, need in needs if lacking.issuperset(need.options)}


def _names(folder: Path | None) -> tuple[str, ...]:
    return () if folder is None else tuple(sorted(recent_library(folder).names, key=str.casefold))
