"""Matmuls in plain int8, which the CPU runs twice as fast as in blocks.

A token then has a single scale, which one outlier would set. So after the balancing of
`integers`, each group of channels is rotated by a Hadamard matrix, and the weights the same way
(Ashkboos et al. 2024). The result is unchanged, and an outlier is spread over its whole group.
"""

import functools

import numpy as np
import torch

from ortdiffusion.export.graph.builder import CONTRIB_DOMAIN, FLOAT, INT8, UINT8
from ortdiffusion.export.precision.int8.rounding import LEVELS, MIDDLE, unsaturated_steps
from ortdiffusion.export.precision.matmul import integers
from ortdiffusion.export.precision.matmul.reduced import ReducedMatmul
from ortdiffusion.runtime.arrays import Array

_GROUP = 128
_TINY = 1e-20
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 7) / np.sqrt(_GROUP)


class RotatedInt8Matmul(ReducedMatmul):
    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        # Random signs, or the channels' mean would gather in one of them.
        signs = np.random.RandomState(0).choice([-1, 1], values.shape[1]).astype(np.float32)
        balance = integers.channel_sizes(values) * torch.from_numpy(signs)
        values = values * integers.reciprocal(balance)
        if missing := -values.shape[1] % _GROUP:
            values = torch.nn.functional.pad(values, (0, missing))
        rotated = (values.reshape(-1, _GROUP) @ torch.tensor(_HADAMARD).float()).view(values.shape)
        steps = unsaturated_steps(rotated[..., None])
        levels = rotated.mul_(integers.reciprocal(steps)[:, None]).round_().to(torch.int8)
        return {"": levels.T.numpy(), ".scales": steps.numpy(), ".balance": balance.numpy()}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        op, graph, padded = self.op, self.graph, inputs + -inputs % _GROUP
        rows = op(
            "Reshape", op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT)), [-1, inputs]
        )
        if padded > inputs:
            rows = op("Pad", rows, [0, 0, 0, padded - inputs])
        rows = op(
            "Reshape", op("MatMul", op("Reshape", rows, [-1, _GROUP]), _HADAMARD), [-1, padded]
        )
        low, high = (graph.reduce(end, rows, [1]) for end in ("ReduceMin", "ReduceMax"))
        steps = op("Div", op("Max", op("Neg", low), high, _TINY), float(LEVELS))
        each, middle = op("Reshape", steps, [-1]), np.uint8(MIDDLE)
        zeros = op("Expand", middle, graph.shape(each))
        y = op(
            "MatMulIntegerToFloat",
            op("QuantizeLinear", rows, each, zeros, axis=0, dtype=UINT8),
            self.piece(name, "", (padded, outputs), INT8),
            *(1.0, self.piece(name, ".scales", (outputs,), FLOAT), middle),
            domain=CONTRIB_DOMAIN,
            dtype=FLOAT,
        )
        return graph.reshape(op("Mul", y, steps), graph.shape(x, 0, -1), outputs)
