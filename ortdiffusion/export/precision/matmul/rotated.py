"""Plain int8 matmuls without calibration, which the CPU runs twice as fast as blocks."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ortdiffusion.arrays import Array, hadamard
from ortdiffusion.export.graph.builder import CONTRIB_DOMAIN, FLOAT, INT8, UINT8
from ortdiffusion.export.layers.matmul import Module, Parameters
from ortdiffusion.export.precision.int8.rounding import MIDDLE, token_steps, unsaturated_steps
from ortdiffusion.export.precision.matmul.integers import channel_sizes, reciprocal
from ortdiffusion.export.precision.matmul.reduced import ReducedMatmul

_HADAMARD = hadamard()
_GROUP = len(_HADAMARD)
# ONNX Runtime passes over all of a product's sums many times, so they should fit in the cache.
_OUTPUTS_AT_ONCE = 256
_ZERO = np.uint8(MIDDLE)


class RotatedInt8Matmul(ReducedMatmul):
    """int8 with a scale for each token and each output.

    One outlier would set a token's scale. So each group of balanced channels is rotated by a
    Hadamard matrix, and the weights the same way (Ashkboos et al. 2024). The result is unchanged,
    and an outlier is spread over its whole group.
    """

    def __init__(self, parameters: Parameters) -> None:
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
        balanced = torch.from_numpy(self.parameters.read(name)) * reciprocal(balance)
        return self.convert(balanced.numpy()) | {".balance": balance.numpy()}

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        if missing := -values.shape[1] % _GROUP:
            values = torch.nn.functional.pad(values, (0, missing))
        rotated = (values.reshape(-1, _GROUP) @ torch.tensor(_HADAMARD).float()).view(values.shape)
        steps = unsaturated_steps(rotated[..., None])
        levels = rotated.mul_(reciprocal(steps)[:, None]).round_().to(torch.int8)
        pieces: dict[str, Array] = {}
        for at in range(0, len(levels), _OUTPUTS_AT_ONCE):
            rows = slice(at, at + _OUTPUTS_AT_ONCE)
            pieces |= {f".{at}": levels[rows].T.numpy(), f".{at}.scales": steps[rows].numpy()}
        return pieces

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
        each = op("Reshape", steps, [-1])
        zeros = op("Expand", _ZERO, self.graph.shape(each))
        return op("QuantizeLinear", rows, each, zeros, axis=0, dtype=UINT8), steps

    def _find_balance(self, names: tuple[str, ...]) -> torch.Tensor:
        sizes = torch.stack(
            [channel_sizes(torch.from_numpy(self.parameters.read(n))) for n in names]
        )
        # Random signs, or the channels' mean would gather in one of them.
        signs = np.random.RandomState(0).choice([-1, 1], sizes.shape[1]).astype(np.float32)
        return sizes.square().mean(0).sqrt() * torch.from_numpy(signs)
