"""The graphs of ESRGAN, Real-ESRGAN and the compact SRVGG. Both ends are RGB from 0 to 1."""

import re
from abc import abstractmethod
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks.add_ons import upscaler_modules as modules
from ortdiffusion.export.networks.add_ons.upscaler_modules import COLOURS, RESIDUAL_SCALE, SLOPE
from ortdiffusion.export.networks.network import Network, Sizes, TorchTensors
from ortdiffusion.export.networks.streaming import load_module
from ortdiffusion.export.sources.weights.names import Alias, AliasesOf


class Upscaler(Network):
    """Its config has the `scale`, and the `unshuffle` that its input's sides are a multiple of."""

    role = "upscale"
    is_convolutional = True
    own_options = ()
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

    def other_names(self) -> AliasesOf:
        return lambda name: []

    def load_reference(self) -> Module:
        return load_module(self.make_skeleton, self.read, streams=False)

    def run_reference(self, module: Module, inputs: TorchTensors) -> TorchTensors:
        return {"upscaled": module(inputs["image"])}

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        return rng.random(shape, np.float32)


class Esrgan(Upscaler):
    class_names = ("EsrganUpscaler",)
    module = modules.RRDBNet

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
        """ESRGAN's later names, and its first ones, which number the layers of one sequence."""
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


class Compact(Upscaler):
    class_names = ("CompactUpscaler",)
    module = modules.SRVGGNet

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
