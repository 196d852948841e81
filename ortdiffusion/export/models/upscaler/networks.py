"""The graphs of ESRGAN, Real-ESRGAN and the compact SRVGG. Both ends are RGB from 0 to 1."""

import re
from abc import abstractmethod
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, unit_pixels
from ortdiffusion.export.sources.names import Alias, AliasesOf

SLOPE = 0.2  # of each leaky ReLU
RESIDUAL_SCALE = 0.2
COLOURS = 3


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class DenseBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        for index, outputs in enumerate([growth] * 4 + [features]):
            self.add_module(f"conv{index + 1}", _conv(features + index * growth, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        seen = x
        for conv in growing:
            seen = torch.cat([seen, functional.leaky_relu(conv(seen), SLOPE)], 1)
        return x.add(last(seen), alpha=RESIDUAL_SCALE)


class ResidualInResidual(nn.Sequential):  # type: ignore[misc]
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        for number in (1, 2, 3):
            self.add_module(f"rdb{number}", DenseBlock(features, growth))

    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x), alpha=RESIDUAL_SCALE)


class RRDBNet(nn.Module):  # type: ignore[misc]
    """ESRGAN (Wang et al. 2018). Real-ESRGAN's x2 and x1 first `unshuffle` pixels into channels."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config, features = config, config.features
        self.conv_first = _conv(COLOURS * config.unshuffle**2, features)
        blocks = (ResidualInResidual(features, config.growth) for _ in range(config.blocks))
        self.body = nn.Sequential(*blocks)
        self.conv_body = _conv(features, features)
        self.upsamplers = [_conv(features, features) for _ in range(config.upsamplers)]
        for number, conv in enumerate(self.upsamplers, 1):
            self.add_module(f"conv_up{number}", conv)
        self.conv_hr = _conv(features, features)
        self.conv_last = _conv(features, COLOURS)

    def forward(self, image: Tensor) -> Tensor:
        x: Tensor = self.conv_first(functional.pixel_unshuffle(image, self.config.unshuffle))
        x = x + self.conv_body(self.body(x))
        for conv in self.upsamplers:
            x = functional.interpolate(x, scale_factor=self.config.factor)
            x = functional.leaky_relu(conv(x), SLOPE)
        x = self.conv_last(functional.leaky_relu(self.conv_hr(x), SLOPE))
        return x


class SRVGGNet(nn.Module):  # type: ignore[misc]
    """Real-ESRGAN's compact network, which adds detail to a nearest-neighbour enlargement."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config, features = config, config.features
        self.body = nn.Sequential()
        for inputs in [COLOURS] + [features] * config.blocks:
            self.body.append(_conv(inputs, features)).append(nn.PReLU(features))
        self.body.append(_conv(features, COLOURS * config.scale**2))

    def forward(self, image: Tensor) -> Tensor:
        enlarged: Tensor = functional.interpolate(image, scale_factor=self.config.scale)
        return enlarged + functional.pixel_shuffle(self.body(image), self.config.scale)


class UpscalerNetwork(Network):
    """An upscaler. Its config has the `scale`, and an `unshuffle` that divides an input's sides."""

    role = "upscale"
    is_convolutional = True
    reference = TorchReference(
        lambda module, inputs: {"upscaled": module(inputs["image"])}, {"image": unit_pixels}
    )
    module: ClassVar[type[torch.nn.Module]]

    def make_skeleton(self) -> Module:
        return self.module(SimpleNamespace(**self.component.config))

    def interface(self) -> dict[str, int]:
        sizes = {"scale": self.config.scale, "side_multiple": self.config.unshuffle}
        return {"image": COLOURS, "upscaled": COLOURS, **sizes}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        batch, _, *sides = dimensions = sizes.pixels(COLOURS, self.config.unshuffle)
        larger = (s * self.config.scale if isinstance(s, int) else f"upscaled_{s}" for s in sides)
        y = self._upscaled(layers, layers.graph.input("image", dimensions))
        layers.graph.output("upscaled", y, [batch, COLOURS, *larger])

    @abstractmethod
    def _upscaled(self, layers: Layers, image: str) -> str: ...


