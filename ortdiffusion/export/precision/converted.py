"""Matmuls in fp16, bf16, int8 or int4, whose weights are converted with no calibration.

In integers, an input channel with huge activations and tiny weights would multiply its weights'
rounding errors, and drown the activations that share its scale. So every channel's weights are
first brought to the same size, and its activations scaled the other way. An activation is then
large only if its share of the result is, and the error stays a fixed share of the result.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import Matmul, Module, ModuleWeights
from ortdiffusion.export.precision import calibrated
from ortdiffusion.export.precision.calibrated import LEVELS, TINY
from ortdiffusion.export.precision.int8_layers import token_steps
from ortdiffusion.export.precision.qdq import dequantised
from ortdiffusion.onnxgraph import CONTRIB_DOMAIN
from ortdiffusion.onnxgraph.builder import BFLOAT16, FLOAT, FLOAT16, INT8, UINT8, Weight, numpy_type
from ortdiffusion.onnxgraph.layouts import hadamard, to_blocks, to_rotated

# No sum in a matmul exceeds the lengths of its two vectors multiplied: here 32,768.
_TOKEN_LENGTH, _WEIGHT_LENGTH = 256.0, 128.0
_HALF_MASK = -30000.0  # a score of either sign still fits beside it
# As `accuracy_level`. In int8 they get a scale for each block too.
_FP32_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4
_BALANCING_ROUNDS = 3
_ELEMENTS_AT_A_TIME = 1 << 19  # stays in the cache
_HADAMARD = hadamard()
_GROUP = len(_HADAMARD)
# ONNX Runtime passes over all of a product's sums many times, so they should fit in the cache.
_OUTPUTS_AT_ONCE = 256
_ZERO = np.uint8(calibrated.MIDDLE)


class ReducedMatmul(Matmul, ABC):
    """A writer that converts each weight by itself. Matmuls in a precise scope stay in fp32."""

    table_type: ClassVar[int] = BFLOAT16  # Qwen3's published type, so nothing is lost

    def __init__(self, parameters: ModuleWeights) -> None:
        super().__init__(parameters)
        # A weight's pieces are written one after another, so only the last need be kept.
        self._pieces = functools.lru_cache(1)(self.pieces_of)

    def multiply(self, x: str, name: str) -> str:
        if self.graph.in_precise_scope:
            return super().multiply(x, name)
        outputs, inputs = self.graph.weights[name].shape
        return self.reduced_multiply(x, name, inputs, outputs)

    def embedding(self, module: Module, ids: str) -> str:
        name, weight = self.parameters.take(module, "weight")
        dtype = numpy_type(self.table_type)
        table = Weight(weight.shape, self.table_type, lambda: self.parameters.read(name, dtype))
        return self.op("Cast", self.op("Gather", self.graph.weight(name, table), ids), to=FLOAT)

    def piece(self, name: str, suffix: str, shape: tuple[int, ...], dtype: int) -> str:
        """Declare one of the arrays that `convert` makes of a weight."""
        return self.graph.weight(
            name + suffix, Weight(shape, dtype, lambda: self._pieces(name)[suffix])
        )

    def pieces_of(self, name: str) -> dict[str, Array]:
        return self.convert(self.parameters.read(name))

    @abstractmethod
    def convert(self, weight: Array) -> dict[str, Array]:
        """Return what is stored for an [out, in] weight, by the suffix that its name gets."""

    @abstractmethod
    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        """Multiply by a converted weight, from fp32 to fp32."""


class Float16Matmul(ReducedMatmul):
    """fp16 that can't overflow: both factors get a known length, and fp32 scales the result back.

    The nodes that scale one input for several matmuls are equal, and get merged.
    """

    table_type: ClassVar[int] = FLOAT16

    def convert(self, weight: Array) -> dict[str, Array]:
        longest = math.sqrt(np.einsum("oi,oi->o", weight, weight).max())
        scale = 2.0 ** math.frexp(longest / _WEIGHT_LENGTH)[1]  # a power of two rounds nothing
        return {"": (weight / scale).astype(np.float16).T, ".scale": np.array([scale], np.float32)}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        half, divisor = self.normalised(x, [-1])
        y = self.op("MatMul", half, self.piece(name, "", (inputs, outputs), FLOAT16))
        factor = self.op("Mul", divisor, self.piece(name, ".scale", (1,), FLOAT))
        return self.op("Mul", self.op("Cast", y, to=FLOAT), factor)

    def normalised(self, x: str, axes: list[int]) -> tuple[str, str]:
        """Return `x` in fp16 with a known length along these axes, and what it was divided by."""
        length = self.op("Max", self.graph.reduce("ReduceL2", x, axes), TINY)
        divisor = self.op("Div", length, _TOKEN_LENGTH)
        return self.op("Cast", self.op("Div", x, divisor), to=FLOAT16), divisor

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        """Attend in fp16. A network uses a precise scope unless its norms bound the scores."""
        if self.graph.in_precise_scope:
            return super().attention(query, key, value, heads, width, bias)
        # By length and not by peak: ONNX Runtime 1.26 has no ReduceMax of opset 20 for CUDA.
        value, divisor = self.normalised(value, [1, 2])
        query = self.op("Mul", query, width**-0.5)
        query, key = (self.op("Cast", x, to=FLOAT16) for x in (query, key))
        if bias is not None:
            bias = self.op("Cast", self.op("Max", bias, _HALF_MASK), to=FLOAT16)
        mixed = super().attention(query, key, value, heads, width, bias)
        return self.op("Mul", self.op("Cast", mixed, to=FLOAT), divisor)


class BFloat16Matmul(ReducedMatmul):
    """bf16 by plain casts, as in torch's autocast, since it has the range of fp32."""

    def convert(self, weight: Array) -> dict[str, Array]:
        return {"": weight.astype(numpy_type(BFLOAT16)).T}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        weight = self.piece(name, "", (inputs, outputs), BFLOAT16)
        return self.op("Cast", self.op("MatMul", self._narrow(x), weight), to=FLOAT)

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        if self.graph.in_precise_scope:
            return super().attention(query, key, value, heads, width, bias)
        query, key, value = map(self._narrow, (self.op("Mul", query, width**-0.5), key, value))
        bias = bias and self._narrow(bias)
        mixed = super().attention(query, key, value, heads, width, bias)
        return self.op("Cast", mixed, to=FLOAT)

    def _narrow(self, x: str) -> str:
        return self.op("Cast", x, to=BFLOAT16)


