"""The blocks that diffusers' UNets and VAEs are made of."""

from ortdiffusion.export.networks.layers import Layers, Module


def resnet(layers: Layers, block: Module, x: str, time: str | None = None) -> str:
    """`time` is the timestep's embedding, already through its activation."""
    with layers.inside(block):
        h = layers.conv(block.conv1, normed_silu(layers, block.norm1, x))
        if time is not None:
            with layers.graph.scope(precise=True):
                shift = layers.op("Unsqueeze", layers.linear(block.time_emb_proj, time), [2, 3])
            h = layers.op("Add", h, shift)
        h = layers.conv(block.conv2, normed_silu(layers, block.norm2, h))
        if block.conv_shortcut is not None:
            x = layers.conv(block.conv_shortcut, x)
        return layers.op("Add", x, h)


def normed_silu(layers: Layers, norm: Module, x: str) -> str:
    with layers.inside(norm):
        return layers.activation("silu", layers.group_norm(norm, x))


def downsample(layers: Layers, block: Module, x: str) -> str:
    for sampler in block.downsamplers or ():
        x = layers.conv(sampler.conv, x, pads=[0, 0, 1, 1] if sampler.padding == 0 else None)
    return x


def upsample(layers: Layers, block: Module, x: str, like: str | None = None) -> str:
    for sampler in block.upsamplers or ():
        with layers.inside(sampler):
            x = layers.conv(sampler.conv, layers.upsample(x, like))
    return x


def attend(layers: Layers, module: Module, tokens: str, context: str) -> str:
    query = layers.linear(module.to_q, tokens)
    key, value = layers.linear(module.to_k, context), layers.linear(module.to_v, context)
    with layers.inside(module, precise=bool(module.upcast_attention)):
        mixed = layers.attention(query, key, value, module.heads, module.inner_dim // module.heads)
    return layers.linear(module.to_out[0], mixed)


def map_attention(layers: Layers, module: Module, x: str) -> str:
    """Self-attention over a feature map, as in the middle of a VAE."""
    with layers.inside(module):
        tokens = layers.to_tokens(layers.group_norm(module.group_norm, x), module.query_dim)
        return layers.op("Add", layers.to_map(attend(layers, module, tokens, tokens), x), x)


def map_transformer(layers: Layers, module: Module, x: str, context: str) -> str:
    with layers.inside(module):
        h = layers.group_norm(module.norm, x)
        if module.use_linear_projection:
            tokens = layers.linear(module.proj_in, layers.to_tokens(h, module.in_channels))
        else:
            tokens = layers.to_tokens(layers.conv(module.proj_in, h), module.inner_dim)
        for block in module.transformer_blocks:
            tokens = _transformer_block(layers, block, tokens, context)
        if module.use_linear_projection:
            h = layers.to_map(layers.linear(module.proj_out, tokens), x)
        else:
            h = layers.conv(module.proj_out, layers.to_map(tokens, x))
        return layers.op("Add", h, x)


def _transformer_block(layers: Layers, block: Module, x: str, context: str) -> str:
    with layers.inside(block):
        h = layers.layer_norm(block.norm1, x)
        x = layers.op("Add", attend(layers, block.attn1, h, h), x)
        h = layers.layer_norm(block.norm2, x)
        x = layers.op("Add", attend(layers, block.attn2, h, context), x)
        gated, _, out = block.ff.net
        h = layers.linear(gated.proj, layers.layer_norm(block.norm3, x))
        width = out.in_features
        values, gate = (layers.op("Slice", h, [at], [at + width], [2]) for at in (0, width))
        h = layers.op("Mul", values, layers.activation("gelu", gate))
        return layers.op("Add", layers.linear(out, h), x)
