"""ESRGAN, Real-ESRGAN and the compact SRVGG. Both ends of a graph are RGB from 0 to 1.

Their files have no config, so the tensors tell the architecture and the scale. No library has
these networks, so their torch modules are here too.
"""

import dataclasses
import logging
import math
import re
from abc import abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.models.family import AddOnSource
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, unit_pixels
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.methods import FLOATS, PACKED
from ortdiffusion.export.sources.checkpoint import Checkpoint, kind_among
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import AddOn

log = logging.getLogger(__name__)

_SLOPE = 0.2  # of each leaky ReLU
_RESIDUAL_SCALE = 0.2
_COLOURS = 3
_REMEDY = "Use an ESRGAN, Real-ESRGAN or compact (SRVGG) upscaler."
# Other networks that are published among upscalers, by a tensor that tells each from the later.
_OTHERS = {
    r"\.RDB\d\.conv1x1\.": "ESRGAN+",
    r"^f_HR_conv1\.": "SPSR",
    r"^model\.1\.sub\.0\.res\.|^recon_trunk\.|^body\.0\.conv1\.weight": "SRResNet or EDSR",
    r"^layers\.0\.residual_group\.overlap_attn\.": "HAT",
    r"^layers\.0\.residual_group\.blocks\.": "SwinIR, or a relative of it",
    r"^layers\.0\.swin1\.": "DRCT",
    r"^before_RG\.": "DAT or RGT",
    r"^block_1\.c1_r\.": "SPAN",
    r"^feats\.1\.lk\.": "PLKSR",
    r"^residual_layer\.0\.residual_layer\.": "Omni-SR",
    r"^unet1\.conv1\.conv\.": "Real-CUGAN",
    r"^m_head\.0\.": "SCUNet",
    r"^stylegan_decoder\.": "GFPGAN",
    r"^idx_pred_layer\.": "CodeFormer",
}
_DENSE_BLOCK = r"(?:body|RRDB_trunk|model\.1\.sub)\.(\d+)\.(?:rdb|RDB)\d\."
# What wraps a generator, as a file may hold others and a discriminator too. It numbers no block.
_WRAPPER = re.compile(rf"((?:[^.\d][^.]*\.)*?)(?:{_DENSE_BLOCK}|(?:conv_first|body\.0)\.weight$)")
# As in `RRDB_x3`, `ESRGANx3` and `anime-3x`, but not in `remix3` or `conv3x3`.
_SCALE_IN_NAME = re.compile(r"(?:(?<![a-z\d])|(?i:gan|net))[xX](\d+)|(?<!\d)(\d)[xX](?![a-z\d])")


class DenseBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        for index, outputs in enumerate([growth] * 4 + [features]):
            self.add_module(f"conv{index + 1}", _conv(features + index * growth, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        seen = x
        for conv in growing:
            seen = torch.cat([seen, functional.leaky_relu(conv(seen), _SLOPE)], 1)
        return x.add(last(seen), alpha=_RESIDUAL_SCALE)


class ResidualInResidual(nn.Sequential):  # type: ignore[misc]
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        for number in (1, 2, 3):
            self.add_module(f"rdb{number}", DenseBlock(features, growth))

    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x), alpha=_RESIDUAL_SCALE)


class RRDBNet(nn.Module):  # type: ignore[misc]
    """ESRGAN (Wang et al. 2018). Real-ESRGAN's x2 and x1 first `unshuffle` pixels into channels."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config, features = config, config.features
        self.conv_first = _conv(_COLOURS * config.unshuffle**2, features)
        blocks = (ResidualInResidual(features, config.growth) for _ in range(config.blocks))
        self.body = nn.Sequential(*blocks)
        self.conv_body = _conv(features, features)
        self.upsamplers = [_conv(features, features) for _ in range(config.upsamplers)]
        for number, conv in enumerate(self.upsamplers, 1):
            self.add_module(f"conv_up{number}", conv)
        self.conv_hr = _conv(features, features)
        self.conv_last = _conv(features, _COLOURS)

    def forward(self, image: Tensor) -> Tensor:
        x: Tensor = self.conv_first(functional.pixel_unshuffle(image, self.config.unshuffle))
        x = x + self.conv_body(self.body(x))
        for conv in self.upsamplers:
            x = functional.interpolate(x, scale_factor=self.config.factor)
            x = functional.leaky_relu(conv(x), _SLOPE)
        x = self.conv_last(functional.leaky_relu(self.conv_hr(x), _SLOPE))
        return x


class SRVGGNet(nn.Module):  # type: ignore[misc]
    """Real-ESRGAN's compact network, which adds detail to a nearest-neighbour enlargement."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config, features = config, config.features
        self.body = nn.Sequential()
        for inputs in [_COLOURS] + [features] * config.blocks:
            self.body.append(_conv(inputs, features)).append(nn.PReLU(features))
        self.body.append(_conv(features, _COLOURS * config.scale**2))

    def forward(self, image: Tensor) -> Tensor:
        enlarged: Tensor = functional.interpolate(image, scale_factor=self.config.scale)
        return enlarged + functional.pixel_shuffle(self.body(image), self.config.scale)


