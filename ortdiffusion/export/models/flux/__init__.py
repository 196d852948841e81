"""FLUX.1 schnell, dev and Kontext."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.family import Family
from ortdiffusion.export.models.flux.text import PooledClip, T5Text
from ortdiffusion.export.models.flux.transformer import FluxTransformer
from ortdiffusion.export.models.z_image import ZImage
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.transformer import TRAINED_SIZE
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import Conditioning, Manifest

_DEV_OR_KONTEXT = (
    "Nothing in %s tells FLUX.1-dev from Kontext, so it gets dev's defaults and takes no "
    "reference. For Kontext, add --config flux-kontext."
)


class _FluxLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        first = denoiser.size_of("img_in", "x_embedder")
        last = denoiser.size_of("final_layer.linear", "proj_out")
        if not (first and last):  # such as SD 3, or a ControlNet
            return None
        if first != last:
            raise ModelError(
                f"{denoiser.label} takes a control picture's channels, as FLUX.1 Fill, Canny and "
                "Depth do, which isn't supported. Use FLUX.1 schnell, dev or Kontext."
            )
        is_guided = any(map(denoiser.has, ("guidance_in.", "time_text_embed.guidance_embedder.")))
        settings = {"_class_name": FluxTransformer.class_names[0], "guidance_embeds": is_guided}
        found = replace(self, settings=settings)
        dev = replace(found, title="FLUX.1-dev", preset="flux-dev", warning=_DEV_OR_KONTEXT)
        return dev if is_guided else found


FLUX_LAYOUT = _FluxLayout(
    title="FLUX.1-schnell",
    preset="flux-schnell",
    denoiser="transformer",
    mark="vector_in.in_layer.weight",
    other_marks=("time_text_embed.text_embedder.linear_1.weight",),
    prefixes={"text_encoder": "text_encoders.clip_l.", "text_encoder_2": "text_encoders.t5xxl."},
)


# Only the pipeline's class tells Kontext from dev.
_KONTEXT = ("FluxKontextPipeline", "FluxKontextInpaintPipeline")
_CONTROL = "Canny or Depth", "flux-dev with --image"
# Each of FLUX.1's other models, and the nearest thing that is supported.
_UNSUPPORTED = {
    "FluxFillPipeline": ("Fill", "flux-dev with --image and --mask"),
    "FluxControlPipeline": _CONTROL,
    "FluxControlImg2ImgPipeline": _CONTROL,
    "FluxControlInpaintPipeline": _CONTROL,
    "FluxPriorReduxPipeline": ("Redux", "flux-kontext with --reference"),
}


class Flux(Family):
    name = "flux"
    pipelines = (
        *("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline"),
        *_KONTEXT,
        *_UNSUPPORTED,
    )
    layouts = (FLUX_LAYOUT,)
    networks: ClassVar = {
        "text_encoder": PooledClip,
        "text_encoder_2": T5Text,
        "transformer": FluxTransformer,
    }
    is_flow = True
    size = TRAINED_SIZE
    # Z-Image has the same VAE.
    vae_scale, vae_shift = ZImage.vae_scale, ZImage.vae_shift
    embedding_names = ("prompt_embeds", "pooled_prompt_embeds")

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        if refused := _UNSUPPORTED.get(index["_class_name"]):
            title, instead = refused
            raise ModelError(
                f"{source.label} is FLUX.1 {title}, which isn't supported. Try {instead}."
            )
        self.text_encoders = {
            "text_encoder": PooledClip(Component(source, "text_encoder")),
            "text_encoder_2": T5Text(Component(source, "text_encoder_2")),
        }
        self.denoiser = transformer = FluxTransformer(Component(source, "transformer"))
        is_schnell, is_kontext = not transformer.guidance_width, index["_class_name"] in _KONTEXT
        self.conditioning = Conditioning(
            guidance_embedding_width=transformer.guidance_width,
            is_distilled=is_schnell,
            references=int(is_kontext),
        )
        guided = (28, 2.5 if is_kontext else 3.5)
        self.default_steps, self.default_guidance = (4, 0.0) if is_schnell else guided

    @staticmethod
    def open_alone(component: Component, part: str, options: ExportOptions) -> Network:
        network: Network = Flux.networks[part](component)
        return network

    def make_pipeline(self, **modules: Any) -> Any:
        # Without a reference, Kontext's own pipeline differs only in choosing another size.
        empty = dict.fromkeys(("vae", "tokenizer", "tokenizer_2", *self.networks))
        return diffusers.FluxPipeline(**empty | modules)

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        length = pipeline.tokenizer_2.model_max_length
        states, pooled, _ = pipeline.encode_prompt(prompt, device="cpu", max_sequence_length=length)
        return states, pooled

    @staticmethod
    def stock_call(pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        if type(pipeline).__name__ in _KONTEXT:  # which would scale any size to a megapixel
            call = call | {"max_area": call["width"] * call["height"]}
        length = manifest.static.sequence_length if manifest.static else T5Text.length
        return call | {"max_sequence_length": length}

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        tokens, side = super().denoise(pipeline, call), self.denoiser.patch
        rows = call["height"] // (side * pipeline.vae_scale_factor)
        return torch.pixel_shuffle(tokens.mT.unflatten(2, (rows, -1)), side).contiguous()
