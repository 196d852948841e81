"""Stable Diffusion 1.x, 2.x and XL, and the latent consistency models distilled from them."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.family import FamilySource
from ortdiffusion.export.models.stable_diffusion.unet import UNet
from ortdiffusion.export.networks import clip
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.scheduler import (
    PREDICTION_TYPES,
    SchedulerChoice,
    TCDScheduler,
    defaults_of,
)
from ortdiffusion.export.sources.single_file import DENOISER_PREFIX, Layout, vae_prefix
from ortdiffusion.export.sources.source import NOTES_FILE, Component, Source
from ortdiffusion.manifest import Conditioning, Manifest
from ortdiffusion.messages import Message, option, warn
from ortdiffusion.runtime.sampling import diffusers_configs
from ortdiffusion.runtime.sampling.diffusers_configs import (
    SCHEDULER_FILE,
    SD_SIDE,
    clip_layers_removed,
)

log = logging.getLogger(__name__)

_UNET_CONFIG = "unet/config.json"
_SD2_WIDTH = 1024
_SD2_SIDES = {"epsilon": 64, "v": 96}  # in latents
_CLIP_L, _CLIP_G = "conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."
_OPEN_CLIP = "conditioner.embedders.0.model."
_LCM_PIPELINE = "LatentConsistencyModelPipeline"
_XL_POOLED_WIDTH = 1280
_FEW_STEP_NAMES = re.compile(r"turbo|lightning|hyper.?(sd|\d)|(?<![a-z])(lcm|dmd|tcd)", re.I)


@dataclass(frozen=True)
class _SdLayout(Layout):
    """The original training code's file. It has every network, but configs vary between models."""

    marks: tuple[str, ...] = ("input_blocks.0.0.weight",)
    denoiser: str = "unet"
    # ComfyUI saves these beside a CLIP that has no use for them.
    unused: tuple[str, ...] = (
        r"^(cond_stage_model|conditioner\.embedders\.\d)\.(logit_scale|text_projection)",
    )
    is_xl: bool = False

    def locate(self, file: Checkpoint) -> Layout | None:
        if "edm_mean" in file.tensors or file.has("edm_vpred."):
            raise ModelError(
                f"{file.label} is trained with EDM, as Playground 2.5 and CosXL are, which isn't "
                "supported. Use a model with Stable Diffusion's schedule."
            )
        if (
            DENOISER_PREFIX + self.marks[0] not in file.tensors
            or file.has(f"{DENOISER_PREFIX}label_emb.0.") != self.is_xl
            or not all(map(file.has, self.prefixes.values()))
        ):
            return None
        found = replace(
            self, prefixes={"unet": DENOISER_PREFIX, **self.prefixes, "vae": vae_prefix(file)}
        )
        is_sd2 = not self.is_xl and _context_width(file) == _SD2_WIDTH
        return replace(found, title="SD 2", preset="sd21") if is_sd2 else found

    def fits(self, file: Checkpoint, configs: Source) -> bool:
        if _UNET_CONFIG not in configs.files:
            return False
        config = defaults_of("UNet2DConditionModel") | configs.read_json(_UNET_CONFIG)
        return bool(_context_width(file) == config["cross_attention_dim"])

    def complete(
        self, source: Source, file: Checkpoint, configs: Source, options: ExportOptions
    ) -> None:
        """Record where this file differs from the model that the configs came with."""
        channels = file.tensors[DENOISER_PREFIX + self.marks[0]].shape[1]
        log.info("%s is %s%s.", file.label, self.title, ", for inpainting" * (channels == 9))
        source.add_alteration("scheduler", f"taken from {configs.label}")
        if (prediction := options.prediction_type) is None:
            marked = _marked_prediction(file)
            prediction = marked or _guess_prediction(source, self, channels)
            basis = "as the file is marked" if marked else "which is a guess"
            source.add_alteration("scheduler", f"{prediction}-prediction, {basis}")
        unet: dict[str, Any] = {"in_channels": channels}
        scheduler: dict[str, Any] = {"prediction_type": PREDICTION_TYPES[prediction]}
        side = source.read_json(_UNET_CONFIG).get("sample_size")
        if self.preset == "sd21" and side in _SD2_SIDES.values():
            unet["sample_size"] = _SD2_SIDES[prediction]
        if "ztsnr" in file.tensors:  # its first step must be pure noise (Lin et al. 2023)
            log.info("It is marked ztsnr: its schedule ends at zero signal.")
            source.add_alteration(
                "scheduler", "Euler with zero terminal SNR, as the file is marked"
            )
            scheduler |= {
                "_class_name": "EulerDiscreteScheduler",
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
            }
        source.edits |= {_UNET_CONFIG: unet, SCHEDULER_FILE: scheduler}


