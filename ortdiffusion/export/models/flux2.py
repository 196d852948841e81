"""FLUX.2-klein, distilled or not, in any size: its networks and its files."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.models.family import FamilySource, twin_warning
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.qwen3 import Qwen3, run_qwen3
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.transformer import (
    Modulations,
    TwoStreamTransformer,
    cut_modulations,
    embed_time,
    placed,
)
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.presets import KLEIN_9B_LICENCE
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
from ortdiffusion.runtime.models.flux2 import FLUX2_NAMING, is_klein_kv

# The keys of a file's metadata that name its model. Others may hold a whole workflow.
_NAMING_KEY = re.compile(r"(architecture|base_model|finetune|name|title|version)$")
_PATCH = 2  # the side of the VAE's patches
_STATISTICS = ("running_mean", "running_var")
# diffusers' pipeline has these lines, whatever the scheduler's config says.
_INTERCEPT, _SLOPE = 0.45666666, 0.00016927
_FEW_STEPS = FewStepShift(1.89833333, 8.73809524e-05, steps=10, many_steps=200, most_tokens=4300)
_SIZES = {7680: "4B", 12288: "9B"}  # by the width of the prompt's embeddings
_DISTILLED_OR_BASE = twin_warning(
    "the distilled FLUX.2-klein",
    "the base model",
    "gets 4 steps and no guidance",
    config="black-forest-labs/FLUX.2-klein-base-{}",
)


class Flux2Text(Qwen3):
    """Three of Qwen3's layers, side by side. The padding's rows stay, and see only the prompt."""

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


class Flux2Transformer(TwoStreamTransformer):
    """FLUX.2's transformer. Blocks of a kind share one modulation, and no layer has a bias."""

    class_names = ("Flux2Transformer2DModel",)
    free_keys = (
        "attention_head_dim axes_dims_rope eps guidance_embeds in_channels joint_attention_dim "
        "mlp_ratio num_attention_heads num_layers num_single_layers out_channels rope_theta "
        "timestep_guidance_channels"
    )
    naming = FLUX2_NAMING
    text_axis = 3

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        _refuse_kv(component.source.label, *_names_of(component))
        self.weights.check_fine_tune = _refuse_kv_file
        if _SIZES.get(self.config.joint_attention_dim) == "9B":
            self.licence = KLEIN_9B_LICENCE

    def make_skeleton(self) -> Module:
        if self.component.config.get("guidance_embeds", True):
            raise self.unsupported("a guidance embedding, as FLUX.2-dev does")
        return super().make_skeleton()

    def modulations(self, layers: Layers, sizes: Sizes) -> Modulations:
        model = self.skeleton
        embedder = model.time_guidance_embed.timestep_embedder
        # In fp32, since their rounding errors would be the same in every block.
        with layers.graph.scope("modulation", precise=True):
            time = embed_time(layers, embedder, "timestep", self.config.timestep_guidance_channels)
            time = layers.activation("silu", time)
            image, text, single, final = (
                cut_modulations(layers, module.linear, time)
                for module in (
                    model.double_stream_modulation_img,
                    model.double_stream_modulation_txt,
                    model.single_stream_modulation,
                    model.norm_out,
                )
            )
        by_norm = {model.norm_out: final}
        for block in model.transformer_blocks:
            by_norm |= {block.norm1: image, block.norm1_context: text}
        by_norm |= {block.norm: single for block in model.single_transformer_blocks}
        return by_norm.__getitem__

    def feed_forward(self, layers: Layers, module: Module, x: str) -> str:
        halves = [module.linear_out.in_features] * 2
        gate, values = layers.split_linear(module.linear_in, x, halves)
        return layers.linear(module.linear_out, _swiglu(layers, gate, values))

    def attend_and_feed(self, layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
        module = block.attn
        widths = [module.inner_dim] * 3 + [module.mlp_hidden_dim] * 2
        query, key, value, gate, values = layers.split_linear(module.to_qkv_mlp_proj, x, widths)
        query = placed(layers, module, query, module.norm_q, rotate)
        key = placed(layers, module, key, module.norm_k, rotate)
        mixed = self.attend(layers, module, query, key, value)
        both = layers.graph.join(mixed, _swiglu(layers, gate, values), axis=2, rank=3)
        return layers.linear(module.to_out, both)


def _statistics(vae: Module) -> tuple[torch.Tensor, torch.Tensor]:
    mean, variance = (getattr(vae.bn, name)[:, None, None] for name in _STATISTICS)
    return mean, (variance + vae.config.batch_norm_eps).sqrt()


def _run_decoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    mean, deviation = _statistics(module)
    latents = torch.pixel_shuffle(inputs["latent_sample"] * deviation + mean, _PATCH)
    return {"sample": module.decode(latents).sample}


def _run_encoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    mean, deviation = _statistics(module)
    patches = torch.pixel_unshuffle(module.encode(inputs["sample"]).latent_dist.mean, _PATCH)
    return {"latent_sample": (patches - mean) / deviation}


class Flux2Vae(Vae):
    """A VAE whose graphs work on the denoiser's latents: in patches, and normalised.

    The statistics are weights and not config, so they belong in the graphs.
    """

    class_names = ("AutoencoderKLFlux2",)
    unused_tensors = (*Vae.unused_tensors, r"^bn\.num_batches_tracked$")
    free_keys = f"{Vae.free_keys} batch_norm_eps batch_norm_momentum"
    file_mark = r"^bn\."
    has_decoder_widths = True
    probe_side = Vae.probe_side // _PATCH
    odd_sizes = Sizes(batch=3, latent_height=9, latent_width=5)

    def latent_shape(self) -> tuple[int, int]:
        channels, downscale = super().latent_shape()
        return channels * _PATCH**2, downscale * _PATCH

    def make_skeleton(self) -> Module:
        vae = super().make_skeleton()
        for name in _STATISTICS:  # as parameters, they are read and accounted for like the rest
            setattr(vae.bn, name, torch.nn.Parameter(getattr(vae.bn, name)))
        return vae

    def other_names(self, name: str) -> list[Alias]:
        # Black Forest Labs' code has these inside the two halves.
        inside = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
        return [*super().other_names(name), Alias(inside.get(name.split(".")[0], "") + name)]

    def statistics(self, layers: Layers) -> tuple[str, str]:
        """Return the mean and the deviation of each channel of the patches."""
        mean, variance = (layers.parameter(self.skeleton.bn, name, 2) for name in _STATISTICS)
        return mean, layers.op("Sqrt", layers.op("Add", variance, self.config.batch_norm_eps))


class Flux2VaeDecoder(Flux2Vae, VaeDecoder):
    reference = replace(VaeDecoder.reference, run=_run_decoder)

    def decode(self, layers: Layers, x: str) -> str:
        with layers.inside(self.skeleton.bn, precise=True):
            mean, deviation = self.statistics(layers)
            x = layers.op("Add", layers.op("Mul", x, deviation), mean)
            x = layers.op("DepthToSpace", x, blocksize=_PATCH, mode="CRD")
        return super().decode(layers, x)


class Flux2VaeEncoder(Flux2Vae, VaeEncoder):
    """The encoder gives only the mean, since no pipeline of FLUX.2 samples."""

    reference = replace(VaeEncoder.reference, run=_run_encoder)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        op, unpatched = layers.op, self.config.latent_channels
        x = self.encode(layers, layers.graph.input("sample", sizes.pixels(3, self.downscale)))
        with layers.inside(self.skeleton.bn, precise=True):
            x = op("SpaceToDepth", op("Slice", x, [0], [unpatched], [1]), blocksize=_PATCH)
            by_channel = np.arange(self.channels).reshape(-1, unpatched).T.ravel()
            mean, deviation = self.statistics(layers)
            x = op("Div", op("Sub", op("Gather", x, by_channel, axis=1), mean), deviation)
        layers.graph.output("latent_sample", x, sizes.latents(self.channels))


class _KleinLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        if denoiser.has("guidance_in.") or denoiser.has("time_guidance_embed.guidance_embedder."):
            raise ModelError(
                f"{denoiser.label} has a guidance embedding, as FLUX.2-dev does, which isn't "
                "supported. Use FLUX.2-klein."
            )
        # From counts of values, since a GGUF may be reshaped. A modulation has three squares.
        modulation = (mark.removesuffix(".weight") for mark in self.marks)
        hidden = math.isqrt(denoiser.size_of(*modulation) // 3)
        if not (width := denoiser.size_of("txt_in", "context_embedder") // max(hidden, 1)):
            return None
        _refuse_kv_file(denoiser)
        size = _SIZES.get(width, "4B")
        return replace(
            self,
            title=f"{self.title} {size}" if width in _SIZES else self.title,
            preset=self.preset if size == "4B" else f"black-forest-labs/FLUX.2-klein-{size}",
            prefixes={"text_encoder": f"text_encoders.qwen3_{4 if size == '4B' else 8}b."},
            warning=_DISTILLED_OR_BASE.format(size),
            settings={**self.settings, "joint_attention_dim": width},
        )


_LAYOUT = _KleinLayout(
    title="FLUX.2-klein",
    denoiser="transformer",
    preset="flux2-klein",
    marks=("single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight"),
    settings={"_class_name": Flux2Transformer.class_names[0]},
    prefixes={},
)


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
        self.pipeline_settings = {"is_distilled": is_distilled}
        self.default_steps, self.default_guidance = (4, 1.0) if is_distilled else (50, 4.0)

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        choice = super().read_scheduler(config, notes)
        if (shift := choice.training.dynamic_shift) is None:
            return choice
        own = replace(shift, intercept=_INTERCEPT, slope=_SLOPE, few_steps=_FEW_STEPS)
        return replace(choice, training=replace(choice.training, dynamic_shift=own))

    def latent_space(self, vae: Vae) -> LatentSpace:
        return LatentSpace(vae.channels, vae.downscale, [1.0], [0.0])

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


def _refuse_kv_file(file: Checkpoint) -> None:
    """Raise if the file's name, folder or metadata says that it is klein's KV version."""
    names = (value for key, value in file.metadata.items() if _NAMING_KEY.search(key))
    _refuse_kv(file.label, file.label, *names, *_klein_folders(file.path))


def _names_of(component: Component) -> list[str]:
    """Return all that names a model before its weights are downloaded, with any `config`."""
    source = component.source
    configs = source.base or source
    origin = str(component.config.get("_name_or_path", "")).replace("\\", "/")
    folders = (*_klein_folders(configs.folder), *_klein_folders(Path(origin)))
    return [source.label, configs.label, configs.prefix, *folders]


def _klein_folders(path: Path | None) -> list[str]:
    """Return the parts of a path that are named after klein, as those of the hub's cache are."""
    return [part for part in (path.parts if path else ()) if "klein" in part.lower()]


def _refuse_kv(label: str, *names: str) -> None:
    # It has the tensors and the configs of the plain 9B, and would misread every reference.
    if name := next(filter(is_klein_kv, names), None):
        raise ModelError(
            f"{label} is FLUX.2-klein's KV version, by the name {name[:100]!r}. Its attention for "
            "references isn't supported. Use black-forest-labs/FLUX.2-klein-9B, or if this is "
            "that model, take KV out of the name."
        )


def _swiglu(layers: Layers, gate: str, values: str) -> str:
    return layers.op("Mul", layers.activation("silu", gate), values)


def _run_without_padding(encoder: Qwen3, module: Module, inputs: TorchTensors) -> TorchTensors:
    is_word = inputs["input_ids"] != encoder.tokenizer.pad_token_id
    mask = is_word.flip(1).cumsum(1).flip(1) > 0
    return run_qwen3(encoder.taps, module, inputs | {"attention_mask": mask})