class UpscalerNetwork(Network):
    """An upscaler. Its config has the `scale`, and an `unshuffle` that divides an input's sides."""

    role = "upscale"
    is_convolutional = True
    methods = FLOATS | PACKED
    bf16_bound = 0.01  # about 45 dB. Nothing follows that would hide its errors.
    reference = TorchReference(
        lambda module, inputs: {"upscaled": module(inputs["image"])}, {"image": unit_pixels}
    )
    module: ClassVar[type[torch.nn.Module]]

    def make_skeleton(self) -> Module:
        return self.module(SimpleNamespace(**self.component.config))

    def interface(self) -> dict[str, int]:
        sizes = {"scale": self.config.scale, "side_multiple": self.config.unshuffle}
        return {"image": _COLOURS, "upscaled": _COLOURS, **sizes}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        batch, _, *sides = dimensions = sizes.pixels(_COLOURS, self.config.unshuffle)
        larger = (s * self.config.scale if isinstance(s, int) else f"upscaled_{s}" for s in sides)
        y = self._upscaled(layers, layers.graph.input("image", dimensions))
        layers.graph.output("upscaled", y, [batch, _COLOURS, *larger])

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
            image = op("Reshape", planes, [-1, _COLOURS * factor**2, 0, 0])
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

    def other_names(self, name: str) -> list[Alias]:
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
        return [Alias(re.sub(pattern, other, name)) for pattern, other in renames]


class Compact(UpscalerNetwork):
    class_names = ("CompactUpscaler",)
    module = SRVGGNet

    def _upscaled(self, layers: Layers, image: str) -> str:
        op, scale = layers.op, self.config.scale
        x = layers.enter(image)
        for layer in self.skeleton.body:
            if isinstance(layer, torch.nn.PReLU):
                with layers.inside(layer):
                    slopes, axes = layers.parameter(layer, "weight"), 3 - layers.channel_axis
                    x = op("PRelu", x, op("Reshape", slopes, [-1, *[1] * axes]))
            else:
                x = layers.conv(layer, x)
        # Shuffled into pixels, these copies of each colour are the nearest-neighbour enlargement.
        copies = op("Gather", image, np.arange(_COLOURS).repeat(scale**2), axis=1)
        x = op("Add", layers.leave(x), copies)
        return op("DepthToSpace", x, blocksize=scale, mode="CRD") if scale > 1 else x


_NETWORKS = {network.class_names[0]: network for network in (Esrgan, Compact)}


class Upscaler(AddOnSource):
    class_names = tuple(_NETWORKS)

    def __init__(self, component: Component, options: ExportOptions) -> None:
        weights = {name: _generator(file) for name, file in component.source.weights.items()}
        remedy = f"It may be a variant that isn't supported. {_REMEDY}"
        file = Component(dataclasses.replace(component.source, weights=weights), remedy=remedy)
        network = _NETWORKS[component.class_name](file)
        self.networks, self.manifest_entry = {"upscaler": network}, AddOn("upscaler")
        self.downscale = network.config.unshuffle

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        file = _generator(file)
        if title := kind_among(file.tensors, _OTHERS):
            raise _unsupported(file, f"has the architecture of {title}")
        if {"conv0.weight", "conv1.weight_orig"} <= file.tensors.keys():
            raise ModelError(
                f"{file.label} is a discriminator, which only training uses. Use the file of the "
                "same release that has no netD or net_d in its name."
            )
        if blocks := _numbers(file, _DENSE_BLOCK):
            return _esrgan_config(file, max(blocks) + 1)
        if len(file.shape_of("body.0")) == 4:
            return _compact_config(file)
        return None


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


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
        return layers.op("Add", x, layers.op("Mul", residual, _RESIDUAL_SCALE))


def _activated_conv(layers: Layers, conv: Module, x: str) -> str:
    with layers.inside(conv):
        return layers.op("LeakyRelu", layers.conv(conv, x), alpha=_SLOPE)


