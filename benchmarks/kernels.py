"""The CPU kernels at sizes from SD 1.5, beside the most that ONNX Runtime's operators reach.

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
from ortdiffusion.runtime.kernels.modes import BFLOAT16, INT8, InstructionSet
from tests.support.kernels import attention, layer, noise, random_weight

# The side of a map, its channels in and out, and the kernel's side.
_LAYERS = ((64, 320, 320, 3), (16, 1280, 1280, 3), (64, 320, 320, 1), (32, 2560, 640, 1))
_ATTENTIONS = ((4096, 40), (1024, 80))  # tokens, and the depth of each of eight heads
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


def _rate(operations: int, operator: Any) -> int:
    run = partial(operator.session.run_with_iobinding, operator.binding())
    return round(operations / min(timeit.repeat(run, number=1, repeat=_RUNS)) / 1e9)


if __name__ == "__main__":
    instructions, reason = kernels.loaded()
    if not instructions:
        raise SystemExit(reason)
    print("ONNX Runtime", ceilings())
    for name, number in ("int8", INT8), ("bf16", BFLOAT16):
        print(instructions.name, name, rates(instructions, number))
