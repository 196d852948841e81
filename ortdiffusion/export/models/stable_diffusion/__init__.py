"""Stable Diffusion 1.x, 2.x and XL, and the latent consistency models distilled from them."""

import logging
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.export.models.family import FamilySource
from ortdiffusion.export.models.stable_diffusion.files import SD_LAYOUTS, UNET_CONFIG, XL_LAYOUTS
from ortdiffusion.export.models.stable_diffusion.unet import UNet
from ortdiffusion.export.networks import clip
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.scheduler import SchedulerChoice, TCDScheduler
from ortdiffusion.export.sources.source import NOTES_FILE, Component, Source
from ortdiffusion.manifest import Conditioning, Manifest
from ortdiffusion.messages import warn
from ortdiffusion.runtime.sampling import diffusers_configs
from ortdiffusion.runtime.sampling.diffusers_configs import (
    SD_GUIDANCE,
    SD_SIDE,
    clip_layers_removed,
    lcm_steps_and_guidance,
)

log = logging.getLogger(__name__)

_LCM_PIPELINE = "LatentConsistencyModelPipeline"
_XL_POOLED_WIDTH = 1280
_FEW_STEP_NAMES = re.compile(r"turbo|lightning|hyper.?(sd|\d)|(?<![a-z])(lcm|dmd|tcd)", re.I)


class _UNetFamily(FamilySource):
    """What Stable Diffusion and SDXL have in common."""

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
            self.default_steps, self.default_guidance = lcm_steps_and_guidance(is_embedded)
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
    layouts = SD_LAYOUTS
    networks: ClassVar = {"text_encoder": ClipText, "unet": UNet}
    clip_reads: ClassVar = {"text_encoder": ("last_hidden_state",)}
    default_guidance = SD_GUIDANCE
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
        if index["_class_name"] == _LCM_PIPELINE:
            self.pipeline = _LCM_PIPELINE

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        if self.pipeline != _LCM_PIPELINE:
            config = config | {"steps_offset": 1, "clip_sample": False}
        return super().read_scheduler(config, notes)

    def make_pipeline(self, **arguments: Any) -> Any:
        return super().make_pipeline(**arguments, requires_safety_checker=False)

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
    layouts = XL_LAYOUTS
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
        if self.is_refiner:
            self.pipeline = "StableDiffusionXLImg2ImgPipeline"
        if not source.read_json(UNET_CONFIG).get("sample_size"):
            source.edits.setdefault(UNET_CONFIG, {})["sample_size"] = diffusers_configs.SDXL_SIDE
        has_first = (index.get("text_encoder") or [None])[0]  # the refiner has only the second
        self.open_networks(source, options, absent="" if has_first else "text_encoder")
        self.conditioning = Conditioning(
            zero_absent_negative=bool(index.get("force_zeros_for_empty_prompt", True)),
            aesthetic_scores=diffusers_configs.AESTHETIC_SCORES if self.is_refiner else None,
            guidance_embedding_width=self.denoiser.config.time_cond_proj_dim,
        )

    def make_pipeline(self, **arguments: Any) -> Any:
        arguments["force_zeros_for_empty_prompt"] = self.conditioning.zero_absent_negative
        if self.is_refiner:
            arguments["requires_aesthetics_score"] = True
        return super().make_pipeline(**arguments, add_watermarker=False)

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


def _correct_old_sample_size(source: Source) -> None:
    """Correct the half size that converters before diffusers 0.9 wrote, as its pipeline does."""
    config = source.read_json(UNET_CONFIG)
    side, version = config.get("sample_size"), str(config.get("_diffusers_version"))
    if isinstance(side, int) and side < SD_SIDE and re.match(r"0\.[0-8]\.", version):
        source.edits.setdefault(UNET_CONFIG, {})["sample_size"] = SD_SIDE
        change = f"sample_size {side}, from diffusers {version}, is corrected to {SD_SIDE}"
        source.add_alteration("unet", change)
        log.info("The UNet's %s.", change)


def _looks_distilled(label: str, scheduler: dict[str, Any]) -> bool:
    """Return True if a model's name or spacing hints at few steps, which no config states."""
    is_trailing = scheduler.get("timestep_spacing") == "trailing"
    # Models with zero terminal SNR need that spacing too, at any number of steps.
    is_distilled = is_trailing and not scheduler.get("rescale_betas_zero_snr")
    return is_distilled or bool(_FEW_STEP_NAMES.search(label))