class BlockMatmul(ReducedMatmul):
    """Weights in blocks that each have a scale (`MatMulNBits`)."""

    def __init__(
        self, parameters: ModuleWeights, bits: int, block: int, rounds_activations: bool = True
    ) -> None:
        super().__init__(parameters)
        self._accuracy = _INT8_ACTIVATIONS if rounds_activations else _FP32_ACTIVATIONS
        self.bits, self.block = bits, block

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        blocks = math.ceil(inputs / self.block)
        return self.block_multiply(
            self.op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT)),
            self.piece(name, "", (outputs, blocks, self.block * self.bits // 8), UINT8),
            self.piece(name, ".scales", (outputs, blocks), FLOAT),
            inputs,
            outputs,
        )

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        return self.op(
            "MatMulNBits",
            *(x, levels, scales),
            domain=CONTRIB_DOMAIN,
            K=inputs,
            N=outputs,
            bits=self.bits,
            block_size=self.block,
            accuracy_level=self._accuracy,
        )

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        balance = channel_sizes(values)
        evenly = _reciprocal(balance)
        chunks = values.split(max(_ELEMENTS_AT_A_TIME // values.shape[1], 1))
        levels, scales = zip(*(self._round(chunk * evenly) for chunk in chunks), strict=True)
        pieces = {"": np.concatenate(levels), ".scales": np.concatenate(scales)}
        return pieces | {".balance": balance.numpy()}

    def _round(self, rows: torch.Tensor) -> tuple[Array, Array]:
        if missing := -rows.shape[1] % self.block:
            rows = torch.nn.functional.pad(rows, (0, missing))
        blocks = rows.unflatten(1, (-1, self.block))
        low, high = blocks.amin(2), blocks.amax(2)
        # The largest weight takes the lowest level, which has no positive twin.
        zero = 1 << (self.bits - 1)
        scales = torch.where(-low > high, low, high) / -zero
        blocks.mul_(_reciprocal(scales)[..., None]).add_(zero).round_().clamp_(0, 2 * zero - 1)
        return to_blocks(blocks.to(torch.uint8).numpy(), self.bits), scales.numpy()


class CudaBlockMatmul(BlockMatmul, Float16Matmul):
    """The same weights with fp16 activations, which CUDA needs to reach its tensor cores."""

    table_type = ReducedMatmul.table_type

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        op = self.op
        # A row is longest if every level is at its extreme. This is worked out while loading.
        longest_block = math.sqrt(self.block) * 2 ** (self.bits - 1)
        lengths = op("Max", self.graph.reduce("ReduceL2", scales, [1]), TINY)
        row_divisors = op("Mul", lengths, longest_block / _WEIGHT_LENGTH)
        half_scales = op("Cast", op("Div", scales, row_divisors), to=FLOAT16)

        half, divisor = self.normalised(x, [-1])
        y = op("Cast", super().block_multiply(half, levels, half_scales, inputs, outputs), to=FLOAT)
        return op("Mul", op("Mul", y, divisor), op("Reshape", row_divisors, [outputs]))


class WeightOnlyMatmul(ReducedMatmul):
    """int8 weights behind DequantizeLinear, with a scale for each output. Activations stay fp32."""

    table_type = Float16Matmul.table_type  # more compilers take it than bf16

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        balance = channel_sizes(values)
        values = values * _reciprocal(balance)
        steps = (calibrated.largest(values, (1,)) / LEVELS).clamp(min=TINY)
        levels = values.div_(steps[:, None]).round_().to(torch.int8)
        return {"": levels.T.numpy(), "_steps": steps.numpy(), ".balance": balance.numpy()}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        x = self.op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT))
        levels = self.piece(name, "", (inputs, outputs), INT8)
        steps = self.piece(name, "_steps", (outputs,), FLOAT)
        return self.op("MatMul", x, dequantised(self.graph, levels, steps, axis=1))


class RotatedInt8Matmul(ReducedMatmul):
    """int8 with a scale for each token and each output.

    One outlier would set a token's scale. So each group of balanced channels is rotated by a
    Hadamard matrix, and the weights the same way (Ashkboos et al. 2024). The result is unchanged,
    and an outlier is spread over its whole group.
    """

    def __init__(self, parameters: ModuleWeights) -> None:
        super().__init__(parameters)
        # Weights that read the same value have one balance, so that it is quantised once.
        self._siblings: dict[str, tuple[str, ...]] = {}
        self._balance = functools.lru_cache(1)(self._find_balance)
        self._quantised: dict[tuple[str, tuple[str, ...]], tuple[str, str]] = {}

    def share_input(self, modules: Sequence[Module]) -> None:
        names = tuple(f"{self.parameters.name_of(module)}.weight" for module in modules)
        self._siblings |= dict.fromkeys(names, names)

    def pieces_of(self, name: str) -> dict[str, Array]:
        balance = self._balance(self._siblings.get(name, (name,)))
        balanced = torch.from_numpy(self.parameters.read(name)) * _reciprocal(balance)
        return self.convert(balanced.numpy()) | {".balance": balance.numpy()}

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        if missing := -values.shape[1] % _GROUP:
            values = torch.nn.functional.pad(values, (0, missing))
        rotated = (values.reshape(-1, _GROUP) @ torch.tensor(_HADAMARD).float()).view(values.shape)
        steps = calibrated.unsaturated_steps(rotated[..., None])
        levels = rotated.mul_(_reciprocal(steps)[:, None]).round_().to(torch.int8)
        return to_rotated(levels.numpy(), steps.numpy(), _OUTPUTS_AT_ONCE)

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        graph, key = self.graph, (x, self._siblings.get(name, (name,)))
        del graph.weights[name]  # only its pieces are stored
        if key not in self._quantised:
            self._quantised[key] = self._quantise(x, name, inputs)
        levels, steps = self._quantised[key]

        def product(at: int) -> str:
            width = min(_OUTPUTS_AT_ONCE, outputs - at)
            weight = self.piece(name, f".{at}", (inputs + -inputs % _GROUP, width), INT8)
            scales = self.piece(name, f".{at}.scales", (width,), FLOAT)
            operands = levels, weight, 1.0, scales, _ZERO
            return self.op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)

        y = self.op("Concat", *map(product, range(0, outputs, _OUTPUTS_AT_ONCE)), axis=1)
        return graph.reshape(self.op("Mul", y, steps), graph.shape(x, 0, -1), outputs)

    def _quantise(self, x: str, name: str, inputs: int) -> tuple[str, str]:
        """Return the tokens as rotated rows of uint8, and each one's step."""
        op, padded = self.op, inputs + -inputs % _GROUP
        rows = op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT))
        if padded > inputs:
            rows = op("Pad", op("Reshape", rows, [-1, inputs]), [0, 0, 0, padded - inputs])
        groups = op("MatMul", op("Reshape", rows, [-1, _GROUP]), _HADAMARD)
        rows = op("Reshape", groups, [-1, padded])
        steps = token_steps(self.graph, rows, 1)
        flat_steps = op("Reshape", steps, [-1])
        zeros = op("Expand", _ZERO, self.graph.shape(flat_steps))
        return op("QuantizeLinear", rows, flat_steps, zeros, axis=0, dtype=UINT8), steps

    def _find_balance(self, names: tuple[str, ...]) -> torch.Tensor:
        sizes = torch.stack(
            [channel_sizes(torch.from_numpy(self.parameters.read(n))) for n in names]
        )
        # Random signs, or the channels' mean would gather in one of them.
        signs = np.random.RandomState(0).choice([-1, 1], sizes.shape[1]).astype(np.float32)
        return sizes.square().mean(0).sqrt() * torch.from_numpy(signs)


def channel_sizes(weight: torch.Tensor) -> torch.Tensor:
    """Return the RMS of each input's weights, with large and small outputs counting alike."""
    squares = weight.square()
    outputs, inputs = weight.shape
    columns = torch.ones(inputs)
    for _ in range(_BALANCING_ROUNDS):
        rows = squares @ _reciprocal(columns) / inputs
        columns = _reciprocal(rows) @ squares / outputs
    return columns.sqrt()


def _reciprocal(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.abs() > 1e-30, 1 / values, 0)
