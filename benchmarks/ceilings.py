"""The most that this CPU gives ONNX Runtime's operators, in billions of operations a second.

python -m benchmarks.ceilings
"""

import math
import time
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ortdiffusion.arrays import Array
from ortdiffusion.runtime.engine.selection import onnxruntime

_RUNS = 10


def ceilings() -> dict[str, int]:
    """At sizes from SD 1.5's UNet."""
    one, zero = np.ones((), np.float32), np.zeros((), np.uint8)
    tokens, matrix, kernel = (2048, 1280), (1280, 1280), (640, 640, 3, 3)
    heads, sums = np.random.default_rng(0).random((1, 4096, 320), np.float32), 2 * math.prod(kernel)
    products = 2 * math.prod(tokens) * matrix[1]
    return {
        "fp32 matmul": _rate(
            products, "MatMul", np.ones(tokens, np.float32), np.ones(matrix, np.float32)
        ),
        "int8 matmul": _rate(
            *(products, "MatMulIntegerToFloat", np.ones(tokens, np.uint8)),
            *(np.ones(matrix, np.int8), one, one),
            domain="com.microsoft",
        ),
        "int8 convolution": _rate(
            *(sums * 2 * 32 * 32, "QLinearConv", np.ones((2, 640, 32, 32), np.uint8), one, zero),
            *(np.ones(kernel, np.int8), one, np.zeros((), np.int8), one, zero),
            pads=[1] * 4,
        ),
        "fp32 attention": _rate(
            *(4 * 4096 * heads.size, "MultiHeadAttention", heads, heads, heads),
            domain="com.microsoft",
            num_heads=8,
        ),
    }


def _rate(operations: int, *node: Any, **attributes: Any) -> int:
    """`node` is the operator, its input, and then its constants."""
    operator, x, *constants = node
    weights = [numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *(w.name for w in weights)], ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        weights,
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    session = onnxruntime().InferenceSession(model, providers=["CPUExecutionProvider"])
    return round(operations / min(_seconds(session, x) for _ in range(_RUNS)) / 1e9)


def _seconds(session: Any, x: Array) -> float:
    start = time.perf_counter()
    session.run(None, {"x": x})
    return time.perf_counter() - start


if __name__ == "__main__":
    print(ceilings())
