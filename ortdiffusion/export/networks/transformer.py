"""The shared pieces of diffusion transformers: size, attention, modulation and two streams."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.layers.rotary import angles_at, axis_frequencies, pair_rotation
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.blocks import perceptron
from ortdiffusion.export.networks.network import DenoiserNetwork, Network
from ortdiffusion.export.networks.reference import DenoiserReference, TorchTensors, uniform
from ortdiffusion.export.precision.fp16 import SAFE_PEAK
from ortdiffusion.export.precision.methods import LARGE_DENOISER
from ortdiffusion.export.sources.source import Component
from ortdiffusion.onnxgraph.builder import FLOAT

TRAINED_SIZE = (1024, 1024)
_TIME_SCALE = 1000.0
FLOW_EXAMPLES = {"timestep": uniform(0, 1)}
# Gives a norm's modulations, each [batch, 1, width], in the order that diffusers cuts them.
Modulations: TypeAlias = Callable[[Module], list[str]]


class TransformerBlocks(Network):
    """A network of such blocks: a denoiser, or its ControlNet."""

    methods = LARGE_DENOISER
    is_large = True
    _bounded: frozenset[Module] = frozenset()  # attention whose scores are sure to fit in fp16

    def check_weights(self) -> None:
        super().check_weights()
        for name, module in self.skeleton.named_modules():
            if getattr(module, "norm_q", None) is not None:
                query, key = (self._largest_gain(name, module, side) for side in "qk")
                # After its norm, a head is no longer than the root of its width times the gain.
                root = math.sqrt(module.inner_dim // module.heads)
                if root * max(query, key, query * key) < SAFE_PEAK:
                    self._bounded |= {module}

    def _largest_gain(self, name: str, attention: Module, side: str) -> float:
        norms = (n for n in (f"norm_{side}", f"norm_added_{side}") if getattr(attention, n, None))
        gains = (self.weights.read(f"{name}.{norm}.weight") for norm in norms)
        return max(float(np.abs(gain).max()) for gain in gains)

    def attend(
        self,
        layers: Layers,
        module: Module,
        query: str,
        key: str,
        value: str,
        bias: str | None = None,
    ) -> str:
        """Write the attention itself, in fp32 unless its norms bound the scores."""
        heads, width = module.heads, module.inner_dim // module.heads
        with layers.inside(module, precise=module not in self._bounded):
            return layers.attention(query, key, value, heads, width, bias)


class Transformer(TransformerBlocks, DenoiserNetwork):
    def make_skeleton(self) -> Module:
        model = super().make_skeleton()
        if model.out_channels != model.config.in_channels:
            raise self.unsupported(f"out_channels={model.out_channels!r}")
        return model

    def trained_size(self, downscale: int) -> tuple[int, int]:
        return TRAINED_SIZE


class TwoStreamTransformer(Transformer):
    """A transformer whose first blocks keep prompt and image apart, and whose last join them.

    The graph takes tokens and their positions, so references are only more tokens to it.
    """

    latents_input = "hidden_states"
    text_axis: ClassVar[int | None] = None  # the rotary axis that counts the prompt's tokens
    why_no_guidance_inside = (
        "this transformer is too large to gain from a batch, so guidance takes two calls"
    )

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.reference = DenoiserReference(
            partial(_run, self.text_axis),
            {**FLOW_EXAMPLES, "img_ids": _example_ids, "guidance": uniform(1, 5)},
            cropped=partial(_first_tokens, self.patch),
            inputs_of=partial(_inputs_of, self),
        )

    @abstractmethod
    def modulations(self, layers: Layers, sizes: Sizes) -> Modulations:
        """Embed the input `timestep`, and any others that modulate the blocks."""

    @abstractmethod
    def feed_forward(self, layers: Layers, module: Module, x: str) -> str: ...

    @abstractmethod
    def attend_and_feed(self, layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
        """Return what a single-stream block makes of its modulated tokens."""

    @property
    def channels(self) -> int:
        return super().channels // self.patch**2

    def interface(self) -> dict[str, int]:
        return {
            "hidden_states": self.config.in_channels,
            "encoder_hidden_states": self.config.joint_attention_dim,
            "img_ids": len(self.config.axes_dims_rope),
            "patch_size": self.patch,
        }

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, model, config = layers.graph, layers.op, self.skeleton, self.config
        count = sizes.tokens(self.patch)
        image = graph.input("hidden_states", [sizes.batch, count, config.in_channels])
        graph.input("timestep", sizes.timesteps(), precise=True)
        text = graph.input(
            "encoder_hidden_states", [sizes.batch, sizes.sequence, config.joint_attention_dim]
        )
        graph.input("img_ids", [sizes.batch, count, len(config.axes_dims_rope)], precise=True)

        modulations, length = self.modulations(layers, sizes), graph.shape(text, 1, 2)
        with graph.scope("embedding", precise=True):
            rotate_text, rotate_image, rotate_both = self._rotations(layers, length)
            image = layers.linear(model.x_embedder, image)
            text = layers.linear(model.context_embedder, text)
        streams, rotations = [text, image], [rotate_text, rotate_image]
        for block in model.transformer_blocks:
            with layers.inside(block):
                streams = self._double_block(layers, block, streams, rotations, modulations, length)
        x = _joined(layers, *streams)
        for block in model.single_transformer_blocks:
            with layers.inside(block):
                shift, scale, gate = modulations(block.norm)
                h = modulated(layers, _plain(block.norm), x, scale, shift)
                x = gated_sum(layers, x, gate, self.attend_and_feed(layers, block, h, rotate_both))
        with layers.inside(model.norm_out, precise=True):
            x = op("Slice", x, length, graph.shape(x, 1, 2), [1])
            x = modulated(layers, model.norm_out.norm, x, *modulations(model.norm_out))
            x = layers.linear(model.proj_out, x)
        graph.output("sample", x, [sizes.batch, count, model.proj_out.out_features])

    def _rotations(self, layers: Layers, length: str) -> list[Rotate]:
        """Return the rotations of the prompt's tokens, of the image's, and of both."""
        op, widths = layers.op, self.config.axes_dims_rope
        frequencies = axis_frequencies(widths, self.skeleton.pos_embed.theta)
        own = np.zeros(sum(widths)) if self.text_axis is None else frequencies[self.text_axis]
        order = op("Unsqueeze", op("Cast", layers.count_to(length), to=FLOAT), [0, 2])
        rows = op("Concat", layers.graph.shape("img_ids", 0, 1), [1, 1], axis=0)
        text = op("Expand", op("Mul", order, own), rows)
        image = angles_at(layers, "img_ids", frequencies)
        every = (text, image, _joined(layers, text, image))
        return [pair_rotation(layers, angles, sum(widths)) for angles in every]

    def _double_block(
        self,
        layers: Layers,
        block: Module,
        streams: Sequence[str],
        rotations: Sequence[Rotate],
        modulations: Modulations,
        length: str,
    ) -> list[str]:
        """Take and return the prompt's tokens, of this `length`, and then the image's."""
        attention, norms = block.attn, (block.norm1_context, block.norm1)
        gains, heads = [modulations(norm) for norm in norms], []
        for n, x in enumerate(streams):
            shift, scale, *_ = gains[n]
            h = modulated(layers, _plain(norms[n]), x, scale, shift)
            heads.append(project_heads(layers, attention, h, rotations[n], is_added=n == 0))
        query, key, value = (_joined(layers, *pair) for pair in zip(*heads, strict=True))
        mixed = self.attend(layers, attention, query, key, value)

        def finished(n: int, span: tuple[Any, str], out: Module, norm: Module, feed: Module) -> str:
            _, _, gate, shift, scale, feed_gate = gains[n]
            h = layers.linear(out, layers.op("Slice", mixed, *span, [1]))
            x = gated_sum(layers, streams[n], gate, h)
            h = self.feed_forward(layers, feed, modulated(layers, norm, x, scale, shift))
            return gated_sum(layers, x, feed_gate, h)

        end = layers.graph.shape(query, 1, 2)
        return [
            finished(0, ([0], length), attention.to_add_out, block.norm2_context, block.ff_context),
            finished(1, (length, end), attention.to_out[0], block.norm2, block.ff),
        ]


def placed(layers: Layers, attention: Module, x: str, norm: Module, rotate: Rotate) -> str:
    """Return queries or keys with each head normed, and rotated to its token's position."""
    heads, width = attention.heads, attention.inner_dim // attention.heads
    return layers.rotary_norm(norm, x, rotate, heads, width)