_SD_LAYOUTS = (
    _SdLayout("SD 1.x", "sd15", {"text_encoder": "cond_stage_model.transformer."}),
    _SdLayout("SD 1.x", "sd15", {"text_encoder": _CLIP_L}),
    _SdLayout("SD 2", "sd21", {"text_encoder": "cond_stage_model.model."}),
    _SdLayout("SD 2", "sd21", {"text_encoder": _OPEN_CLIP}),
)
_XL_LAYOUTS = (
    _SdLayout("SDXL", "sdxl", {"text_encoder": _CLIP_L, "text_encoder_2": _CLIP_G}, is_xl=True),
    _SdLayout("SDXL's refiner", "sdxl-refiner", {"text_encoder_2": _OPEN_CLIP}, is_xl=True),
)


class _UNetFamily(FamilySource):
    """The base class of Stable Diffusion and SDXL."""

    is_flow = False
    size = (512, 512)

    def open_networks(self, source: Source, options: ExportOptions, absent: str = "") -> None:
        self._label = source.label
        self.text_encoders = {
            part: ClipText(Component(source, part), reads, options.hidden_states)
            for part, reads in self.clip_reads.items()
            if part != absent
        }
        self.denoiser = UNet(Component(source, "unet"), time_id_count=5 if self.is_refiner else 6)

    @classmethod
    def open_network(cls, component: Component, part: str, options: ExportOptions) -> Network:
        """Open a lone CLIP or UNet, which may be of either family."""
        if part != "unet":
            # Only SDXL has a second CLIP. Each family reads another of a first one's states.
            reads = cls.clip_reads[part] if part == "text_encoder_2" else clip.STATES
            if component.class_name.endswith("WithProjection") and part == "text_encoder":
                reads += (clip.PROJECTED,)
            return ClipText(component, reads, options.hidden_states)
        config = component.config
        ids_width = (config.get("projection_class_embeddings_input_dim") or 0) - _XL_POOLED_WIDTH
        is_refiner = ids_width == 5 * (config.get("addition_time_embed_dim") or 0)
        return UNet(component, time_id_count=5 if is_refiner else 6)

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        """Return the sampler and schedule. A few-step sampler changes the defaults too."""
        choice = super().read_scheduler(config, notes)
        if choice.is_few_step:
            is_embedded = bool(self.conditioning.guidance_embedding_width)
            defaults = diffusers_configs.lcm_steps_and_guidance(is_embedded)
            self.default_steps, self.default_guidance = defaults
        elif "steps" not in notes and _looks_distilled(self._label, config):
            warn(
                f"{self._label} looks like a few-step model, such as Turbo or Lightning, and "
                f"nothing states its steps and guidance, so it gets the usual {self.default_steps} "
                "guided steps. If it is one, use its own, as in `generate --steps 4 --guidance 1`, "
                f"or put them in a {NOTES_FILE} beside its configs."
            )
        return choice

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        embeddings: Sequence[Any] = pipeline.encode_prompt(
            prompt=prompt, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True
        )
        return embeddings

    @classmethod
    def stock_call(cls, pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        if isinstance(pipeline.scheduler, diffusers.TCDScheduler):
            pipeline.scheduler = TCDScheduler.from_config(pipeline.scheduler.config)
        return call


class StableDiffusion(_UNetFamily):
    name = "sd"
    pipelines = (
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        _LCM_PIPELINE,
    )
    layouts = _SD_LAYOUTS
    networks: ClassVar = {"text_encoder": ClipText, "unet": UNet}
    clip_reads: ClassVar = {"text_encoder": ("last_hidden_state",)}
    default_guidance = diffusers_configs.SD_GUIDANCE
    vae_scale = 0.18215
    example_vae = "stabilityai/sd-vae-ft-mse"
    colour_latents: ClassVar = [
        [1.12, -0.73, -0.88, 0.46],
        [0.94, 0.46, 2.16, 1.47],
        [-0.16, -2.41, 1.02, -1.16],
        [1.43, 0.31, 0.47, -0.38],
    ]

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        _correct_old_sample_size(source)
        self.open_networks(source, options)
        layers = self.text_encoders["text_encoder"].config.num_hidden_layers
        self.conditioning = Conditioning(
            guidance_embedding_width=self.denoiser.config.time_cond_proj_dim,
            clip_layers_removed=clip_layers_removed(layers),
        )
        self.pipeline_settings = {"requires_safety_checker": False}
        if index["_class_name"] == _LCM_PIPELINE:
            self.pipeline = _LCM_PIPELINE

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        if self.pipeline != _LCM_PIPELINE:
            config = config | {"steps_offset": 1, "clip_sample": False}
        return super().read_scheduler(config, notes)

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None}


