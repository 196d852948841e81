"""FLUX.1 schnell, dev and Kontext."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.family import FamilySource, transformer_layout, twin_warning
from ortdiffusion.export.models.flux.text import PooledClip, T5Text
from ortdiffusion.export.models.flux.transformer import FluxTransformer
from ortdiffusion.export.networks.vae import KL_16_SCALE, KL_16_SHIFT
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Source
from ortdiffusion.manifest import Conditioning, Manifest

# Only the pipeline's class tells Kontext from dev.
_KONTEXT = ("FluxKontextPipeline", "FluxKontextInpaintPipeline")
_DEV_OR_KONTEXT = twin_warning(
    "FLUX.1-dev", "Kontext", "gets dev's defaults and takes no reference", config="flux-kontext"
)
_CONTROL = "Canny or Depth", "flux-dev with `generate --image`"
# Each of FLUX.1's other models, and the nearest thing that is supported.
_UNSUPPORTED = {
    "FluxFillPipeline": ("Fill", "flux-dev with `generate --image --mask`"),
    "FluxControlPipeline": _CONTROL,
    "FluxControlImg2ImgPipeline": _CONTROL,
    "FluxControlInpaintPipeline": _CONTROL,
    "FluxPriorReduxPipeline": ("Redux", "flux-kontext with `generate --reference`"),
}


class _FluxLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        first = denoiser.size_of("img_in", "x_embedder")
        last = denoiser.size_of("final_layer.linear", "proj_out")
        if not (first and last):  # such as SD 3, or a ControlNet
            return None
        if first != last:
            raise ModelError(
                f"{denoiser.label} takes a control image's channels, as FLUX.1 Fill, Canny and "
                "Depth do, which isn't supported. Use FLUX.1 schnell, dev or Kontext."
            )
        is_guided = any(map(denoiser.has, ("guidance_in.", "time_text_embed.guidance_embedder.")))
        found = replace(self, settings={**self.settings, "guidance_embeds": is_guided})
        dev = replace(found, title="FLUX.1-dev", preset="flux-dev", warning=_DEV_OR_KONTEXT)
        return dev if is_guided else found


_LAYOUT = transformer_layout(
    FluxTransformer,
    _FluxLayout,
    title="FLUX.1-schnell",
    preset="flux-schnell",
    mark="vector_in.in_layer.weight",
    other_marks=("time_text_embed.text_embedder.linear_1.weight",),
    prefixes={"text_encoder": "text_encoders.clip_l.", "text_encoder_2": "text_encoders.t5xxl."},
)


class Flux(FamilySource):
    name = "flux"
    # Without a reference, Kontext's own pipeline differs from the first only in the size it picks.
    pipelines = (
        *("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline"),
        *_KONTEXT,
        *_UNSUPPORTED,
    )
    layouts = (_LAYOUT,)
    networks: ClassVar = {
        "text_encoder": PooledClip,
        "text_encoder_2": T5Text,
        "transformer": FluxTransformer,
    }
    vae_scale, vae_shift = KL_16_SCALE, KL_16_SHIFT
    embedding_names = ("prompt_embeds", "pooled_prompt_embeds")
    denoiser: FluxTransformer

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        if refused := _UNSUPPORTED.get(index["_class_name"]):
            title, instead = refused
            raise ModelError(
                f"{source.label} is FLUX.1 {title}, which isn't supported. Try {instead}."
            )
        self.open_networks(source, options)
        is_schnell, is_kontext = not self.denoiser.guidance_width, index["_class_name"] in _KONTEXT
        self.conditioning = Conditioning(
            guidance_embedding_width=self.denoiser.guidance_width,
            is_distilled=is_schnell,
            references=int(is_kontext),
        )
        guided = (28, 2.5 if is_kontext else 3.5)
        self.default_steps, self.default_guidance = (4, 0.0) if is_schnell else guided

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        length = pipeline.tokenizer_2.model_max_length
        states, pooled, _ = pipeline.encode_prompt(prompt, device="cpu", max_sequence_length=length)
        return states, pooled

    @classmethod
    def stock_call(cls, pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        if type(pipeline).__name__ in _KONTEXT:  # which would scale any size to a megapixel
            call = call | {"max_area": call["width"] * call["height"]}
        return super().stock_call(pipeline, call, manifest)

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        tokens, side = super().denoise(pipeline, call), self.denoiser.patch
        rows = call["height"] // (side * pipeline.vae_scale_factor)
        return torch.pixel_shuffle(tokens.mT.unflatten(2, (rows, -1)), side).contiguous()
