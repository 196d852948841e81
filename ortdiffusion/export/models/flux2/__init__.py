"""FLUX.2-klein, distilled or not, in any size."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.models.family import FamilySource, transformer_layout, twin_warning
from ortdiffusion.export.models.flux2.transformer import Flux2Transformer, refuse_kv_file
from ortdiffusion.export.models.flux2.vae import Flux2VaeDecoder, Flux2VaeEncoder
from ortdiffusion.export.networks.qwen3 import Qwen3, run_qwen3
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.scheduler import SchedulerChoice
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import (
    MAX_REFERENCES,
    VAE_DECODER,
    VAE_ENCODER,
    Conditioning,
    FewStepShift,
    LatentSpace,
)
from ortdiffusion.onnxgraph.builder import BOOL, FLOAT

# Its pipeline has these lines, whatever the scheduler's config says.
_INTERCEPT, _SLOPE = 0.45666666, 0.00016927
_FEW_STEPS = FewStepShift(1.89833333, 8.73809524e-05, steps=10, many_steps=200, most_tokens=4300)
_SIZES = {7680: "4B", 12288: "9B"}  # by the width of the prompt's embeddings
_DISTILLED_OR_BASE = twin_warning(
    "the distilled FLUX.2-klein",
    "the base model",
    "gets 4 steps and no guidance",
    config="black-forest-labs/FLUX.2-klein-base-{}",
)


class _KleinLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        if denoiser.has("guidance_in.") or denoiser.has("time_guidance_embed.guidance_embedder."):
            raise ModelError(
                f"{denoiser.label} has a guidance embedding, as FLUX.2-dev does, which isn't "
                "supported. Use FLUX.2-klein."
            )
        # From counts of values, since a GGUF may be reshaped. A modulation has three squares.
        modulation = (mark.removesuffix(".weight") for mark in (self.mark, *self.other_marks))
        hidden = math.isqrt(denoiser.size_of(*modulation) // 3)
        if not (width := denoiser.size_of("txt_in", "context_embedder") // max(hidden, 1)):
            return None
        refuse_kv_file(denoiser)
        size = _SIZES.get(width, "4B")
        return replace(
            self,
            title=f"{self.title} {size}" if width in _SIZES else self.title,
            preset=self.preset if size == "4B" else f"black-forest-labs/FLUX.2-klein-{size}",
            prefixes={"text_encoder": f"text_encoders.qwen3_{4 if size == '4B' else 8}b."},
            warning=_DISTILLED_OR_BASE.format(size),
            settings={**self.settings, "joint_attention_dim": width},
        )


_LAYOUT = transformer_layout(
    Flux2Transformer,
    _KleinLayout,
    title="FLUX.2-klein",
    preset="flux2-klein",
    mark="single_stream_modulation.lin.weight",
    other_marks=("single_stream_modulation.linear.weight",),
    prefixes={},
)


class Flux2Text(Qwen3):
    """Three layers side by side. The padding's rows go on, and have seen only the prompt."""

    thinks = False
    taps = (9, 18, 27)

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.reference = replace(self.reference, run=partial(_run_without_padding, self))

    def _attention_bias(self, layers: Layers, ids: str) -> str:
        op = layers.op
        with layers.graph.scope("padding", precise=True):
            # Padding has only padding after it. A prompt may hold that token too.
            is_pad = op("Equal", ids, np.int32(self.tokenizer.pad_token_id), dtype=BOOL)
            words_left = op("CumSum", op("Cast", op("Not", is_pad), to=FLOAT), 1, reverse=1)
            hidden = op("Unsqueeze", layers.mask(op("Less", words_left, 0.5, dtype=BOOL)), [1, 2])
            return op("Add", super()._attention_bias(layers, ids), hidden)


class Flux2(FamilySource):
    name = "flux2"
    pipelines = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")
    layouts = (_LAYOUT,)
    networks: ClassVar = {"text_encoder": Flux2Text, "transformer": Flux2Transformer}
    vae: ClassVar = {VAE_DECODER: Flux2VaeDecoder, VAE_ENCODER: Flux2VaeEncoder}
    token_side = 1
    downscale = 16

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self.open_networks(source, options)
        is_distilled = bool(index.get("is_distilled"))
        self.conditioning = Conditioning(is_distilled=is_distilled, references=MAX_REFERENCES)
        self.default_steps, self.default_guidance = (4, 1.0) if is_distilled else (50, 4.0)

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        choice = super().read_scheduler(config, notes)
        if (shift := choice.training.dynamic_shift) is None:
            return choice
        own = replace(shift, intercept=_INTERCEPT, slope=_SLOPE, few_steps=_FEW_STEPS)
        return replace(choice, training=replace(choice.training, dynamic_shift=own))

    def latent_space(self, vae: Vae) -> LatentSpace:
        return LatentSpace(vae.channels, vae.downscale, [1.0], [0.0])

    def make_pipeline(self, **arguments: Any) -> Any:
        return super().make_pipeline(**arguments, is_distilled=self.conditioning.is_distilled)

    def encode_text(self, pipeline: Any, text: str) -> torch.Tensor:
        length = pipeline.tokenizer.model_max_length
        return pipeline.encode_prompt(text, device="cpu", max_sequence_length=length)[0]

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        # Even for latents the pipeline undoes the VAE's normalisation, so it gets one without any.
        neutral = {"latent_channels": self.denoiser.channels // 4, "batch_norm_eps": 1e-12}
        smallest = {"block_out_channels": [1] * 4, "norm_num_groups": 1}
        pipeline.vae = diffusers.AutoencoderKLFlux2(**neutral, **smallest)
        pipeline.vae_scale_factor //= 2  # it counts latents before they are patched
        return torch.pixel_unshuffle(super().denoise(pipeline, call), 2)


def _run_without_padding(encoder: Qwen3, module: Module, inputs: TorchTensors) -> TorchTensors:
    is_word = inputs["input_ids"] != encoder.tokenizer.pad_token_id
    mask = is_word.flip(1).cumsum(1).flip(1) > 0
    return run_qwen3(encoder.taps, module, inputs | {"attention_mask": mask})
