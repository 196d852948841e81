"""The CPU kernels at the sizes of SD 1.5 and klein, beside the best rates of ONNX Runtime.

python -m benchmarks.kernels
"""

import math
import os
import timeit
from functools import partial
from typing import Any

import numpy as np

from benchmarks.ceilings import ceilings
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.kernels.modes import BFLOAT16, INT8, INT16, InstructionSet
from tests.support import matrices
from tests.support.kernels import attention, layer, noise, random_weight

# The side of a map, its channels in and out, and the kernel's side.
_LAYERS = ((64, 320, 320, 3), (16, 1280, 1280, 3), (64, 320, 320, 1), (32, 2560, 640, 1))
_ATTENTIONS = ((4096, 40), (1024, 80))  # tokens, and the depth of each of eight heads
_WIDTH, _TOKENS = 3072, (1536, 32)
_RUNS = 10


def rates(instructions: InstructionSet, format: int) -> dict[str, int]:
    """Return billions of operations a second. Each layer has a norm, SiLU and a sum too."""
    rng, threads, found = np.random.default_rng(0), os.cpu_count(), {}
    for side, inputs, outputs, size in _LAYERS:
        given, weight = random_weight(rng, (outputs, inputs, size, size), format)
        given |= {"x": noise(rng, 2, side, side, inputs), "addend": noise(rng, outputs)}
        names = ("gain", "shift", *["balance"] * (format == INT8))
        given |= {name: noise(rng, inputs) for name in names}
        settings = {"channels": outputs, "kernel": size, "groups": 32, "silu": 1}
        settings |= {"pad_before": size // 2, "pad_after": size // 2}
        label = f"{size} x {size} at {side} x {side}, {inputs} to {outputs}"
        found[label] = _rate(
            4 * side**2 * weight.size, layer(given, settings, instructions, threads)
        )
    for count, depth in _ATTENTIONS:
        tokens = noise(rng, 3, 2, count, 8 * depth)
        operator = attention(*tokens, 8, format, instructions, threads)
        found[f"attention, {count} x {depth}"] = _rate(
            4 * count * math.prod(tokens.shape[1:]), operator
        )
    return found


def transformer_rates(instructions: InstructionSet) -> dict[str, int]:
    """Return likewise for each layout of a matrix, with many tokens and few, and for attention."""
    rng, threads, found = np.random.default_rng(0), os.cpu_count(), {}
    for layout, (bits, is_int8) in matrices.LAYOUTS.items():
        given = matrices.random_matrix(rng, _WIDTH, _WIDTH, layout)[0]
        given |= {
            name: noise(rng, _WIDTH) for name in ("gain", *["balance"] * bool(bits or is_int8))
        }
        for count in _TOKENS:
            given["x"] = given["addend"] = noise(rng, 1, count, _WIDTH)
            operator = matrices.layer(given, {"channels": _WIDTH}, instructions, threads)
            found[f"{layout}, {count} tokens"] = _rate(2 * count * _WIDTH**2, operator)
    tokens = noise(rng, 3, 1, _TOKENS[0], _WIDTH)
    operator = attention(*tokens, _WIDTH // 128, INT16, instructions, threads)
    return found | {"attention": _rate(4 * _TOKENS[0] ** 2 * _WIDTH, operator)}


def _rate(operations: int, operator: Any) -> int:
    run = partial(operator.session.run_with_iobinding, operator.binding())
    return round(operations / min(timeit.repeat(run, number=1, repeat=_RUNS)) / 1e9)


if __name__ == "__main__":
    instructions, reason = kernels.available()
    if not instructions:
        raise SystemExit(reason)
    print("ONNX Runtime", ceilings())
    for name, number in ("int8", INT8), ("bf16", BFLOAT16):
        print(instructions.name, name, rates(instructions, number))
    print(instructions.name, "transformers", transformer_rates(instructions))
