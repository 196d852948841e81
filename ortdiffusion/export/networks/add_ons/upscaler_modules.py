"""Upscalers as torch modules, under Real-ESRGAN's names. diffusers has no classes for them."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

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
