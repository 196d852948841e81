"""Z-Image and Z-Image-Turbo: a single-stream transformer, whose blocks its ControlNets share."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.layers.rotary import axis_frequencies, pair_rotation
from ortdiffusion.export.models.family import FamilySource, twin_warning
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.blocks import feed_forward
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.qwen3 import Qwen3
from ortdiffusion.export.networks.reference import (
    DenoiserReference,
    TorchTensors,
    with_prompt_length,
)
from ortdiffusion.export.networks.transformer import (
    FLOW_EXAMPLES,
    Transformer,
    TransformerBlocks,
    project_heads,
)
from ortdiffusion.export.networks.vae import KL_16_SCALE, KL_16_SHIFT
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.methods import FLOATS
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import NOTES_FILE, Component, Source
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.builder import BOOL, FLOAT, INT32, INT64, Dimensions
from ortdiffusion.runtime.models.z_image import Z_IMAGE_NAMING
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

# Image and caption are each padded to a multiple of this, with learnt tokens that are attended to.
TOKEN_MULTIPLE = 32
_ALL = slice(None)
_EXAMPLES = FLOW_EXAMPLES | {
    "prompt_length": lambda shape, rng: rng.integers(1, TOKEN_MULTIPLE, shape, np.int32)
}
_TURBO_SHIFT = 3


class ZImageText(Qwen3):
    """The state before the last layer. Padding is cut off afterwards, so it needs no mask."""

    thinks = True
    always_pads = False
    taps = (-1,)

    def check_sequence_length(self, length: int) -> None:
        _check_caption_length(length, self.config.max_position_embeddings)


class Patches:
    """The grid of patches over [batch, channels, frames, height, width] latents.

    No step has more than five axes, which is the most that some compilers take.
    """

    def __init__(self, layers: Layers, latents: str, channels: int, side: int, depth: int) -> None:
        self._layers, self._op, self._reshape = layers, layers.op, layers.graph.reshape
        self._channels, self._side, self._depth = channels, side, depth
        self.batch, _, *self._extent = (layers.graph.shape(latents, n, n + 1) for n in range(5))
        self._grid = [
            self._op("Div", size, step)
            for size, step in zip(self._extent, (depth, side, side), strict=True)
        ]
        slices, rows, self._columns = self._grid
        self._area = self._op("Mul", rows, self._columns)
        self.count = self._op("Mul", slices, self._area)
        self.padded = _padded_length(layers, self.count)

    def cut(self, latents: str) -> str:
        side, depth, channels = self._side, self._depth, self._channels
        x = self._op("Transpose", latents, perm=[0, 2, 3, 4, 1])
        x = self._swap(x, side, self._columns, side * channels)
        if depth > 1:
            x = self._swap(x, depth, self._area, side * side * channels)
        return self._reshape(x, self.batch, self.count, depth * side * side * channels)

    def join(self, tokens: str) -> str:
        side, depth, channels = self._side, self._depth, self._channels
        if depth > 1:
            tokens = self._swap(tokens, self._area, depth, side * side * channels)
        x = self._swap(tokens, self._columns, side, side * channels)
        x = self._reshape(x, self.batch, *self._extent, channels)
        return self._op("Transpose", x, perm=[0, 4, 1, 2, 3])

    def angles(self, first_time: str, frequencies: list[Array]) -> str:
        """Return each token's rotary angles. Padding sits at the origin."""
        # Built from ranges: CUDA checks each integer Mod's divisor, and waits for the answer.
        op, width = self._op, len(frequencies[0])
        slices, rows, columns = (positions(self._layers, size) for size in self._grid)
        time, row, column = (
            op("Mul", op("Cast", steps, to=FLOAT), own)
            for steps, own in zip(
                (op("Add", slices, first_time), rows, columns), frequencies, strict=True
            )
        )

        def every_sum(outer: str, inner: str) -> str:
            sums = op("Add", op("Unsqueeze", outer, [2]), op("Unsqueeze", inner, [1]))
            return op("Reshape", sums, [0, -1, width])

        pads = op("Concat", [0] * 4, op("Sub", self.padded, self.count), [0], axis=0)
        return op("Pad", every_sum(time, every_sum(row, column)), pads)

    def _swap(self, x: str, first: Any, second: Any, last: int) -> str:
        return self._op("Transpose", self._reshape(x, -1, first, second, last), perm=[0, 2, 1, 3])


