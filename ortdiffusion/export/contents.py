"""What a source holds: a whole model, or one bare network. Reads configs, never weights."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, ModelError, suggestion
from ortdiffusion.export.families import FAMILIES
from ortdiffusion.export.families.family import Family
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.denoiser import Denoiser
from ortdiffusion.export.networks.network import SUPPORTED, Network
from ortdiffusion.export.networks.qwen3 import Qwen3Text
from ortdiffusion.export.networks.text_encoder import TextEncoder
from ortdiffusion.export.networks.unet import UNet
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.networks.z_transformer import CAPTION_LENGTH, TRAINED_SIZE, ZTransformer
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.scheduler import PREDICTION_TYPES, SchedulerChoice, read_scheduler
from ortdiffusion.export.sources import INDEX_FILE, NOTES_FILE, Component, Source, not_a_model
from ortdiffusion.export.vae_swap import open_vae
from ortdiffusion.manifest import Defaults, LatentSpace, Recipe
from ortdiffusion.runtime.request import Request
from ortdiffusion.runtime.scheduler_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_CLIP_CLASSES = ("CLIPModel", "CLIPTextModel", "CLIPTextModelWithProjection")
_QWEN_CLASSES = ("Qwen3ForCausalLM", "Qwen3Model")
_NOTES = ("steps", "guidance", "description", "subjects")
_CLIP_LENGTH = 77
_XL_POOLED_WIDTH = 1280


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
        lengths = (each.length for each in self.networks.values() if isinstance(each, TextEncoder))
        return min(
            lengths, default=CAPTION_LENGTH if "transformer" in self.networks else _CLIP_LENGTH
        )


def read_contents(
    source: Source, options: ExportOptions, precision: str, scratch: Path
) -> Contents:
    if INDEX_FILE not in source.files:
        return _bare_network(source, options)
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
    stated = family.scheduler_config(source.read_json(SCHEDULER_FILE))
    if options.prediction_type:
        stated |= {"prediction_type": PREDICTION_TYPES[options.prediction_type]}
    scheduler = read_scheduler(stated, family.is_flow)
    notes = _read_notes(source)
    is_inpainting = denoiser.config.in_channels != own_vae.channels
    recipe = Recipe(
        needs=[part for part in networks if part != "vae_encoder" or is_inpainting],
        is_refiner=family.is_refiner,
        side_multiple=own_vae.downscale * denoiser.patch,
        defaults=_defaults(family, scheduler, size, notes),
        conditioning=family.conditioning,
        latents=_latent_space(own_vae, family),
        training=scheduler.training,
        is_inpainting=is_inpainting,
    )
    return Contents(networks, own_vae.downscale, size, family, scheduler, recipe, notes)


def _why_it_cannot_draw(denoiser: Denoiser, vae: Vae) -> str | None:
    if (channels := denoiser.config.in_channels) not in (vae.channels, 2 * vae.channels + 1):
        return f"takes {channels} channels. Use a text-to-image or inpainting model"
    if (frames := denoiser.frames) > 1:
        return f"would take {frames} frames, and an image has one. Use one frame"
    return None


def _read_notes(source: Source) -> dict[str, Any]:
    notes = source.preset.notes if source.preset else {}
    stated = source.read_json(NOTES_FILE)
    notes = notes | {key: value for key, value in stated.items() if value is not None}
    for key in notes.keys() - _NOTES:
        log.warning("%s has the unknown key %r. %s", NOTES_FILE, key, suggestion(key, _NOTES))
    try:
        Request("", steps=notes.get("steps"), guidance=notes.get("guidance"))
        if not isinstance(notes.get("description", ""), str):
            raise InputError("description must be text.")
        subjects = notes.get("subjects", [])
        if not isinstance(subjects, list) or not all(isinstance(item, str) for item in subjects):
            raise InputError("subjects must be a list of words.")
    except InputError as error:
        raise ModelError(f"In {NOTES_FILE} of {source.label}: {error}") from error
    return notes


def _defaults(
    family: Family, scheduler: SchedulerChoice, size: tuple[int, int], notes: dict[str, Any]
) -> Defaults:
    steps, guidance = family.default_steps, family.default_guidance
    if scheduler.sampler == "lcm":
        steps, guidance = 4, 8.5 if family.conditioning.guidance_embedding_width else 1.0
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


def _bare_network(source: Source, options: ExportOptions) -> Contents:
    if "config.json" not in source.files:
        raise not_a_model(source.label)
    component = Component(source)
    kind = component.class_name
    if kind in _CLIP_CLASSES:
        parts = ["text_encoder", "text_encoder_2"]
    elif kind.startswith("Autoencoder"):
        parts = ["vae_decoder", "vae_encoder"]
    elif kind == "UNet2DConditionModel":
        parts = ["unet"]
    elif kind == "ZImageTransformer2DModel":
        parts = ["transformer"]
    elif kind in _QWEN_CLASSES:
        parts = ["text_encoder"]
    else:
        raise ModelError(
            f"{source.label} is a {kind}, which isn't supported. Use {SUPPORTED}, "
            "or a network from one of them."
        )
    part = options.only
    if part is None or part not in parts:
        flags = " or ".join(f"--only {part}" for part in parts)
        raise InputError(f"{source.label} is a bare {kind}, not a whole model. Use {flags}.")
    if options.vae:
        raise InputError(f"--vae conflicts with {source.label}, itself a VAE. Leave it out.")

    beside = source.folder.with_name(source.folder.name.replace("text_encoder", "tokenizer"))
    if kind in _QWEN_CLASSES:
        return Contents({part: Qwen3Text(component, beside)}, 8, TRAINED_SIZE)
    if part == "transformer":
        transformer = ZTransformer(component, options)
        return Contents({part: transformer}, 8, transformer.trained_size(8))
    if kind in _CLIP_CLASSES:
        projected = kind == "CLIPTextModelWithProjection" or part == "text_encoder_2"
        return Contents({part: ClipText(component, beside, projected)}, 8, (512, 512))
    if part == "unet":
        config = component.config
        ids_width = (config.get("projection_class_embeddings_input_dim") or 0) - _XL_POOLED_WIDTH
        is_refiner = ids_width == 5 * (config.get("addition_time_embed_dim") or 0)
        unet = UNet(component, time_id_count=5 if is_refiner else 6)
        return Contents({part: unet}, 8, unet.trained_size(8))
    vae = (VaeDecoder if part == "vae_decoder" else VaeEncoder)(component)
    return Contents({part: vae}, vae.downscale, vae.sample_size(1))
