"""Stable Diffusion 1.x and 2.x, and the latent consistency models distilled from them."""

import logging
import re
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.export.models.family import Family
from ortdiffusion.export.models.stable_diffusion.files import SD_LAYOUTS, UNET_CONFIG, XL_LAYOUTS
from ortdiffusion.export.models.stable_diffusion.unet import UNet
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.scheduler import TCDScheduler
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import Conditioning, Manifest
from ortdiffusion.runtime.sampling import diffusers_configs
from ortdiffusion.runtime.sampling.diffusers_configs import (
    SD_GUIDANCE,
    SD_SIDE,
    clip_layers_removed,
)

log = logging.getLogger(__name__)


_LCM_PIPELINE = "LatentConsistencyModelPipeline"
_XL_POOLED_WIDTH = 1280


class StableDiffusion(Family):
    name = "sd"
    pipelines = (
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        _LCM_PIPELINE,
    )
    layouts = SD_LAYOUTS
    networks: ClassVar = {"text_encoder": ClipText, "unet": UNet}
    default_guidance = SD_GUIDANCE
    loader_options: ClassVar = {"safety_checker": None, "feature_extractor": None}
    vae_scale = 0.18215
    example_vae = "stabilityai/sd-vae-ft-mse"
    colour_latents: ClassVar = [
        [1.12, -0.73, -0.88, 0.46],
        [0.94, 0.46, 2.16, 1.47],
        [-0.16, -2.41, 1.02, -1.16],
        [1.43, 0.31, 0.47, -0.38],
    ]

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        encoder = ClipText(Component(source, "text_encoder"), projected=False)
        self.text_encoders = {"text_encoder": encoder}
        _correct_old_sample_size(source)
        self.denoiser = UNet(Component(source, "unet"))
        self.conditioning = Conditioning(
            guidance_embedding_width=self.denoiser.config.time_cond_proj_dim,
            clip_layers_removed=clip_layers_removed(encoder.config.num_hidden_layers),
        )
        self._is_lcm = index["_class_name"] == _LCM_PIPELINE

    @staticmethod
    def open_alone(component: Component, part: str, options: ExportOptions) -> Network:
        """Open a CLIP or a UNet, which may be SDXL's too."""
        if part != "unet":
            projected = component.class_name.endswith("WithProjection") or part == "text_encoder_2"
            return ClipText(component, projected)
        config = component.config
        ids_width = (config.get("projection_class_embeddings_input_dim") or 0) - _XL_POOLED_WIDTH
        is_refiner = ids_width == 5 * (config.get("addition_time_embed_dim") or 0)
        return UNet(component, time_id_count=5 if is_refiner else 6)

    def scheduler_config(self, stated: dict[str, Any]) -> dict[str, Any]:
        return stated if self._is_lcm else {**stated, "steps_offset": 1, "clip_sample": False}

    @staticmethod
    def stock_call(pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        if isinstance(pipeline.scheduler, diffusers.TCDScheduler):
            pipeline.scheduler = TCDScheduler.from_config(pipeline.scheduler.config)
        return call

    def make_pipeline(self, **modules: Any) -> Any:
        names = ("vae", "text_encoder", "tokenizer", "unet", "safety_checker", "feature_extractor")
        pipeline = getattr(diffusers, _LCM_PIPELINE if self._is_lcm else self.pipelines[0])
        return pipeline(**dict.fromkeys(names) | modules, requires_safety_checker=False)


def _correct_old_sample_size(source: Source) -> None:
    """Correct the half size that converters before diffusers 0.9 wrote, as its pipeline does."""
    config = source.read_json(UNET_CONFIG)
    side, version = config.get("sample_size"), str(config.get("_diffusers_version"))
    if isinstance(side, int) and side < SD_SIDE and re.match(r"0\.[0-8]\.", version):
        source.edits.setdefault(UNET_CONFIG, {})["sample_size"] = SD_SIDE
        change = f"sample_size {side}, from diffusers {version}, is corrected to {SD_SIDE}"
        source.add_alteration("unet", change)
        log.info("The UNet's %s.", change)


class StableDiffusionXL(Family):
    name = "sdxl"
    pipelines = (
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
    )
    layouts = XL_LAYOUTS
    networks: ClassVar = {"text_encoder": ClipText, "text_encoder_2": ClipText, "unet": UNet}
    open_alone = staticmethod(StableDiffusion.open_alone)
    stock_call = staticmethod(StableDiffusion.stock_call)
    default_guidance = diffusers_configs.SDXL_GUIDANCE
    loader_options: ClassVar = {"add_watermarker": False}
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
        self.text_encoders = {}
        if (index.get("text_encoder") or [None])[0]:  # the refiner has only the second
            first = ClipText(Component(source, "text_encoder"), projected=False)
            first.stop_before_last_layer()
            self.text_encoders["text_encoder"] = first
        second = ClipText(Component(source, "text_encoder_2"), projected=True)
        self.text_encoders["text_encoder_2"] = second
        if not source.read_json(UNET_CONFIG).get("sample_size"):
            source.edits.setdefault(UNET_CONFIG, {})["sample_size"] = diffusers_configs.SDXL_SIDE
        self.denoiser = UNet(Component(source, "unet"), time_id_count=5 if self.is_refiner else 6)
        self.conditioning = Conditioning(
            zero_absent_negative=bool(index.get("force_zeros_for_empty_prompt", True)),
            aesthetic_scores=diffusers_configs.AESTHETIC_SCORES if self.is_refiner else None,
            guidance_embedding_width=self.denoiser.config.time_cond_proj_dim,
        )

    def make_pipeline(self, **modules: Any) -> Any:
        names = ("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "unet")
        arguments = dict.fromkeys(names) | modules
        arguments["force_zeros_for_empty_prompt"] = self.conditioning.zero_absent_negative
        if self.is_refiner:
            return diffusers.StableDiffusionXLImg2ImgPipeline(
                **arguments, requires_aesthetics_score=True, add_watermarker=False
            )
        return diffusers.StableDiffusionXLPipeline(**arguments, add_watermarker=False)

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
