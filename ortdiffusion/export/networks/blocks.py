"""The blocks that diffusers' UNets and VAEs are made of."""

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers


class Context:
    """The prompt, as cross-attention reads it."""

    def __init__(self, layers: Layers, states: str) -> None:
        self._layers, self._states = layers, states

    def keys_and_values(self, attention: Module) -> list[str]:
        """Return the keys and values, which are the same at every step."""
        layers = self._layers
        dimensions = [*layers.graph.inputs[self._states][:2], attention.inner_dim]
        return [
            layers.graph.hand_over(
                "prompt", layers.name_of(module), layers.linear(module, self._states), dimensions
            )
            for module in (attention.to_k, attention.to_v)
        ]

    def for_each_prompt(self, x: str, rank: int) -> str:
        """Repeat `x` for each prompt. Until then, a guided step's two halves can be one row."""
        graph = self._layers.graph
        if not graph.staged or isinstance(graph.inputs[self._states][0], int):
            return x
        rows = graph.shape(self._states, 0, 1)
        return graph.op("Expand", x, graph.op("Concat", rows, [1] * (rank - 1), axis=0))


def perceptron(layers: Layers, module: Module, x: str) -> str:
    """Write diffusers' TimestepEmbedding."""
    x = layers.activation("silu", layers.linear(module.linear_1, x))
    return layers.linear(module.linear_2, x)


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


def attend(layers: Layers, module: Module, tokens: str, context: Context | None = None) -> str:
    query = layers.linear(module.to_q, tokens)
    if context:
        key, value = context.keys_and_values(module)
    else:
        key, value = layers.linear(module.to_k, tokens), layers.linear(module.to_v, tokens)
    with layers.inside(module, precise=bool(module.upcast_attention)):
        mixed = layers.attention(query, key, value, module.heads, module.inner_dim // module.heads)
    return layers.linear(module.to_out[0], mixed)


def unet_layer(
    layers: Layers,
    block: Module,
    index: int,
    x: str,
    time: str,
    context: Context,
    is_first: bool = False,
) -> str:
    """Write one resnet of a UNet's block, and the attention after it, if there is any."""
    x = resnet(layers, block.resnets[index], x, time)
    attentions = getattr(block, "attentions", [])
    if index >= len(attentions) or attentions[index] is None:
        return x
    if getattr(block, "has_cross_attention", False):
        return map_transformer(layers, attentions[index], x, context, is_first)
    return map_attention(layers, attentions[index], x)


def map_attention(layers: Layers, module: Module, x: str) -> str:
    """Write self-attention over a feature map, as in the middle of a VAE."""
    with layers.inside(module):
        tokens = layers.to_tokens(layers.group_norm(module.group_norm, x), module.query_dim)
        h = layers.to_map(attend(layers, module, tokens), module.query_dim, layers.sides(x))
        return layers.op("Add", h, x)


def map_transformer(
    layers: Layers, module: Module, x: str, context: Context, is_first: bool
) -> str:
    with layers.inside(module):
        h = layers.to_tokens(layers.group_norm(module.norm, x), module.in_channels)
        h = layers.linear(module.proj_in, h)
        for block in module.transformer_blocks:
            h = _transformer_block(layers, block, h, context, is_first)
        h = layers.to_map(layers.linear(module.proj_out, h), module.in_channels, layers.sides(x))
        return layers.op("Add", h, x)


def _transformer_block(
    layers: Layers, block: Module, x: str, context: Context, is_first: bool
) -> str:
    with layers.inside(block):
        x = layers.op("Add", attend(layers, block.attn1, layers.layer_norm(block.norm1, x)), x)
        if is_first:
            x = context.for_each_prompt(x, rank=3)
        h = layers.layer_norm(block.norm2, x)
        x = layers.op("Add", attend(layers, block.attn2, h, context), x)
        gated, _, out = block.ff.net
        h = layers.geglu(gated.proj, layers.layer_norm(block.norm3, x))
        return layers.op("Add", layers.linear(out, h), x)