def project_heads(
    layers: Layers, attention: Module, x: str, rotate: Rotate, is_added: bool = False
) -> list[str]:
    """Return the queries, keys and values. A second stream has its own, `is_added`, layers."""
    linear_name, norm_name = ("add_{}_proj", "norm_added_{}") if is_added else ("to_{}", "norm_{}")
    projections = [getattr(attention, linear_name.format(side)) for side in "qkv"]
    norms = [getattr(attention, norm_name.format(side)) for side in "qk"]
    layers.matmul.share_input(projections)
    query, key = (
        placed(layers, attention, layers.linear(projection, x), norm, rotate)
        for projection, norm in zip(projections, norms, strict=False)
    )
    return [query, key, layers.linear(projections[2], x)]


def embed_time(
    layers: Layers, embedder: Module, times: str, width: int, scale: float = _TIME_SCALE
) -> str:
    """Return the embedding of `width` sinusoids of `scale * times`, as [batch, 1, channels]."""
    waves = layers.sinusoids(layers.op("Mul", times, scale), width)
    return layers.op("Unsqueeze", perceptron(layers, embedder, waves), [1])


def modulated(layers: Layers, norm: Module, x: str, scale: str, shift: str) -> str:
    x = layers.op("Mul", layers.layer_norm(norm, x), layers.op("Add", scale, 1.0))
    return layers.op("Add", x, shift)


