"""int8 with a scale for each token and each output.

One outlier would set a token's scale. So each group of balanced channels is rotated by a Hadamard
matrix, and the weights the same way (Ashkboos et al. 2024). The result is unchanged, and an outlier
is spread over its whole group.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import Module, ModuleWeights
from ortdiffusion.export.precision.calibrated import TINY, unsaturated_steps
from ortdiffusion.export.precision.converted import Matrix, ReducedMatmul, channel_sizes, reciprocal
from ortdiffusion.export.precision.int8_layers import token_steps
from ortdiffusion.onnxgraph import CONTRIB_DOMAIN
from ortdiffusion.onnxgraph.builder import FLOAT, INT8, UINT8, Graph
from ortdiffusion.onnxgraph.layouts import hadamard, pieces_shape, to_pieces
from ortdiffusion.runtime.kernels.modes import (
    LONGEST_WEIGHTS,
    MIDDLE,
    ROTATED,
    ROUNDING_LENGTH,
    RUN_STEPS,
)

_ELEMENTS_AT_A_TIME = 1 << 19  # stays in the cache
_HADAMARD = hadamard()
_ZERO = np.uint8(MIDDLE)


def in_chunks(weight: Tensor) -> Sequence[Tensor]:
    """Return a weight's rows, a few at a time."""
    return list(weight.split(max(_ELEMENTS_AT_A_TIME // weight[0].numel(), 1)))


def rotated(rows: Tensor) -> Tensor:
    """Return a weight's rows, filled up with zeros to whole groups, with each group rotated."""
    rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % ROTATED))
    return (rows.reshape(-1, ROTATED) @ torch.tensor(_HADAMARD).float()).view(rows.shape)


def rotated_groups(graph: Graph, x: str, channels: int) -> str:
    """Write the nodes that rotate tokens likewise. The result has a row for each group."""
    op, matrix = graph.op, graph.constant(_HADAMARD)
    if missing := -channels % ROTATED:
        x = op("Pad", op("Reshape", x, [-1, channels]), [0, 0, 0, missing])
    if graph.dtypes[x] != FLOAT:
        matrix = op("Cast", matrix, to=graph.dtypes[x])
    return op("MatMul", op("Reshape", x, [-1, ROTATED]), matrix)


def row_steps(rows: Tensor) -> Tensor:
    """Return the least step of each rotated row at which no sum of the kernels can overflow."""
    squares = rows.square().view(len(rows), -1, RUN_STEPS, 4).sum(2)
    lengths = (squares[..., 0::2] + squares[..., 1::2]).amax((1, 2)).sqrt()
    steps = lengths / (LONGEST_WEIGHTS - ROUNDING_LENGTH)
    return steps.maximum(unsaturated_steps(rows[..., None])).clamp(min=TINY)


def with_signs(balance: Tensor) -> Tensor:
    """Give a balance random signs, or rotation would gather the channels' mean in one of them."""
    signs = np.random.RandomState(0).choice([-1, 1], len(balance)).astype(np.float32)
    return balance * torch.from_numpy(signs)


class RotatedInt8Matmul(ReducedMatmul):
    """Weights that are stored rotated, in pieces of their outputs."""

    def __init__(self, parameters: ModuleWeights) -> None:
        super().__init__(parameters)
        # Weights that read the same value have one balance, so that it is quantised once.
        self._siblings: dict[str, tuple[str, ...]] = {}
        self._balance = functools.lru_cache(1)(self._find_balance)
        self._balance_names: dict[tuple[str, ...], str] = {}
        self._quantised = functools.cache(self._quantise)

    def share_input(self, modules: Sequence[Module]) -> None:
        names = tuple(f"{self.parameters.name_of(module)}.weight" for module in modules)
        self._siblings |= dict.fromkeys(names, names)

    def pieces_of(self, name: str) -> dict[str, Array]:
        balance = self._balance(self._siblings.get(name, (name,)))
        balanced = torch.from_numpy(self.parameters.read(name)) * reciprocal(balance)
        return self.convert(balanced.numpy()) | {".balance": balance.numpy()}

    def convert(self, weight: Array) -> dict[str, Array]:
        def rounded(rows: Tensor) -> tuple[Array, Array]:
            steps = row_steps(rows := rotated(rows))
            return rows.div_(steps[:, None]).round_().to(torch.int8).numpy(), steps.numpy()

        chunks = in_chunks(torch.from_numpy(weight))
        levels, steps = map(np.concatenate, zip(*map(rounded, chunks), strict=True))
        return {"": to_pieces(levels), ".steps": to_pieces(steps[:, None])[:, 0]}

    def matrix(self, name: str, inputs: int, outputs: int) -> Matrix:
        del self.graph.weights[name]  # so that the balance is stored before it
        siblings = self._siblings.get(name, (name,))
        if siblings not in self._balance_names:
            self._balance_names[siblings] = self.piece(name, ".balance", (inputs,), FLOAT)
        count, _, width = shape = pieces_shape(outputs, inputs + -inputs % ROTATED)
        weight = self.piece(name, "", shape, INT8)
        steps = self.piece(name, ".steps", (count, width), FLOAT)
        return Matrix(weight, self._balance_names[siblings], steps)

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        op, graph, matrix = self.op, self.graph, self.matrix(name, inputs, outputs)
        levels, steps = self._quantised(x, matrix.balance)
        count, _, width = graph.weights[matrix.weight].shape

        def product(piece: str) -> str:
            weight, scales = op("Gather", matrix.weight, piece), op("Gather", matrix.steps, piece)
            operands = levels, weight, 1.0, scales, _ZERO
            y = op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)
            return op("Mul", y, steps)

        # ONNX Runtime passes over a product's sums many times, and a piece's fit in the cache.
        y = graph.scan(product, graph.constant(np.arange(count)))
        y = graph.reshape(op("Transpose", y, perm=[1, 0, 2]), graph.shape(x, 0, -1), count * width)
        return y if count * width == outputs else op("Slice", y, [0], [outputs], [-1])

    def _quantise(self, x: str, balance: str) -> tuple[str, str]:
        """Return the tokens as rotated rows of uint8, and each one's step."""
        op, (inputs,) = self.op, self.graph.weights[balance].shape
        groups = rotated_groups(self.graph, op("Mul", x, balance), inputs)
        rows = op("Reshape", groups, [-1, inputs + -inputs % ROTATED])
        steps = token_steps(self.graph, rows, 1)
        flat_steps = op("Reshape", steps, [-1])
        zeros = op("Expand", _ZERO, self.graph.shape(flat_steps))
        return op("QuantizeLinear", rows, flat_steps, zeros, axis=0, dtype=UINT8), steps

    def _find_balance(self, names: tuple[str, ...]) -> Tensor:
        sizes = [channel_sizes(torch.from_numpy(self.parameters.read(name))) for name in names]
        return with_signs(torch.stack(sizes).square().mean(0).sqrt())
