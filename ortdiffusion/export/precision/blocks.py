"""int8 and int4 weights in blocks that each have a scale, as `MatMulNBits` takes them."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import ModuleWeights
from ortdiffusion.export.precision.calibrated import TINY
from ortdiffusion.export.precision.converted import (
    WEIGHT_LENGTH,
    Float16Matmul,
    Matrix,
    ReducedMatmul,
)
from ortdiffusion.export.precision.rotated import (
    in_chunks,
    rotated_groups,
    row_steps,
)
from ortdiffusion.export.precision.rounding import round_blocks
from ortdiffusion.export.precision.sketches import Sketch
from ortdiffusion.onnxgraph import CONTRIB_DOMAIN
from ortdiffusion.onnxgraph.builder import FLOAT, FLOAT16, UINT8
from ortdiffusion.onnxgraph.layouts import ROTATED_BALANCE, to_blocks
from ortdiffusion.runtime.kernels.modes import ROTATED

# As `accuracy_level`. In int8 they get a scale for each block too.
_FP32_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4


class BlockMatmul(ReducedMatmul):
    """Weights in blocks. The kernels multiply four bits as int8, and eight as bf16.

    An encoder in eight bits would have over half as much error again in the kernels' int8.
    """

    def __init__(
        self,
        parameters: ModuleWeights,
        bits: int,
        block: int,
        rounds_activations: bool = True,
        sketches: Mapping[str, Sketch] | None = None,
    ) -> None:
        super().__init__(parameters)
        self.bits, self.block, self._rounds_activations = bits, block, rounds_activations
        self._sketches = sketches or {}  # by layer
        self._is_rotated = bits == 4
        self._balance = ROTATED_BALANCE if self._is_rotated else ".balance"

    def _stored_inputs(self, inputs: int) -> int:
        return inputs + -inputs % ROTATED * self._is_rotated

    def matrix(self, name: str, inputs: int, outputs: int) -> Matrix:
        blocks = math.ceil(self._stored_inputs(inputs) / self.block)
        return Matrix(
            balance=self.piece(name, self._balance, (inputs,), FLOAT),
            weight=self.piece(name, "", (outputs, blocks, self.block * self.bits // 8), UINT8),
            scales=self.piece(name, ".scales", (outputs, blocks), FLOAT),
            steps=self.piece(name, ".steps", (outputs,), FLOAT) if self._is_rotated else "",
        )

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        matrix = self.matrix(name, inputs, outputs)
        x = self.op("Mul", x, matrix.balance)
        return self.block_multiply(x, matrix.weight, matrix.scales, inputs, outputs)

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        stored = self._stored_inputs(inputs)
        if self._is_rotated:
            groups = rotated_groups(self.graph, x, inputs)
            x = self.graph.reshape(groups, self.graph.shape(x, 0, -1), stored)
        return self.op(
            "MatMulNBits",
            *(x, levels, scales),
            domain=CONTRIB_DOMAIN,
            K=stored,
            N=outputs,
            bits=self.bits,
            block_size=self.block,
            accuracy_level=_INT8_ACTIVATIONS if self._rounds_activations else _FP32_ACTIVATIONS,
        )

    def pieces_of(self, name: str) -> dict[str, Array]:
        return self.convert(
            self.parameters.read(name), self._sketches.get(name.removesuffix(".weight"))
        )

    def convert(self, weight: Array, sketch: Sketch | None = None) -> dict[str, Array]:
        levels, scales, balance = round_blocks(
            torch.from_numpy(weight), self.bits, self.block, sketch
        )
        unsigned = levels.numpy().view(np.uint8) + np.uint8(1 << (self.bits - 1))
        pieces = {"": to_blocks(unsigned, self.bits), ".scales": scales.numpy()}
        if self._is_rotated:
            chunks = in_chunks(levels)
            pairs = zip(chunks, scales[..., None].split(len(chunks[0])), strict=True)
            steps = [row_steps((rows * own).flatten(1)) for rows, own in pairs]
            pieces[".steps"] = torch.cat(steps).numpy()
        return pieces | {self._balance: balance.numpy()}


class CudaBlockMatmul(BlockMatmul, Float16Matmul):
    """The same weights with fp16 activations, which CUDA needs to reach its tensor cores."""

    table_type = ReducedMatmul.table_type

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        op = self.op
        # A row is longest if every level is at its extreme. This is worked out while loading.
        longest_block = math.sqrt(self.block) * 2 ** (self.bits - 1)
        lengths = op("Max", self.graph.reduce("ReduceL2", scales, [1]), TINY)
        row_divisors = op("Mul", lengths, longest_block / WEIGHT_LENGTH)
        half_scales = op("Cast", op("Div", scales, row_divisors), to=FLOAT16)

        half, divisor = self.normalised(x, [-1])
        y = op("Cast", super().block_multiply(half, levels, half_scales, inputs, outputs), to=FLOAT)
        return op("Mul", op("Mul", y, divisor), op("Reshape", row_divisors, [outputs]))