def gated_sum(layers: Layers, x: str, gate: str, change: str) -> str:
    return layers.op("Add", x, layers.op("Mul", change, gate))


def cut_modulations(layers: Layers, linear: Module, time: str) -> list[str]:
    """Return a linear layer's result in pieces as wide as its input."""
    count = linear.out_features // linear.in_features
    return layers.chunks(layers.linear(linear, time), [linear.in_features] * count)


def _plain(norm: Module) -> Module:
    """Return the layer norm, which may be inside the module that modulates it."""
    return getattr(norm, "norm", norm)


def _joined(layers: Layers, text: str, image: str) -> str:
    return layers.graph.join(text, image, axis=1, rank=3)


def _run(text_axis: int | None, module: Module, inputs: TorchTensors) -> TorchTensors:
    ids = inputs["img_ids"][0]
    text_ids = torch.zeros(inputs["encoder_hidden_states"].shape[1], ids.shape[1])
    if text_axis is not None:
        text_ids[:, text_axis] = torch.arange(len(text_ids))
    time = inputs["timestep"].expand(len(inputs["hidden_states"]))
    call = inputs | {"img_ids": ids, "txt_ids": text_ids, "timestep": time}
    return {"sample": module(**call).sample}


def _example_ids(shape: list[int], rng: np.random.Generator) -> Array:
    """Return the same positions in every row, since diffusers reads only the first."""
    return rng.integers(0, 64, shape[1:]).astype(np.float32)[None].repeat(shape[0], 0)


def _first_tokens(patch: int, inputs: TorchTensors, side: int) -> TorchTensors:
    count = (side // patch) ** 2
    return inputs | {name: inputs[name][:, :count] for name in ("hidden_states", "img_ids")}


def _inputs_of(network: Transformer, positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
    names = ("timestep", *network.interface())
    inputs = {name: named[name] for name in names if name in named}
    ids = inputs["img_ids"].float()
    inputs["img_ids"] = ids.expand(len(inputs["hidden_states"]), *ids.shape[-2:])
    return {name: values.numpy() for name, values in inputs.items()}
