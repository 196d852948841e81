"""Channels last throughout, with the fused operators that only the CUDA provider has.

An unfused graph spells each of them out, and gives the result the same name. fp16's ranges are
measured on that, on the CPU.
"""

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.tuned import TunedLayers
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, Dimensions
from ortdiffusion.onnxgraph.layouts import TO_CHANNELS_FIRST, TO_CHANNELS_LAST

_SPLIT_GELU_WIDTHS = (2560, 5120, 6144, 10240, 12288)  # the kernel is compiled for these


class CudaLayers(TunedLayers):
    channel_axis = 3

    def enter(self, x: str) -> str:
        return self.op("Transpose", x, perm=TO_CHANNELS_LAST)

    def leave(self, x: str) -> str:
        return self.op("Transpose", x, perm=TO_CHANNELS_FIRST)

    def map_dimensions(self, outside: Dimensions) -> Dimensions:
        return [outside[axis] for axis in TO_CHANNELS_LAST]

    def sides(self, x: str) -> str:
        return self.graph.shape(x, 1, 3)

    def per_channel(self, values: str) -> str:
        return self.op("Unsqueeze", values, [1, 2])

    def to_tokens(self, x: str, channels: int) -> str:
        return self.op("Reshape", x, [0, -1, channels])

    def to_map(self, tokens: str, channels: int, sides: str) -> str:
        return self.graph.reshape(tokens, 0, sides, channels)

    def upsample(self, x: str, sides: str | None = None, factor: int = 2) -> str:
        return self.enter(super().upsample(self.leave(x), sides, factor))

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        """Upsample first, since the taps' sums would double a decoder's memory on the card."""
        return Layers._upsampled_conv(self, module, x, sides)

    def _conv(self, module: Module, x: str, pads: list[int]) -> str:
        with self.inside(module):
            result = self.graph.fresh_name("NhwcConv")
            if not self.graph.fused:
                return self._named(result, super()._conv(module, self.leave(x), pads))
            name, weight = self.take(module, "weight")
            shape = tuple(weight.shape[axis] for axis in TO_CHANNELS_LAST)
            weight = weight.mapped(lambda values: values.transpose(TO_CHANNELS_LAST), shape=shape)
            bias = [] if module.bias is None else [self.parameter(module, "bias")]
            return self.op(
                "NhwcConv",
                *(x, self.graph.weight(name, weight), *bias),
                name=result,
                domain=CONTRIB_DOMAIN,
                kernel_shape=module.kernel_size,
                strides=module.stride,
                pads=pads,
            )

    def group_norm(self, module: Module, x: str, silu: bool = False) -> str:
        with self.inside(module):
            result = self.graph.fresh_name("GroupNorm")
            is_paired = module.num_channels // module.num_groups % 2 == 0  # a thread takes two
            if not (self.graph.fused and is_paired):
                return self._named(result, super().group_norm(module, self.leave(x), silu))
            return self.op(
                "GroupNorm",
                *(x, self.parameter(module, "weight"), self.parameter(module, "bias")),
                name=result,
                domain=CONTRIB_DOMAIN,
                groups=module.num_groups,
                epsilon=float(module.eps),
                activation=int(silu),
                channels_last=1,
            )

    def geglu(self, module: Module, x: str) -> str:
        if module.out_features not in _SPLIT_GELU_WIDTHS:
            return super().geglu(module, x)
        with self.inside(module):
            result = self.graph.fresh_name("BiasSplitGelu")
            if not self.graph.fused:
                return self.op("Identity", Layers.geglu(self, module, x), name=result)
            y = self.matmul.multiply(x, self.parameter(module, "weight"))
            both, bias = self.site(module, "linear", x, y), self.parameter(module, "bias")
            return self.op("BiasSplitGelu", both, bias, name=result, domain=CONTRIB_DOMAIN)

    def _named(self, name: str, channels_first: str) -> str:
        return self.op("Transpose", channels_first, name=name, perm=TO_CHANNELS_LAST)