def _generator(file: Checkpoint) -> Checkpoint:
    """Return the upscaler's own tensors. Of several sets, the averaged one is the better."""
    wrappers = {match[1] for name in file.tensors if (match := _WRAPPER.match(name))}
    if not wrappers or "" in wrappers:
        return file
    averaged = {name for name in wrappers if re.search(r"(?<![a-z])(ema|EMA)(?![a-z])", name)}
    if len(best := averaged or wrappers) > 1:
        raise file.ambiguity(name.removesuffix(".") for name in best)
    return file.under(best.pop())


def _esrgan_config(file: Checkpoint, blocks: int) -> dict[str, Any]:
    upsamplers = len(_numbers(file, r"(?:conv_up|upconv)(\d)\."))
    if layers := _numbers(file, r"model\.(\d+)\."):
        # Each upsampler is a resize, a convolution and an activation, among five other layers.
        upsamplers = max(len(layers) - 4, 0)
        if 2 in layers and upsamplers:
            raise _unsupported(file, "is an ESRGAN that upsamples by pixel shuffle")
    first = file.shape_of("conv_first", "model.0")
    last = file.shape_of("conv_last", f"model.{3 * upsamplers + 4}")
    dense = ("body.0.rdb1.conv1", "RRDB_trunk.0.RDB1.conv1", "model.1.sub.0.RDB1.conv1.0")
    grown = file.shape_of(*dense)
    if not len(first) == len(last) == len(grown) == 4:
        raise _unsupported(file, "has ESRGAN's blocks among other layers than ESRGAN's")
    unshuffle = {4 * last[0]: 2, 16 * last[0]: 4}.get(first[1], 1)
    _check_colours(file, first[1] // unshuffle**2, last[0])
    if unshuffle > 2**upsamplers:
        raise _unsupported(file, "is an ESRGAN that shrinks its image")
    factor = 2
    # The authors' code enlarges by three with one such layer, whose tensors are those for two.
    if (upsamplers, unshuffle) == (1, 1) and _is_named_for_three(file.label):
        log.info("By its name it enlarges by 3. Its tensors would be the same for 2.")
        factor = 3
    sizes = {"features": first[0], "growth": grown[0], "blocks": blocks, "upsamplers": upsamplers}
    scales = {"scale": factor**upsamplers // unshuffle, "factor": factor, "unshuffle": unshuffle}
    return {"_class_name": Esrgan.class_names[0], **sizes, **scales}


def _is_named_for_three(name: str) -> bool:
    """Return whether a file's name gives 3 as its scale, and not 2. A leading one decides."""
    if leading := re.match(r"(\d+)x", name, re.IGNORECASE):
        return leading[1] == "3"
    scales = {"".join(groups) for groups in _SCALE_IN_NAME.findall(name)}
    return "3" in scales and "2" not in scales


def _compact_config(file: Checkpoint) -> dict[str, Any] | None:
    if not all(re.fullmatch(r"body\.\d+\.\w+", name) for name in file.tensors):
        if len(file.shape_of("body.1")) != 1:
            return None
    elif not file.shape_of("body.1"):
        raise ModelError(
            f"{file.label} is a compact upscaler without PReLU, and a file can't tell which other "
            "activation it was trained with. Use one with PReLU, as Real-ESRGAN's own are."
        )
    layers = max(_numbers(file, r"body\.(\d+)\."))
    first, last = file.shape_of("body.0"), file.shape_of(f"body.{layers}")
    if len(last) != 4:
        raise ModelError(f"{file.label} is a compact upscaler without its end. Get the file again.")
    scale = max(math.isqrt(last[0] // first[1]), 1)
    _check_colours(file, first[1], last[0] / scale**2)
    sizes = {"features": first[0], "blocks": layers // 2 - 1, "scale": scale, "unshuffle": 1}
    return {"_class_name": Compact.class_names[0], **sizes}


def _numbers(file: Checkpoint, pattern: str) -> set[int]:
    """Return the numbers that the pattern's group finds at the start of the tensors' names."""
    return {int(match[1]) for name in file.tensors if (match := re.match(pattern, name))}


def _check_colours(file: Checkpoint, inputs: int, outputs: float) -> None:
    if not inputs == outputs == _COLOURS:
        raise ModelError(
            f"{file.label} is an upscaler from {inputs} to {outputs:g} channels, and only RGB ones "
            "are supported. Use one of those: it enlarges grey and transparent images too."
        )


def _unsupported(file: Checkpoint, fault: str) -> ModelError:
    return ModelError(f"{file.label} {fault}, which isn't supported. {_REMEDY}")
