"""FLUX.1 schnell, dev and Kontext: their encoders, their transformer and their files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gguf
import numpy as np
import torch
import transformers

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.models.family import FamilySource, twin_warning
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.text_encoder import LanguageModel, TextEncoder, llama_cpp_aliases
from ortdiffusion.export.networks.transformer import (
    Modulations,
    TwoStreamTransformer,
    cut_modulations,
    embed_time,
    project_heads,
)
from ortdiffusion.export.networks.vae import KL_16_SCALE, KL_16_SHIFT
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.methods import (
    LARGE_DENOISER,
    LARGE_ENCODER,
    WEIGHT_ONLY,
    in_blocks,
)
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.presets import FLUX_DEV_LICENCE
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import Conditioning, Manifest, Tokenization
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.builder import FLOAT, INT32
from ortdiffusion.runtime.models.flux import FLUX_NAMING

_LEAST_LENGTH = 3  # of T5's tokens, that a manifest may state
# In T5, the errors of hundreds of equal padding tokens add up. int8 activations or int4 weights
# would leave little of a short prompt.
_T5_METHODS = {name: method for name, method in LARGE_ENCODER.items() if name != "int4"}
_T5_METHODS["int8"] = in_blocks(8, 64, rounds_activations=False, portable=WEIGHT_ONLY)
_DEV_LAYERS = 19
_GELU = "gelu_pytorch_tanh"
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


class PooledClip(ClipText):
    """CLIP with one output, and its own number of tokens. A static export's length is T5's."""

    own_options = TextEncoder.own_options
    usual_tokens = 0

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.outputs = ("pooler_output",)

    def check_sequence_length(self, length: int) -> None:
        pass

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        return super().tokenization(folder, None)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        super().emit(layers, replace(sizes, sequence=self.length))


class T5Text(LanguageModel):
    """T5's encoder, version 1.1 (Raffel et al. 2020), with no mask over the padding."""

    class_names = ("T5EncoderModel", "T5ForConditionalGeneration")
    tokenizer_class = "T5Tokenizer"
    methods = _T5_METHODS
    unused_tensors = (r"^(decoder|lm_head)\.", "^logit_scale$")

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.reference = self.make_reference(_run_t5)

    def make_skeleton(self) -> Module:
        config = self.transformers_config(transformers.T5Config)
        if not config.is_gated_act:
            raise self.unsupported(f"feed_forward_proj={config.feed_forward_proj!r}")
        model = transformers.T5EncoderModel(config)
        model.set_input_embeddings(model.shared)  # one module, so that it has one name
        return model

    def stored_names(self, name: str) -> list[str]:
        return [name, "encoder.embed_tokens.weight"] if name == "shared.weight" else [name]

    def other_names(self, name: str) -> list[Alias]:
        return llama_cpp_aliases(name, gguf.MODEL_ARCH.T5ENCODER, self.config.num_layers)

    def interface(self) -> dict[str, int]:
        return {"prompt_embeds": self.config.d_model}

    def check_sequence_length(self, length: int) -> None:
        if length < _LEAST_LENGTH:
            raise InputError(
                f"T5 reads at least {_LEAST_LENGTH} tokens, not {length}. "
                f"Raise {option('sequence_length')}.",
                field="sequence_length",
            )

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, encoder = layers.graph, self.skeleton.encoder
        ids = graph.input("input_ids", [sizes.batch, sizes.sequence], INT32)
        x = layers.embedding(self.skeleton.shared, ids)
        bias = _t5_position_bias(layers, encoder.block[0].layer[0].SelfAttention, ids)
        for block in encoder.block:
            attention, feed = block.layer
            with layers.inside(block):
                h = layers.rms_norm(attention.layer_norm, x)
                x = layers.op("Add", x, _t5_attention(layers, attention.SelfAttention, h, bias))
                h = layers.rms_norm(feed.layer_norm, x)
                dense, activation = feed.DenseReluDense, self.config.dense_act_fn
                h = layers.gated_feed_forward(dense.wi_0, dense.wi_1, dense.wo, h, activation)
                x = layers.op("Add", x, h)
        x = layers.rms_norm(encoder.final_layer_norm, x)
        graph.output("prompt_embeds", x, [sizes.batch, sizes.sequence, self.config.d_model])


