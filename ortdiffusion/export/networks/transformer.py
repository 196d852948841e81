"""What diffusion transformers have in common: size, and attention with normed, rotated heads."""

import math
from typing import ClassVar

import numpy as np

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate
from ortdiffusion.export.networks.blocks import perceptron
from ortdiffusion.export.networks.network import DenoiserNetwork, Network
from ortdiffusion.export.networks.reference import uniform
from ortdiffusion.export.precision.fp16 import SAFE_PEAK
from ortdiffusion.export.precision.methods import LARGE_DENOISER
from ortdiffusion.export.sources.names import AliasesOf, from_naming
from ortdiffusion.export.sources.source import Component
from ortdiffusion.runtime.adapters.keys import Naming

TRAINED_SIZE = (1024, 1024)
FLOW_EXAMPLES = {"timestep": uniform(0, 1)}


class TransformerBlocks(Network):
    """A network of such blocks: a denoiser, or its ControlNet."""

    methods = LARGE_DENOISER
    is_large = True

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self._bounded: set[Module] = set()  # attention whose scores are sure to fit in fp16

    def check_weights(self) -> None:
        super().check_weights()
        for name, module in self.skeleton.named_modules():
            if getattr(module, "norm_q", None) is not None:
                query, key = (self._largest_gain(name, module, side) for side in "qk")
                # After its norm, a head is no longer than the root of its width times the gain.
                root = math.sqrt(module.inner_dim // module.heads)
                if root * max(query, key, query * key) < SAFE_PEAK:
                    self._bounded.add(module)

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
    naming: ClassVar[Naming]  # of its LoRAs, which single files have too

    def make_skeleton(self) -> Module:
        model = super().make_skeleton()
        if model.out_channels != model.config.in_channels:
            raise self.unsupported(f"out_channels={model.out_channels!r}")
        return model

    def other_names(self) -> AliasesOf:
        return from_naming(self.naming, self.skeleton)

    def trained_size(self, downscale: int) -> tuple[int, int]:
        return TRAINED_SIZE


def placed(layers: Layers, attention: Module, x: str, norm: Module, rotate: Rotate) -> str:
    """Return queries or keys with each head normed, and rotated to its token's position."""
    heads, width = attention.heads, attention.inner_dim // attention.heads
    h = layers.op("Reshape", x, [0, 0, heads, width])
    h = h if norm is None else layers.rms_norm(norm, h)
    return layers.op("Reshape", rotate(h), [0, 0, heads * width])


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


def embed_time(layers: Layers, embedder: Module, x: str) -> str:
    """Return the embedding as [batch, 1, width]."""
    return layers.op("Unsqueeze", perceptron(layers, embedder, x), [1])


def modulated(layers: Layers, norm: Module, x: str, scale: str, shift: str) -> str:
    x = layers.op("Mul", layers.layer_norm(norm, x), layers.op("Add", scale, 1.0))
    return layers.op("Add", x, shift)


def gated_sum(layers: Layers, x: str, gate: str, change: str) -> str:
    return layers.op("Add", x, layers.op("Mul", change, gate))