class _Stream(NamedTuple):
    """Tokens, and what attention needs to know about them."""

    tokens: str
    length: str
    angles: str
    mask: str | None = None  # [batch, 1, 1, tokens]


class ZTransformer(Transformer):
    class_names = ("ZImageTransformer2DModel",)
    free_keys = (
        "all_f_patch_size all_patch_size axes_dims axes_lens cap_feat_dim dim in_channels n_heads "
        "n_kv_heads n_layers n_refiner_layers norm_eps qk_norm rope_theta t_scale"
    )
    own_options = (
        *Transformer.own_options,
        *("frames", "patch_size", "f_patch_size", "prompt_length", "token_scaling"),
    )
    naming = Z_IMAGE_NAMING
    has_attention_bias = True
    has_stages = True
    latents_input = "latent_model_input"
    usual_tokens = 512
    unused_tensors = (r"^norm_final\.weight$",)  # ComfyUI's class has it, and never runs it
    why_no_guidance_inside = "Z-Image's two captions differ in length, so guidance takes two calls"

    def __init__(self, component: Component, options: ExportOptions) -> None:
        super().__init__(component)
        if not options.token_scaling:
            self.methods = {**self.methods, **FLOATS}
        self._side, self._depth = self._choose_patch(options.patch_size, options.f_patch_size)
        self.frames = options.frames or self._depth
        if self.frames % self._depth:
            raise InputError(
                f"{option('frames')} must be a multiple of the patches' depth, {self._depth}. "
                "Change it.",
                field="frames",
            )
        self.patch = math.lcm(2, self._side)  # diffusers' pipeline takes only even latents
        self.odd_sizes = Sizes(3, 19, 3 * self._side, 7 * self._side, frames=2 * self._depth)
        self._key = f"{self._side}-{self._depth}"
        self.foreign_prefixes = tuple(
            f"{group}.{key}."
            for group in ("all_x_embedder", "all_final_layer")
            for key in self.skeleton.all_x_embedder
            if key != self._key
        )
        self.reference = DenoiserReference(
            _run,
            _EXAMPLES,
            prepare=partial(_always_pass, patch_size=self._side, f_patch_size=self._depth),
            inputs_of=_inputs_of,
            output_of=lambda result, inputs: result[0][0][None].numpy(),
            padded=_padded,
        )

    def _choose_patch(self, side: int | None, depth: int | None) -> tuple[int, int]:
        known = list(zip(self.config.all_patch_size, self.config.all_f_patch_size, strict=True))
        for pair in sorted(known, key=lambda pair: pair != (2, 1)):  # diffusers' default first
            if (side or pair[0], depth or pair[1]) == pair:
                return pair
        sizes = (f"{option('patch_size', s)} with {option('f_patch_size', d)}" for s, d in known)
        raise InputError(
            f"{self.component.label} has no patches of that size. Use {' or '.join(sizes)}.",
            field="patch_size" if side else "f_patch_size",
        )

    def interface(self) -> dict[str, int]:
        return {
            "latent_model_input": self.config.in_channels,
            "prompt_embeds": self.config.cap_feat_dim,
            "patch_size": self._side,
            "frames": self.frames,
        }

    def check_sequence_length(self, length: int) -> None:
        # The image's positions follow the caption's, on the same axis.
        _check_caption_length(length, self.config.axes_lens[0] - 1 - self.frames // self._depth)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, model, config = layers.graph, layers.op, self.skeleton, self.config
        shape = list(sizes.latents(config.in_channels))
        shape.insert(2, sizes.frames)
        latents = graph.input("latent_model_input", shape)
        graph.input("timestep", sizes.timesteps(), precise=True)
        graph.input("prompt_embeds", [sizes.batch, sizes.sequence, config.cap_feat_dim])
        if sizes.prompt_length:
            graph.input("prompt_length", [sizes.batch], INT32)

        frequencies = axis_frequencies(config.axes_dims, config.rope_theta)
        with graph.scope("embedding", precise=True):
            width = model.t_embedder.mlp[2].out_features
            time = graph.hand_over("time", "embedding", self._time(layers), [sizes.batch, 1, width])
            patches = Patches(layers, latents, config.in_channels, self._side, self._depth)
            caption, last_time = self._caption(layers, sizes, frequencies[0])
            x = layers.linear(model.all_x_embedder[self._key], patches.cut(latents))
            pad_token = layers.parameter(model, "x_pad_token")
            x = _pad(layers, x, pad_token, patches.batch, patches.padded)
            image = _Stream(x, patches.padded, patches.angles(op("Add", last_time, 1), frequencies))
        image = self._blocks(layers, model.noise_refiner, image, time)
        caption = self._blocks(layers, model.context_refiner, caption, time)
        dimensions = [sizes.batch, "caption_tokens", config.dim]
        refined = graph.hand_over("prompt", "caption", caption.tokens, dimensions)
        both = _joined(layers, image, caption._replace(tokens=refined), patches.batch)
        x = self._main_blocks(layers, both, time, [sizes.batch, "tokens", config.dim])

        final = model.all_final_layer[self._key]
        with layers.inside(final, precise=True):
            x = layers.layer_norm(final.norm_final, op("Slice", x, [0], patches.count, [1]))
            scale = layers.linear(final.adaLN_modulation[1], layers.activation("silu", time))
            x = layers.linear(final.linear, op("Mul", x, op("Add", scale, 1.0)))
        graph.output("sample", patches.join(x), shape)

    def _main_blocks(
        self, layers: Layers, stream: _Stream, time: str, dimensions: Dimensions
    ) -> str:
        graph, blocks = layers.graph, self.skeleton.layers
        if not graph.staged:
            return self._blocks(layers, blocks, stream, time).tokens
        x = self._blocks(layers, blocks, stream, time, slice(1)).tokens
        graph.hand_over("first", "change", graph.op("Sub", x, stream.tokens), dimensions)
        x = graph.hand_over("first", "tokens", x, dimensions)
        end = self._blocks(layers, blocks, stream._replace(tokens=x), time, slice(1, None)).tokens
        # What the blocks add lasts from one step to the next better than their result does.
        added = graph.hand_over("deep", "change", graph.op("Sub", end, x), dimensions)
        return graph.op("Add", x, added)

    def _time(self, layers: Layers) -> str:
        embedder = self.skeleton.t_embedder
        scaled = layers.op("Mul", "timestep", float(self.config.t_scale))
        x = layers.sinusoids(scaled, embedder.frequency_embedding_size)
        x = feed_forward(layers, embedder.mlp[0], embedder.mlp[2], x, "silu")
        return layers.op("Unsqueeze", x, [1])

    def _caption(self, layers: Layers, sizes: Sizes, frequencies: Array) -> tuple[_Stream, str]:
        """Return the embedded caption, and the position of its last token."""
        op, (norm, projection) = layers.op, self.skeleton.cap_embedder
        x = layers.linear(projection, layers.rms_norm(norm, "prompt_embeds"))
        pad_token = layers.parameter(self.skeleton, "cap_pad_token")
        batch = layers.graph.shape("prompt_embeds", 0, 1)
        length = _padded_length(layers, layers.graph.shape("prompt_embeds", 1, 2))
        index = positions(layers, length)
        angles = op("Mul", op("Cast", op("Add", index, 1), to=FLOAT), frequencies)
        if not sizes.prompt_length:
            x = _pad(layers, x, pad_token, batch, length)
            return _Stream(x, length, angles), layers.graph.size_as_operand(length)
        # Rows past the padding exist only to fill the static shape, so they are hidden.
        given = op("Unsqueeze", op("Cast", "prompt_length", to=INT64), [1, 2])
        used = _padded_length(layers, given)
        x = op("Where", op("Less", index, given, dtype=BOOL), x, pad_token, dtype=FLOAT)
        mask = layers.mask(op("GreaterOrEqual", index, used, dtype=BOOL))
        angles = op("Expand", angles, op("Concat", batch, [1, 1], axis=0))
        return _Stream(x, length, angles, op("Reshape", mask, [0, 1, 1, -1])), used

    def _blocks(
        self, layers: Layers, blocks: Module, stream: _Stream, time: str, which: slice = _ALL
    ) -> _Stream:
        x, bias = stream.tokens, stream.mask
        with layers.inside(blocks):
            rotate = pair_rotation(layers, stream.angles, sum(self.config.axes_dims))
            if bias and layers.graph.fused:  # which wants a row for each query
                bias = layers.op("Expand", bias, layers.op("Concat", stream.length, [1], axis=0))
        for block in blocks[which]:
            with layers.inside(block):
                x = z_block(self, layers, block, x, time, rotate, bias)
        return stream._replace(tokens=x)


_LAYOUT = Layout(
    title="Z-Image",
    denoiser="transformer",
    preset="z-image-turbo",
    marks=("cap_embedder.1.weight",),
    settings={"_class_name": ZTransformer.class_names[0]},
    prefixes={"text_encoder": "text_encoders.qwen3_4b."},
    warning=twin_warning(
        "Z-Image-Turbo", "the base model", "gets Turbo's schedule and defaults", config="z-image"
    ),
)


class ZImage(FamilySource):
    name = "z-image"
    pipelines = ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")
    layouts = (_LAYOUT,)
    networks: ClassVar = {"text_encoder": ZImageText, "transformer": ZTransformer}
    default_guidance = 5.0
    vae_scale, vae_shift = KL_16_SCALE, KL_16_SHIFT

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self.open_networks(source, options)
        self._pads_with_zeros = not options.prompt_length
        # Nothing else in the configs tells a distilled model.
        if source.read_json(SCHEDULER_FILE).get("shift") == _TURBO_SHIFT:
            self.default_steps, self.default_guidance = 8, 0.0
            if not source.preset and NOTES_FILE not in source.files:
                log.info("Its schedule is Turbo's, so the defaults are 8 steps and no guidance.")

    @classmethod
    def open_network(cls, component: Component, part: str, options: ExportOptions) -> Network:
        return ZTransformer(component, options) if part == "transformer" else ZImageText(component)

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        rows = pipeline.tokenizer.model_max_length
        rules = self.text_encoders["text_encoder"].tokenization("", None)
        tokens = pipeline.tokenizer(rules.prefix + prompt + rules.suffix).input_ids
        embeddings: Sequence[Any] = pipeline.encode_prompt(
            prompt,
            device="cpu",
            do_classifier_free_guidance=guidance > 0,
            max_sequence_length=min(len(tokens), rows),  # padding changes nothing but the time
        )
        if not self._pads_with_zeros:
            return embeddings
        return [
            [torch.nn.functional.pad(states, (0, 0, 0, rows - len(states))) for states in captions]
            for captions in embeddings
        ]


def positions(layers: Layers, length: str) -> str:
    """Return the tokens' positions, as [1, tokens, 1] of int64."""
    return layers.op("Unsqueeze", layers.count_to(length), [0, 2])


def z_block(
    network: TransformerBlocks,
    layers: Layers,
    block: Module,
    x: str,
    time: str,
    rotate: Rotate,
    bias: str | None = None,
) -> str:
    """Write a block, in its own scope. The runtime takes that scope's last node for its result."""
    op, feed = layers.op, block.feed_forward
    gains = _modulation(layers, block, time)

    def norm(module: Module, x: str) -> str:
        x = layers.rms_norm(module, x)
        return op("Mul", x, gains[module]) if gains else x

    attention = block.attention
    query, key, value = project_heads(layers, attention, norm(block.attention_norm1, x), rotate)
    h = network.attend(layers, attention, query, key, value, bias)
    h = layers.linear(attention.to_out[0], h)
    x = op("Add", x, norm(block.attention_norm2, h))
    h = layers.gated_feed_forward(feed.w1, feed.w3, feed.w2, norm(block.ffn_norm1, x))
    return op("Add", x, norm(block.ffn_norm2, h))


def _pad(layers: Layers, tokens: str, pad_token: str, batch: str, length: str) -> str:
    # Too many and then cut, since some providers can't take an empty tensor.
    shape = layers.op("Concat", batch, [TOKEN_MULTIPLE, 1], axis=0)
    longer = layers.graph.join(tokens, layers.op("Expand", pad_token, shape), axis=1, rank=3)
    return layers.op("Slice", longer, [0], length, [1])


def _modulation(layers: Layers, block: Module, time: str) -> dict[Module, str]:
    """Return the gain that the timestep gives each norm's result."""
    if not block.modulation:
        return {}
    with layers.graph.scope(precise=True):
        whole = layers.linear(block.adaLN_modulation[0], time)
    norms = (block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2)
    gains = {}
    for number, norm in enumerate(norms):
        share = layers.op("Slice", whole, [number * block.dim], [(number + 1) * block.dim], [2])
        gains[norm] = layers.op("Tanh", share) if number % 2 else layers.op("Add", share, 1.0)
    return gains


def _check_caption_length(length: int, most: int) -> None:
    most -= most % TOKEN_MULTIPLE
    if length % TOKEN_MULTIPLE or length > most:
        below = min(length - length % TOKEN_MULTIPLE, most)
        fits = (fit for fit in (below, below + TOKEN_MULTIPLE) if 0 < fit <= most)
        raise InputError(
            f"Z-Image's {option('sequence_length')} must be a multiple of {TOKEN_MULTIPLE} up to "
            f"{most}, not {length}. Use {' or '.join(map(str, fits))}.",
            field="sequence_length",
        )


def _joined(layers: Layers, image: _Stream, caption: _Stream, batch: str) -> _Stream:
    op, join, mask = layers.op, layers.graph.join, caption.mask
    if mask:
        visible = op("Expand", 0.0, op("Concat", batch, [1, 1], image.length, axis=0))
        mask = join(visible, mask, axis=3, rank=4)
    return _Stream(
        join(image.tokens, caption.tokens, axis=1, rank=3),
        op("Add", image.length, caption.length),
        join(image.angles, caption.angles, axis=1, rank=3),
        mask,
    )


def _padded_length(layers: Layers, length: str) -> str:
    multiples = layers.op("Div", layers.op("Add", length, TOKEN_MULTIPLE - 1), TOKEN_MULTIPLE)
    return layers.op("Mul", multiples, TOKEN_MULTIPLE)


def _run(module: Module, inputs: TorchTensors) -> TorchTensors:
    latents, captions = list(inputs["latent_model_input"]), list(inputs["prompt_embeds"])
    if "prompt_length" in inputs:
        captions = [c[:n] for c, n in zip(captions, inputs["prompt_length"], strict=True)]
    time = inputs["timestep"].expand(len(latents))
    return {"sample": torch.stack(module(latents, time, captions).sample)}


def _always_pass(module: Module, **keywords: int) -> None:
    module.register_forward_pre_hook(
        lambda _, positional, named: (positional, named | keywords), with_kwargs=True
    )


def _inputs_of(positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
    # Only the prompt's row: the negative prompt's has another length.
    names = ("latent_model_input", "timestep", "prompt_embeds")
    return {n: rows[0][None].numpy() for n, rows in zip(names, positional, strict=True)}


def _padded(inputs: Tensors, sizes: Sizes) -> Tensors:
    return with_prompt_length(inputs, "prompt_embeds", sizes) if sizes.prompt_length else inputs