class FluxTransformer(TwoStreamTransformer):
    """FLUX.1's transformer. Each block has its own modulation, from time, guidance and CLIP."""

    class_names = ("FluxTransformer2DModel",)
    free_keys = (
        "attention_head_dim axes_dims_rope guidance_embeds in_channels joint_attention_dim "
        "num_attention_heads num_layers num_single_layers out_channels pooled_projection_dim"
    )
    naming = FLUX_NAMING
    patch = 2
    # The CPU holds three numbers for each block, which with the usual 32 makes over 10 GB.
    methods = LARGE_DENOISER | {"int4": in_blocks(4, 128)}
    usual_tokens = 512

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        # Open models with guidance exist, but those derive from schnell and have fewer blocks.
        if self.guidance_width and self.config.num_layers == _DEV_LAYERS:
            self.licence = FLUX_DEV_LICENCE

    @property
    def guidance_width(self) -> int | None:
        """The width of the embedding of its guidance, if it takes that as an input."""
        width: int = self.skeleton.time_text_embed.time_proj.num_channels
        return width if self.config.guidance_embeds else None

    def make_skeleton(self) -> Module:
        model = self.diffusers_skeleton(self.class_names[0])
        if model.out_channels != model.config.in_channels:
            raise self.unsupported("a control image's channels, as Fill, Canny and Depth do")
        return model

    def interface(self) -> dict[str, int]:
        widths = super().interface() | {"pooled_projections": self.config.pooled_projection_dim}
        return widths | ({"guidance": 1} if self.guidance_width else {})

    def modulations(self, layers: Layers, sizes: Sizes) -> Modulations:
        graph, embedders = layers.graph, self.skeleton.time_text_embed
        width = embedders.time_proj.num_channels
        pooled = graph.input("pooled_projections", [sizes.batch, self.config.pooled_projection_dim])
        with graph.scope("modulation", precise=True):
            x = embed_time(layers, embedders.timestep_embedder, "timestep", width)
            if self.guidance_width:
                guidance = graph.input("guidance", [sizes.batch], precise=True)
                guidance = embed_time(layers, embedders.guidance_embedder, guidance, width)
                x = layers.op("Add", x, guidance)
            text = blocks.perceptron(layers, embedders.text_embedder, pooled)
            x = layers.activation("silu", layers.op("Add", x, layers.op("Unsqueeze", text, [1])))
        # The blocks' own layers are a quarter of the weights, so they take the graph's precision.
        return lambda norm: cut_modulations(layers, norm.linear, x)

    def feed_forward(self, layers: Layers, module: Module, x: str) -> str:
        first, _, last = module.net
        return blocks.feed_forward(layers, first.proj, last, x, _GELU)

    def attend_and_feed(self, layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
        mixed = self.attend(layers, block.attn, *project_heads(layers, block.attn, x, rotate))
        fed = layers.activation(_GELU, layers.linear(block.proj_mlp, x))
        return layers.linear(block.proj_out, layers.graph.join(mixed, fed, axis=2, rank=3))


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


_LAYOUT = _FluxLayout(
    title="FLUX.1-schnell",
    denoiser="transformer",
    preset="flux-schnell",
    marks=("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight"),
    settings={"_class_name": FluxTransformer.class_names[0]},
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


def _t5_position_bias(layers: Layers, module: Module, ids: str) -> str:
    """Return what every layer adds to its scores: for each head, a value for each distance."""
    op, graph, far = layers.op, layers.graph, module.relative_attention_max_distance
    buckets = module._relative_position_bucket(
        torch.arange(-far, far + 1), True, module.relative_attention_num_buckets, far
    )
    with graph.scope("position_bias", precise=True):
        table = op("Transpose", layers.parameter(module.relative_attention_bias, "weight"))
        by_distance = op("Gather", table, buckets.numpy().astype(np.int32), axis=1)
        order = op("Cast", layers.count_to(graph.shape(ids, 1, 2)), to=FLOAT)
        distances = op("Sub", order, op("Unsqueeze", order, [1]))
        # All keys beyond `far` share one bucket on each side.
        places = op("Clip", op("Add", distances, float(far)), 0.0, 2.0 * far)
        bias = op("Gather", by_distance, op("Cast", places, to=INT32), axis=1)
        return op("Expand", bias, op("Concat", graph.shape(ids, 0, 1), [1, 1, 1], axis=0))


def _t5_attention(layers: Layers, module: Module, x: str, bias: str) -> str:
    heads, width = module.n_heads, module.key_value_proj_dim
    query, key, value = (layers.linear(layer, x) for layer in (module.q, module.k, module.v))
    with layers.inside(module, precise=True):  # no norm bounds its scores
        query = layers.op("Mul", query, math.sqrt(width))  # nor does T5 scale them down
        mixed = layers.attention(query, key, value, heads, width, bias)
    return layers.linear(module.o, mixed)


def _run_t5(module: Module, inputs: TorchTensors) -> TorchTensors:
    return {"prompt_embeds": module(inputs["input_ids"].long()).last_hidden_state}