class Esrgan(UpscalerNetwork):
    class_names = ("EsrganUpscaler",)
    module = RRDBNet

    def _upscaled(self, layers: Layers, image: str) -> str:
        op, model = layers.op, self.skeleton
        if (factor := self.config.unshuffle) > 1:
            # A colour at a time, which gives torch's order. With a Gather, OpenVINO goes wrong.
            planes = op("SpaceToDepth", op("Reshape", image, [-1, 1, 0, 0]), blocksize=factor)
            image = op("Reshape", planes, [-1, COLOURS * factor**2, 0, 0])
        x = first = layers.conv(model.conv_first, layers.enter(image))
        for block in model.body:
            y = x
            for dense in block:
                y = _dense_block(layers, dense, y)
            x = _with_residual(layers, block, x, y)
        x = op("Add", first, layers.conv(model.conv_body, x))
        for conv in model.upsamplers:
            x = _activated_conv(layers, conv, layers.upsample(x, factor=self.config.factor))
        return layers.leave(layers.conv(model.conv_last, _activated_conv(layers, model.conv_hr, x)))

    def other_names(self) -> AliasesOf:
        """Return ESRGAN's later names, and its first, which number the layers of one sequence."""
        blocks, upsamplers = self.config.blocks, self.config.upsamplers
        dense = r"body\.(\d+)\.rdb(\d)\.(conv\d)"
        renames = [
            (dense, r"RRDB_trunk.\1.RDB\2.\3"),
            ("conv_body", "trunk_conv"),
            ("conv_up", "upconv"),
            ("conv_hr", "HRconv"),
            # The matching has dropped the `model.` before these.
            ("conv_first", "0"),
            (dense, r"1.sub.\1.RDB\2.\3.0"),
            ("conv_body", f"1.sub.{blocks}"),
            *((f"conv_up{number}", str(3 * number)) for number in range(1, upsamplers + 1)),
            ("conv_hr", str(3 * upsamplers + 2)),
            ("conv_last", str(3 * upsamplers + 4)),
        ]
        return lambda name: [Alias(re.sub(*pair, name)) for pair in renames]


class Compact(UpscalerNetwork):
    class_names = ("CompactUpscaler",)
    module = SRVGGNet

    def _upscaled(self, layers: Layers, image: str) -> str:
        op, scale = layers.op, self.config.scale
        x = layers.enter(image)
        for layer in self.skeleton.body:
            if isinstance(layer, torch.nn.PReLU):
                with layers.inside(layer):
                    x = op("PRelu", x, layers.parameter(layer, "weight", 3 - layers.channel_axis))
            else:
                x = layers.conv(layer, x)
        # Shuffled into pixels, these copies of each colour are the nearest-neighbour enlargement.
        copies = op("Gather", image, np.arange(COLOURS).repeat(scale**2), axis=1)
        x = op("Add", layers.leave(x), copies)
        return op("DepthToSpace", x, blocksize=scale, mode="CRD") if scale > 1 else x


def _dense_block(layers: Layers, block: Module, x: str) -> str:
    *growing, last = block.children()
    seen = x
    with layers.inside(block):
        for conv in growing:
            new = _activated_conv(layers, conv, seen)
            seen = layers.op("Concat", seen, new, axis=layers.channel_axis)
    return _with_residual(layers, block, x, layers.conv(last, seen))


def _with_residual(layers: Layers, block: Module, x: str, residual: str) -> str:
    with layers.inside(block):
        return layers.op("Add", x, layers.op("Mul", residual, RESIDUAL_SCALE))


def _activated_conv(layers: Layers, conv: Module, x: str) -> str:
    with layers.inside(conv):
        return layers.op("LeakyRelu", layers.conv(conv, x), alpha=SLOPE)
