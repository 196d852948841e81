"""What a source holds. Reads configs, never weights."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.families import FAMILIES
from ortdiffusion.export.families.family import Family
from ortdiffusion.export.families.notes import read_notes, warn_if_few_step
from ortdiffusion.export.families.vae_swap import open_vae
from ortdiffusion.export.networks.denoiser import Denoiser
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.scheduler import PREDICTION_TYPES, SchedulerChoice, read_scheduler
from ortdiffusion.export.sources.source import INDEX_FILE, Component, Source
from ortdiffusion.manifest import Defaults, LatentSpace, Recipe
from ortdiffusion.runtime.sampling import diffusers_defaults
from ortdiffusion.runtime.sampling.scheduler_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)


@dataclass
class Contents:
    networks: dict[str, Network]
    downscale: int
    size: tuple[int, int]  # the width and height it was trained at
    # The rest is for whole models.
    family: Family | None = None
    scheduler: SchedulerChoice | None = None
    recipe: Recipe | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def denoiser(self) -> Denoiser | None:
        return next((each for each in self.networks.values() if isinstance(each, Denoiser)), None)

    @property
    def side_multiple(self) -> int:
        return self.downscale * (self.denoiser.patch if self.denoiser else 1)

    @property
    def sequence_length(self) -> int:
        """The default for a static export."""
        return min(filter(None, (each.usual_tokens for each in self.networks.values())), default=77)


def read_contents(
    source: Source, options: ExportOptions, precision: str, scratch: Path
) -> Contents:
    index = source.read_json(INDEX_FILE)
    pipeline = str(index.get("_class_name"))
    if pipeline not in FAMILIES:
        raise ModelError(f"{source.label} is a {pipeline}, which isn't supported. Use {SUPPORTED}.")
    family = FAMILIES[pipeline](source, index, options)
    own_vae = VaeDecoder(Component(source, "vae"))
    vae = own_vae.component
    wants_vae = options.only is None or options.only.startswith("vae")
    preset_vae = source.preset.fp16_vae if source.preset and precision == "fp16" else None
    if wants_vae and (name := options.vae or preset_vae):
        log.info("VAE: %s", name)
        vae = open_vae(name, own_vae, family, scratch, options.offline)
    denoiser = family.denoiser
    networks: dict[str, Network] = {**family.text_encoders, denoiser.part: denoiser}
    networks |= {"vae_decoder": VaeDecoder(vae), "vae_encoder": VaeEncoder(vae)}
    if options.only and options.only not in networks:
        raise InputError(f"{source.label} has no {options.only}. It has: {', '.join(networks)}.")

    options.check_all_apply(networks, f"on a model of the {family.name} family")

    size = denoiser.trained_size(own_vae.downscale)
    if reason := _why_it_cannot_draw(denoiser, own_vae):
        if options.only is None:
            raise ModelError(
                f"The {denoiser.part} of {source.label} {reason}, or export one graph with --only."
            )
        return Contents({options.only: networks[options.only]}, own_vae.downscale, size)
    stated = family.scheduler_config(_scheduler_config(source, index))
    if options.prediction_type:
        stated |= {"prediction_type": PREDICTION_TYPES[options.prediction_type]}
        source.note("scheduler", f"{options.prediction_type}-prediction, by --prediction-type")
    scheduler = read_scheduler(stated, family.is_flow)
    notes = read_notes(source)
    if not family.is_flow and scheduler.sampler != "lcm":
        warn_if_few_step(source.label, stated, notes, family.default_steps)
    is_inpainting = denoiser.config.in_channels != own_vae.channels
    contents = Contents(networks, own_vae.downscale, size, family, scheduler, notes=notes)
    contents.recipe = Recipe(
        needs=[part for part in networks if part != "vae_encoder" or is_inpainting],
        is_refiner=family.is_refiner,
        side_multiple=contents.side_multiple,
        defaults=_defaults(family, scheduler, size, notes),
        conditioning=family.conditioning,
        latents=_latent_space(own_vae, family),
        training=scheduler.training,
        is_inpainting=is_inpainting,
    )
    return contents


def _scheduler_config(source: Source, index: dict[str, Any]) -> dict[str, Any]:
    entry = index.get("scheduler")
    listed = entry[-1] if isinstance(entry, list) and entry else None
    config = {"_class_name": listed, **source.read_json(SCHEDULER_FILE)}
    if listed not in (None, config["_class_name"]) and not source.single_file:
        change = f"{config['_class_name']}, as its config says, where {INDEX_FILE} has {listed}"
        source.note("scheduler", change)
    return config


def _why_it_cannot_draw(denoiser: Denoiser, vae: Vae) -> str | None:
    if (channels := denoiser.config.in_channels) not in (vae.channels, 2 * vae.channels + 1):
        return f"takes {channels} channels. Use a text-to-image or inpainting model"
    if (frames := denoiser.frames) > 1:
        return f"would take {frames} frames, and an image has one. Use one frame"
    return None


def _defaults(
    family: Family, scheduler: SchedulerChoice, size: tuple[int, int], notes: dict[str, Any]
) -> Defaults:
    steps, guidance = family.default_steps, family.default_guidance
    if scheduler.sampler == "lcm":
        is_embedded = bool(family.conditioning.guidance_embedding_width)
        steps, guidance = diffusers_defaults.lcm_steps_and_guidance(is_embedded)
    return Defaults(
        *size,
        steps=notes.get("steps", steps),
        guidance=float(notes.get("guidance", guidance)),
        sampler=scheduler.sampler,
        schedule=scheduler.curve,
    )


def _latent_space(vae: Vae, family: Family) -> LatentSpace:
    if vae.is_tiny:  # it doesn't state the scale, which a swapped-in VAE would need
        return LatentSpace(vae.channels, vae.downscale, [family.vae_scale], [family.vae_shift])
    return LatentSpace.of_vae(vae.skeleton.config, vae.channels, vae.downscale)