class StableDiffusionXL(_UNetFamily):
    name = "sdxl"
    pipelines = (
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
    )
    layouts = _XL_LAYOUTS
    networks: ClassVar = {"text_encoder": ClipText, "text_encoder_2": ClipText, "unet": UNet}
    clip_reads: ClassVar = {
        "text_encoder": ("penultimate_hidden_state",),
        "text_encoder_2": ("penultimate_hidden_state", clip.PROJECTED),
    }
    default_guidance = diffusers_configs.SDXL_GUIDANCE
    vae_scale = 0.13025
    example_vae = "stabilityai/sdxl-vae"
    colour_latents: ClassVar = [
        [-1.89, -1.36, 0.8, -1.46],
        [-0.75, 1.48, 2.6, 0.36],
        [-0.09, 1.85, -1.7, 0.14],
        [0.5, 0.5, 0.68, -0.85],
    ]
    embedding_names = (
        "prompt_embeds",
        "negative_prompt_embeds",
        "pooled_prompt_embeds",
        "negative_pooled_prompt_embeds",
    )

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self.is_refiner = bool(index.get("requires_aesthetics_score"))
        if not source.read_json(_UNET_CONFIG).get("sample_size"):
            source.edits.setdefault(_UNET_CONFIG, {})["sample_size"] = diffusers_configs.SDXL_SIDE
        has_first = (index.get("text_encoder") or [None])[0]  # the refiner has only the second
        self.open_networks(source, options, absent="" if has_first else "text_encoder")
        self.conditioning = Conditioning(
            zero_absent_negative=bool(index.get("force_zeros_for_empty_prompt", True)),
            aesthetic_scores=diffusers_configs.AESTHETIC_SCORES if self.is_refiner else None,
            guidance_embedding_width=self.denoiser.config.time_cond_proj_dim,
        )
        self.pipeline_settings = {
            "force_zeros_for_empty_prompt": self.conditioning.zero_absent_negative,
            "add_watermarker": False,
        }
        if self.is_refiner:
            self.pipeline = "StableDiffusionXLImg2ImgPipeline"
            self.pipeline_settings["requires_aesthetics_score"] = True

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        return {"add_watermarker": False}

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        if not self.is_refiner:
            return super().denoise(pipeline, call)
        # The refiner's pipeline only continues from latents, so hand it the first ones.
        call = dict(call)
        sides = (call.pop(side) // pipeline.vae_scale_factor for side in ("height", "width"))
        pipeline.scheduler.set_timesteps(call["num_inference_steps"])
        noise = torch.randn(1, self.denoiser.channels, *sides, generator=call["generator"])
        latents = noise * pipeline.scheduler.init_noise_sigma
        return pipeline(**call | {"image": latents, "latents": latents, "strength": 1.0}).images


def _context_width(file: Checkpoint) -> int:
    key = next((key for key in file.tensors if key.endswith("attn2.to_k.weight")), "")
    attention = key.removesuffix("to_k.weight")
    # From counts of values, since a GGUF may be reshaped. The query's weight is square.
    outputs = math.isqrt(file.size_of(f"{attention}to_q"))
    return file.size_of(f"{attention}to_k") // max(outputs, 1)


def _marked_prediction(file: Checkpoint) -> str | None:
    marked = "v" if "v_pred" in file.tensors else file.metadata.get("modelspec.prediction_type")
    if marked not in PREDICTION_TYPES:
        return None
    log.info("It is marked as %s-prediction.", marked)
    return marked


def _guess_prediction(source: Source, layout: Layout, channels: int) -> str:
    usual = source.read_json(SCHEDULER_FILE).get("prediction_type")
    is_v = usual == PREDICTION_TYPES["v"] and channels != 9  # SD 2's inpainting is epsilon
    guess, other = ("v", "epsilon") if is_v else ("epsilon", "v")
    log.log(
        logging.WARNING if layout.preset == "sd21" else logging.INFO,
        Message(
            f"The file doesn't state its prediction type, so {guess} is a guess. If its images are "
            f"noise or blotches, export it with {option('prediction_type', other)}.",
            field="prediction_type",
        ),
    )
    return guess


def _correct_old_sample_size(source: Source) -> None:
    """Correct the half size that converters before diffusers 0.9 wrote, as its pipeline does."""
    config = source.read_json(_UNET_CONFIG)
    side, version = config.get("sample_size"), str(config.get("_diffusers_version"))
    if isinstance(side, int) and side < SD_SIDE and re.match(r"0\.[0-8]\.", version):
        source.edits.setdefault(_UNET_CONFIG, {})["sample_size"] = SD_SIDE
        change = f"sample_size {side}, from diffusers {version}, is corrected to {SD_SIDE}"
        source.add_alteration("unet", change)
        log.info("The UNet's %s.", change)


def _looks_distilled(label: str, scheduler: dict[str, Any]) -> bool:
    """Return True if a model's name or spacing hints at few steps, which no config states."""
    is_trailing = scheduler.get("timestep_spacing") == "trailing"
    # Models with zero terminal SNR need that spacing too, at any number of steps.
    is_distilled = is_trailing and not scheduler.get("rescale_betas_zero_snr")
    return is_distilled or bool(_FEW_STEP_NAMES.search(label))
