"""The layers of a network as the CPU kernels' operators, over the same weights."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortdiffusion.export.layers import Matmul, Module
from ortdiffusion.export.precision.blocks import BlockMatmul
from ortdiffusion.export.precision.calibrated import CONVOLUTIONS, LEVELS, TINY
from ortdiffusion.export.precision.converted import BFloat16Matmul, Matrix, ReducedMatmul
from ortdiffusion.export.precision.int8_layers import CalibratedMatmul
from ortdiffusion.export.precision.rotated import RotatedInt8Matmul
from ortdiffusion.onnxgraph import KERNELS_DOMAIN
from ortdiffusion.onnxgraph.builder import BFLOAT16, FLOAT, INT8
from ortdiffusion.runtime.kernels.modes import ATTENTION_BLOCK, INSTRUCTION_SETS, INT16, Mode

_NARROW_LEVELS = Mode(INSTRUCTION_SETS["avx2"]).signed_levels


def simulate_attention(module: Module, tokens: Tensor) -> Tensor:
    """Return diffusers' self-attention as the kernels compute it in int8, on a CPU without VNNI."""
    return torch.stack([module.to_out[0](_attended(module, row)) for row in tokens])


def _attended(module: Module, tokens: Tensor) -> Tensor:
    projections = (module.to_q, module.to_k, module.to_v)
    q, k, v = (to(tokens).unflatten(1, (module.heads, -1)).transpose(0, 1) for to in projections)
    query_mean, value_mean = q.mean(1, keepdim=True), v.mean(1, keepdim=True)
    k = k - k.mean(1, keepdim=True)
    scores = _rounded(q - query_mean, 2, LEVELS) @ _rounded(k, 2, _NARROW_LEVELS).mT
    weights = ((scores + query_mean @ k.mT) * module.scale).softmax(2)
    weights = torch.cat([_rounded(w, 2, 2 * LEVELS) for w in weights.split(ATTENTION_BLOCK, 2)], 2)
    blocks = (v - value_mean).split(ATTENTION_BLOCK, 1)
    v = torch.cat([_rounded(block, 1, _NARROW_LEVELS) for block in blocks], 1)
    return (weights @ v / weights.sum(2, keepdim=True) + value_mean).transpose(0, 1).flatten(1)


def _rounded(x: Tensor, axis: int, levels: int) -> Tensor:
    step = x.abs().amax(axis, keepdim=True).clamp(min=TINY) / levels
    return (x / step).round() * step


def _attention(writer: Matmul, operands: Sequence[str], heads: int, format: int) -> str:
    name, settings = writer.graph.fresh_name("attention"), {"num_heads": heads, "format": format}
    return writer.op("MultiHeadAttention", *operands, name=name, domain=KERNELS_DOMAIN, **settings)


class KernelMatmul(CalibratedMatmul):
    """A writer of channels-last nodes. Without a scheme, every layer is in bf16."""

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        name, shape = self.parameters.name_of(module), module.weight.shape
        outputs, indices = shape[0] // len(suffixes), range(len(suffixes))
        weights: Sequence[Sequence[str]]
        if self.kind_of(module):
            balance = self.balance(module)
            shares = (self.linear_weights(module, suffixes, index) for index in indices)
            weights = [(weight, bias, balance, steps, sums) for weight, bias, steps, sums in shares]
        elif dtype := self.type_of(f"{name}.weight", (outputs, shape[1])):
            weights = [self._float_share(module, suffixes, index, dtype) for index in indices]
        else:
            return super().linear(module, x, suffixes)
        with self.parameters.inside(module):
            return [self._node(x, share, channels=outputs) for share in weights]

    def conv(self, module: Module, x: str, pads: list[int], sides: str | None = None) -> str:
        """Write a convolution. With `sides`, the map is first upsampled to them."""
        with self.parameters.inside(module):
            if self.kind_of(module) in CONVOLUTIONS:
                weight, shares, sums = self.conv_weights(module)
                steps = self.op("Mul", shares, self.per_channel(module, "output_steps"))
                balance = self.op("Reciprocal", self.per_channel(module, "input_steps"))
            elif self.kind_of(module):
                weight, steps, balance, sums = self.widened_weights(module)
            else:
                weight, steps, balance, sums = self.packed_conv(module), "", "", ""
            return self._node(
                x,
                (weight, self.conv_bias(module) or "", balance, steps, sums, sides or ""),
                channels=module.out_channels,
                kernel=module.kernel_size[0],
                stride=module.stride[0],
                pad_before=pads[0],
                pad_after=pads[-1],
            )

    def can_upsample(self, module: Module) -> bool:
        dtype = self.type_of(self.parameters.name_of(module), module.weight.shape)
        return bool(self.kind_of(module)) or dtype == BFLOAT16

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        module = self.graph.module
        is_int8 = self.scheme is not None and module in self.scheme.kinds
        if bias is not None or self.graph.in_precise_scope or self.is_exact(module):
            return super().attention(query, key, value, heads, width, bias)
        return _attention(self, (query, key, value), heads, INT8 if is_int8 else BFLOAT16)

    def _float_share(
        self, module: Module, suffixes: tuple[str, ...], index: int, dtype: int
    ) -> tuple[str, ...]:
        name = self.share(module, "weight", suffixes, index)
        weight = self.pack(name, self.graph.weights[name].as_type(dtype))
        return weight, "" if module.bias is None else self.share(module, "bias", suffixes, index)

    def _node(self, x: str, inputs: Sequence[str], **attributes: Any) -> str:
        return self.op("PackedConv", x, *inputs, domain=KERNELS_DOMAIN, **attributes)


class KernelFloats(KernelMatmul):
    """A writer of the same nodes, with every layer in fp32."""

    def is_exact(self, layer: str) -> bool:
        return True


class KernelLinears(ReducedMatmul):
    """A writer of a transformer's layers, over the matrices that another writer stores."""

    @abstractmethod
    def matrix(self, name: str, inputs: int, outputs: int) -> Matrix: ...

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if self.graph.in_precise_scope:
            return super().linear(module, x, suffixes)
        return [self.outputs(module, x, 0, module.out_features)]

    def outputs(self, module: Module, x: str, first: int, stop: int) -> str:
        """Return some of a linear layer's outputs."""
        name = self.parameters.parameter(module, "weight")
        matrix = self.matrix(name, module.in_features, module.out_features)
        bias = "" if module.bias is None else self.parameters.parameter(module, "bias")
        with self.parameters.inside(module):
            return self.op(
                "Linear",
                *(x, matrix.weight, bias, matrix.balance, matrix.steps, matrix.scales),
                domain=KERNELS_DOMAIN,
                first=first,
                channels=stop - first,
            )

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        format = FLOAT if self.graph.in_precise_scope else INT16
        return _attention(self, (query, key, value, bias or ""), heads, format)


class KernelBFloat16(KernelLinears, BFloat16Matmul):
    matrix = BFloat16Matmul.matrix


class KernelBlocks(KernelLinears, BlockMatmul):
    matrix = BlockMatmul.matrix


class KernelRotatedInt8(KernelLinears, RotatedInt8Matmul):
    matrix = RotatedInt8Matmul.matrix
