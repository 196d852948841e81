"""Layers for the CPU kernels. Each is a node of its own, and the runtime fuses them as it loads."""

import itertools
from collections.abc import Sequence
from typing import Any

from ortdiffusion.export.layers import LEAST_LENGTH, Layers, Module, Rotate, epsilon_of
from ortdiffusion.export.layers.rotary import Rotation
from ortdiffusion.export.layers.tuned import ChannelsLastLayers
from ortdiffusion.onnxgraph import KERNELS_DOMAIN, RMS_NORM
from ortdiffusion.onnxgraph.layouts import STRIP


class KernelLayers(ChannelsLastLayers):
    matmul: Any  # a `KernelMatmul`, whose module needs torch

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._doubled: dict[str, str] = {}  # each upsampled map's source

    def upsample(self, x: str, sides: str | None = None, factor: int = 2) -> str:
        y = super().upsample(x, sides, factor)
        if factor == 2 and sides is None:
            self._doubled[y] = x
        return y

    def conv(self, module: Module, x: str, pads: list[int] | None = None) -> str:
        is_usual = (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
        if x in self._doubled and is_usual and not pads:  # as in TAESD
            return self.upsampled_conv(module, self._doubled[x], None)
        return super().conv(module, x, pads)

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        if not self.matmul.can_upsample(module):
            return Layers._upsampled_conv(self, module, x, sides)
        sides = sides or self.op("Mul", self.sides(x), 2)
        return str(self.matmul.conv(module, x, [1] * 4, sides))

    def group_norm(self, module: Module, x: str, silu: bool = False) -> str:
        # In the shape that the other graphs store them in.
        affine = (self.parameter(module, name, trailing_axes=2) for name in ("weight", "bias"))
        with self.inside(module):
            return self.op(
                "GroupNorm",
                *(x, *affine),
                domain=KERNELS_DOMAIN,
                groups=module.num_groups,
                epsilon=float(module.eps),
                activation=int(silu),
            )

    def pixel_norm(self, module: Module, x: str) -> str:
        gain, epsilon = self.pixel_gain(module, 2), LEAST_LENGTH**2 / len(module.gamma)
        with self.inside(module):
            gain = self.op("Reshape", gain, [-1])
            return self.op(RMS_NORM, x, gain, axis=-1, epsilon=epsilon, stash_type=1)


class MatrixKernelLayers(Layers):
    """A transformer's layers. Any convolution stays ONNX Runtime's."""

    matmul: Any  # a `KernelLinears`

    def split_linear(self, module: Module, x: str, widths: Sequence[int]) -> list[str]:
        """Write a node for each piece, so that what follows it can be fused."""
        if self.graph.in_precise_scope or any(width % STRIP for width in widths):
            return super().split_linear(module, x, widths)
        ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return [
            self.site(module, "linear", x, self.matmul.outputs(module, x, *rows), rows=list(rows))
            for rows in ends
        ]

    def rotary_norm(self, norm: Module, x: str, rotate: Rotate, heads: int, width: int) -> str:
        assert isinstance(rotate, Rotation)
        return self.op(
            "RotaryNorm",
            *(x, "" if norm is None else self.parameter(norm, "weight"), rotate.cos, rotate.sin),
            domain=KERNELS_DOMAIN,
            epsilon=norm and epsilon_of(norm),
            interleaved=int(rotate.interleaved),
        )

    def shared_heads(self, x: str, heads: int, sharing: int, width: int) -> str:
        return x
