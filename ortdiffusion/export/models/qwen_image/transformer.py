"""Qwen-Image 2.1's transformer: one stream, where text is causal and an image sees all of itself.

A call takes some text and then one image, after the keys and values of earlier calls. Text is
modulated at time 0, and a reference is a call at time 0, so theirs hold for every step. The first
row of that cache is a placeholder that nothing attends to, since some providers refuse empty
tensors. A static graph has no cache, and takes the whole prompt with its padding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

from ortdiffusion.arrays import Tensors
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.layers.rotary import axis_frequencies, grid_angles, pair_rotation
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.reference import (
    Calls,
    DenoiserReference,
    TorchTensors,
    constant,
    with_prompt_length,
)
from ortdiffusion.export.networks.transformer import (
    FLOW_EXAMPLES,
    Transformer,
    embed_time,
    gated_sum,
    project_heads,
)
from ortdiffusion.export.sources.presets import QWEN_IMAGE_LICENCE
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import cache_names
from ortdiffusion.onnxgraph.builder import BOOL, FLOAT, INT32
from ortdiffusion.runtime.models.qwen_image import QWEN_IMAGE_NAMING

_TEXT = "encoder_hidden_states"
_LATENTS_PER_SLOT = 4  # diffusers marks an image's place in the text encoder's tokens
_TO_THE_END = [np.iinfo(np.int32).max]


class QwenImageTransformer(Transformer):
    class_names = ("QwenImage21Transformer2DModel",)
    free_keys = (
        "attention_head_dim axes_dims_rope context_in_dim eps in_channels mlp_ratio "
        "num_attention_heads num_layers out_channels"
    )
    naming = QWEN_IMAGE_NAMING
    licence = QWEN_IMAGE_LICENCE
    latents_input = "hidden_states"
    has_attention_bias = True
    patch = 2
    odd_sizes = Sizes(batch=2, sequence=19, latent_height=14, latent_width=10)
    why_no_guidance_inside = "the two prompts differ in length, so guidance takes two calls"

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.past = cache_names("past", self.config.num_layers)
        self.present = cache_names("present", self.config.num_layers)
        self.reference = _reference(self)

    def interface(self) -> dict[str, int]:
        return {
            "hidden_states": self.channels,
            _TEXT: self.config.context_in_dim,
            "past": self.skeleton.inner_dim,
            "blocks": self.config.num_layers,
        }

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, model = layers.graph, layers.op, self.skeleton
        latents, text = self._declare(layers, sizes)
        length, sides = graph.shape(text, 1, 2), graph.shape(latents, 2, 4)
        with graph.scope("embedding", precise=True):
            image = op("Transpose", op("Reshape", latents, [0, 0, -1]), perm=[0, 2, 1])
            text = _embed_text(layers, model.txt_in, text)
            x = graph.join(text, layers.linear(model.img_in, image), axis=1, rank=3)
            rotate = self._rotation(layers, sizes, length, sides)
        # In fp32, since their rounding errors would be the same in every block.
        with graph.scope("modulation", precise=True):
            gain, gate, feed_gain, feed_gate, final_gain = self._modulations(layers, x, length)
        attend = self._attention(layers, sizes, x, length)
        kept: list[str] = []
        past = iter(self.past)

        def after_past(new: str) -> str:
            if sizes.is_static:
                return new
            every = graph.join(next(past), new, axis=1, rank=3)
            kept.append(op("Gather", every, "keep", axis=1))
            return op("Slice", every, [1], _TO_THE_END, [1])

        for block in model.transformer_blocks:
            with layers.inside(block):
                h = op("Mul", layers.layer_norm(block.img_norm1, x), gain)
                query, key, value = project_heads(layers, block.attn, h, rotate)
                h = attend(block.attn, query, after_past(key), after_past(value))
                x = gated_sum(layers, x, gate, layers.linear(block.attn.to_out[0], h))
                h = op("Mul", layers.layer_norm(block.img_norm2, x), feed_gain)
                mlp = block.img_mlp
                h = layers.gated_feed_forward(mlp.gate_layer, mlp.proj, mlp.out, h)
                x = gated_sum(layers, x, feed_gate, h)
        with layers.inside(model.norm_out, precise=True):
            x = layers.layer_norm(model.norm_out.norm, op("Slice", x, length, _TO_THE_END, [1]))
            x = layers.linear(model.proj_out, op("Mul", x, final_gain))
            x = graph.reshape(op("Transpose", x, perm=[0, 2, 1]), 0, 0, sides)
        graph.output("sample", x, sizes.latents(self.channels))
        with graph.scope(precise=True):
            for name, values in zip(self.present, kept, strict=False):
                graph.output(name, values, [sizes.batch, "kept", model.inner_dim])

    def _declare(self, layers: Layers, sizes: Sizes) -> tuple[str, str]:
        """Declare the inputs, and return the latents and the text."""
        graph, batch = layers.graph, sizes.batch
        latents = graph.input("hidden_states", sizes.latents(self.channels))
        graph.input("timestep", sizes.timesteps(), precise=True)
        text = graph.input(_TEXT, [batch, sizes.sequence, self.config.context_in_dim], precise=True)
        if sizes.is_static:
            graph.input("prompt_length", [batch], INT32)
            return latents, text
        # An example is a first call, which keeps the placeholder and all but one token of the text.
        past, kept = (1, sizes.sequence) if isinstance(sizes.sequence, int) else ("past", "kept")
        graph.input("position", [batch], precise=True)
        graph.input("keep", [kept], INT32)
        for name in self.past:
            graph.input(name, [batch, past, self.skeleton.inner_dim], precise=True)
        return latents, text

    def _rotation(self, layers: Layers, sizes: Sizes, length: str, sides: str) -> Rotate:
        """Text counts along all three axes. An image is one more place, around its own centre."""
        op, widths = layers.op, self.config.axes_dims_rope
        frames, rows, columns = axis_frequencies(widths, self.skeleton.pos_embed.theta)
        if sizes.is_static:
            frame = op("Cast", "prompt_length", to=FLOAT)
            start = op("Mul", frame, 0.0)
        else:
            start, frame = "position", op("Add", "position", op("Cast", length, to=FLOAT))
        order = op("Unsqueeze", op("Cast", layers.count_to(length), to=FLOAT), [1])
        order = op("Add", op("Reshape", start, [-1, 1, 1]), order)
        text = op("Mul", order, frames + rows + columns)
        centre = op("Div", op("Add", sides, 1), 2)
        image = grid_angles(layers, sides, (rows, columns), centre)
        image = op("Add", image, op("Mul", op("Reshape", frame, [-1, 1, 1]), frames))
        return pair_rotation(layers, layers.graph.join(text, image, axis=1, rank=3), sum(widths))

    def _modulations(self, layers: Layers, x: str, length: str) -> list[str]:
        """Return each token's gains and gates for any block, and the image's final gain."""
        op, model, waves = layers.op, self.skeleton, self.skeleton.time_text_embed.time_proj
        times = op("Concat", [0.0], op("Reshape", "timestep", [-1]), axis=0)
        embedder = model.time_text_embed.timestep_embedder
        time = embed_time(layers, embedder, times, waves.timestep_dim, waves.time_factor)
        time = layers.activation("silu", time)
        order = op("Unsqueeze", layers.count_to(layers.graph.shape(x, 1, 2)), [1])
        is_text = op("Less", order, length, dtype=BOOL)

        def for_image(values: str) -> str:
            return op("Slice", values, [1], _TO_THE_END, [0])

        def by_token(values: str) -> str:
            at_zero = op("Slice", values, [0], [1], [0])
            return op("Where", is_text, at_zero, for_image(values), dtype=FLOAT)

        pieces = layers.chunks(layers.linear(model.modulation[1], time), [model.inner_dim] * 4)
        shared = [op("Tanh", v) if n % 2 else op("Add", v, 1.0) for n, v in enumerate(pieces)]
        final = op("Add", layers.linear(model.norm_out.linear, time), 1.0)
        return [*map(by_token, shared), for_image(final)]

    def _attention(
        self, layers: Layers, sizes: Sizes, x: str, length: str
    ) -> Callable[[Module, str, str, str], str]:
        """Return a block's attention. The image's is apart: masked, it would hold every score."""
        graph, op = layers.graph, layers.op
        batch, total = graph.shape(x, 0, 1), graph.shape(x, 1, 2)

        def bias(hidden: str, queries: str, keys: str) -> str:
            shape = op("Concat", batch, [1], queries, keys, axis=0)
            return op("Expand", layers.mask(hidden), shape)

        with graph.scope("mask", precise=True):
            end, padding = length, None  # of the keys that the text sees
            if sizes.is_static:
                order = op("Cast", layers.count_to(total), to=INT32)
                is_word = op(
                    "Less", order, op("Reshape", "prompt_length", [-1, 1, 1, 1]), dtype=BOOL
                )
                is_text = op("Less", layers.count_to(total), length, dtype=BOOL)
                is_padding = op("And", is_text, op("Not", is_word))
                padding = bias(is_padding, op("Sub", total, length), total)
            else:
                end = op("Add", length, op("Sub", graph.shape(self.past[0], 1, 2), 1))
            own = op("Unsqueeze", op("Add", layers.count_to(length), op("Sub", end, length)), [1])
            causal = bias(op("Greater", layers.count_to(end), own, dtype=BOOL), length, end)

        def attend(module: Module, query: str, key: str, value: str) -> str:
            words = op("Slice", query, [0], length, [1])
            keys, values = (op("Slice", h, [0], end, [1]) for h in (key, value))
            text = self.attend(layers, module, words, keys, values, causal)
            query = op("Slice", query, length, _TO_THE_END, [1])
            image = self.attend(layers, module, query, key, value, padding)
            return graph.join(text, image, axis=1, rank=3)

        return attend


def _embed_text(layers: Layers, module: Module, x: str) -> str:
    x = layers.rms_norm(module.text_norm, x, gain_offset=1)
    return blocks.feed_forward(layers, module.in_layer, module.out_layer, x, "gelu_pytorch_tanh")


def _reference(network: QwenImageTransformer) -> DenoiserReference:
    examples = {
        **FLOW_EXAMPLES,
        # One for all rows, as diffusers gives padding positions too.
        "prompt_length": constant(np.int32(11)),
        "keep": lambda shape, rng: np.arange(shape[0], dtype=np.int32),
        **dict.fromkeys(("position", *network.past), constant(np.float32(0))),
    }
    return DenoiserReference(
        partial(_run, network),
        examples,
        checked_calls=partial(_with_cached_step, network),
        inputs_of=_inputs_of,
        output_of=lambda result, x: _last_image(result[0], x["hidden_states"].shape).numpy(),
        padded=partial(_as_first_call, network),
    )


def _run(network: QwenImageTransformer, module: Module, inputs: TorchTensors) -> TorchTensors:
    """Run a first call: one at position 0, with nothing before it."""
    latents, text = inputs["hidden_states"], inputs[_TEXT]
    if "prompt_length" in inputs:
        text = text[:, : int(inputs["prompt_length"].min())]
    (batch, length, _), sides = text.shape, latents.shape[2:]
    slots = torch.arange(length + math.prod(sides) // _LATENTS_PER_SLOT) >= length
    cache = QwenImage21KVCache(module.config.num_layers)
    result = module(
        latents.flatten(2).mT,
        text,
        inputs["timestep"].expand(batch),
        img_shapes=[[(1, *sides)]] * batch,
        img_mask=slots.expand(batch, -1),
        kv_cache=cache,
        kv_cache_mode="extract",
    )
    outputs = {"sample": _last_image(result.sample, latents.shape)}
    if "keep" in inputs:
        stored = (half.flatten(2) for layer in cache.layer_caches for half in layer.get())
        for past, present, new in zip(network.past, network.present, stored, strict=True):
            outputs[present] = torch.cat([inputs[past], new], 1)[:, inputs["keep"].long()]
    return outputs


def _with_cached_step(network: QwenImageTransformer, inputs: Tensors, outputs: Tensors) -> Calls:
    """Add a step on torch's cache, which must give the same sample."""
    if "keep" not in inputs:
        return [(inputs, outputs)]
    cached = len(inputs["keep"]) - 1
    step = dict(zip(network.past, map(outputs.__getitem__, network.present), strict=True))
    step |= {_TEXT: inputs[_TEXT][:, cached:], "position": inputs["position"] + cached}
    # The bounds are for a sample, and deep blocks' caches may be less exact than that.
    # The second block's is the first to show the text's attention.
    first = {name: outputs[name] for name in ("sample", *network.present[:4])}
    return [(inputs, first), (inputs | step, {"sample": outputs["sample"]})]


def _inputs_of(positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
    latents = named["hidden_states"].mT.unflatten(2, named["img_shapes"][0][-1][1:])
    inputs = {"hidden_states": latents.contiguous(), "timestep": named["timestep"]}
    return {name: values.numpy() for name, values in (inputs | {_TEXT: named[_TEXT]}).items()}


def _as_first_call(network: QwenImageTransformer, inputs: Tensors, sizes: Sizes) -> Tensors:
    if sizes.is_static:
        return with_prompt_length(inputs, _TEXT, sizes)
    batch = len(inputs[_TEXT])
    placeholder = np.zeros((batch, 1, network.skeleton.inner_dim), np.float32)
    first = {"position": np.zeros(batch, np.float32), "keep": np.zeros(1, np.int32)}
    return inputs | first | dict.fromkeys(network.past, placeholder)


def _last_image(tokens: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return tokens[:, -math.prod(shape[2:]) :].mT.reshape(shape)
