"""The blocks that diffusers' UNets and VAEs are made of."""

from collections.abc import Callable
from typing import TypeAlias

from ortdiffusion.export.layers import Layers, Module

KeysAndValuesOf: TypeAlias = Callable[[Module], list[str]]  # from an attention's module


def feed_forward(layers: Layers, first: Module, last: Module, x: str, activation: str) -> str:
    """Write two linear layers, with an activation between them."""
    return layers.linear(last, layers.activation(activation, layers.linear(first, x)))


def perceptron(layers: Layers, module: Module, x: str) -> str:
    """Write diffusers' TimestepEmbedding."""
    return feed_forward(layers, module.linear_1, module.linear_2, x, "silu")


def resnet(layers: Layers, block: Module, x: str, time: str | None = None) -> str:
    """Write a resnet block. `time` is the timestep's embedding, after its activation."""
    with layers.inside(block):
        # The shortcut first, so that a wide input is freed as soon as its norm is taken.
        skip = x if block.conv_shortcut is None else layers.conv(block.conv_shortcut, x)
        h = layers.conv(block.conv1, layers.group_norm(block.norm1, x, silu=True))
        if time is not None:
            with layers.graph.scope(precise=True):
                shift = layers.per_channel(layers.linear(block.time_emb_proj, time))
            h = layers.op("Add", h, shift)
        h = layers.conv(block.conv2, layers.group_norm(block.norm2, h, silu=True))
        return layers.op("Add", skip, h)


def downsample(layers: Layers, block: Module, x: str) -> str:
    for sampler in block.downsamplers or ():
        x = layers.conv(sampler.conv, x, pads=[0, 0, 1, 1] if sampler.padding == 0 else None)
    return x


def upsample(layers: Layers, block: Module, x: str, sides: str | None = None) -> str:
    for sampler in block.upsamplers or ():
        with layers.inside(sampler):
            x = layers.upsampled_conv(sampler.conv, x, sides)
    return x


def attend(
    layers: Layers, module: Module, tokens: str, context: KeysAndValuesOf | None = None
) -> str:
    """Write attention over the tokens themselves, or over a `context`."""
    query = layers.linear(module.to_q, tokens)
    if context:
        key, value = context(module)
    else:
        key, value = layers.linear(module.to_k, tokens), layers.linear(module.to_v, tokens)
    with layers.inside(module, precise=bool(module.upcast_attention)):
        mixed = layers.attention(query, key, value, module.heads, module.inner_dim // module.heads)
    return layers.linear(module.to_out[0], mixed)


def map_attention(layers: Layers, module: Module, x: str) -> str:
    """Write self-attention over a feature map, as in the middle of a VAE."""
    with layers.inside(module):
        tokens = layers.to_tokens(layers.group_norm(module.group_norm, x), module.query_dim)
        h = layers.to_map(attend(layers, module, tokens), module.query_dim, layers.sides(x))
        return layers.op("Add", h, x)
