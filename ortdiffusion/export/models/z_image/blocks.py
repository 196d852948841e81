"""Z-Image's block, which its transformer and its ControlNets are made of."""

from typing import Any

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate
from ortdiffusion.export.networks.transformer import TransformerBlocks, project_heads
from ortdiffusion.onnxgraph.builder import FLOAT

# Image and caption are each padded to a multiple of this, with learnt tokens that are attended to.
TOKEN_MULTIPLE = 32


def padded_length(layers: Layers, length: str) -> str:
    multiples = layers.op("Div", layers.op("Add", length, TOKEN_MULTIPLE - 1), TOKEN_MULTIPLE)
    return layers.op("Mul", multiples, TOKEN_MULTIPLE)


def pad(layers: Layers, tokens: str, pad_token: str, batch: str, length: str) -> str:
    # Too many and then cut, since some providers can't take an empty tensor.
    shape = layers.op("Concat", batch, [TOKEN_MULTIPLE, 1], axis=0)
    longer = layers.graph.join(tokens, layers.op("Expand", pad_token, shape), axis=1, rank=3)
    return layers.op("Slice", longer, [0], length, [1])


def positions(layers: Layers, length: str) -> str:
    """Return the tokens' positions, as [1, tokens, 1] of int64."""
    return layers.op("Unsqueeze", layers.count_to(length), [0, 2])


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
        self.padded = padded_length(layers, self.count)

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
            op("Mul", op("Cast", steps, to=FLOAT), each)
            for steps, each in zip(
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
