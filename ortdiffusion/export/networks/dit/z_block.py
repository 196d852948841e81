"""Z-Image's block, which its transformer and its ControlNets are made of."""

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate
from ortdiffusion.export.networks.dit.transformer import TransformerBlocks, project_heads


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
