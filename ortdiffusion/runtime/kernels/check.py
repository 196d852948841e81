"""A few layers on the kernels beside the same in ONNX Runtime's own operators, for `doctor`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ortdiffusion.arrays import Array, relative_error
from ortdiffusion.onnxgraph import CONTRIB_DOMAIN, KERNELS_DOMAIN, reading
from ortdiffusion.onnxgraph.builder import BFLOAT16, INT8, Graph, numpy_type
from ortdiffusion.onnxgraph.layouts import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, hadamard, to_packed
from ortdiffusion.runtime.kernels import loading
from ortdiffusion.runtime.kernels.fusion import fuse
from ortdiffusion.runtime.kernels.modes import INT16, ROTATED, InstructionSet, Library

# By format: its name, and the largest relative error that rounding explains.
FORMATS = {INT8: ("int8", 0.03), BFLOAT16: ("bf16", 0.01)}
_SHAPE, _GROUPS, _HEADS = (2, 9, 7, 80), 4, 2
_CHANNELS, _TOKENS = _SHAPE[-1], (2, 70, ROTATED)
_LEVELS, _STEP = 63, 2.0**-10  # such weights are exact in both formats


def error_of(instructions: InstructionSet, format: int) -> float:
    """Return the kernels' worst relative error in one format."""
    cases = {Library.CONVOLUTIONS: (_convolutions, _SHAPE), Library.TRANSFORMERS: (_block, _TOKENS)}
    errors = []
    for library, (build, shape) in cases.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        own, plain = (
            _run(graph, x, instructions, library) for graph in (build(format), build(None))
        )
        errors.append(relative_error(own, plain))
    return max(errors)


def _block(format: int | None) -> Graph:
    """Return a transformer's norm, linear layer and attention, as `_convolutions` does."""
    graph, rng, width = Graph("check", 20, fused=True), np.random.default_rng(1), _TOKENS[-1]
    op, x = graph.op, graph.input("x", _TOKENS)
    y = op("LayerNormalization", x, rng.uniform(0.5, 1, width), epsilon=1e-5)
    levels = rng.integers(-_LEVELS // 2, _LEVELS // 2, (width, width))
    weight = hadamard() @ levels * _STEP  # which int8 stores rotated, as these levels
    attention: dict[str, Any] = {"num_heads": _HEADS, "domain": CONTRIB_DOMAIN}
    if format:
        inputs: list[Any] = [weight.astype(numpy_type(BFLOAT16))]
        if format == INT8:
            inputs = [levels.astype(np.int8)[None], "", np.ones(width), np.full(width, _STEP)]
        y = op("Linear", y, *inputs, domain=KERNELS_DOMAIN, channels=width)
        attention |= {"domain": KERNELS_DOMAIN, "format": INT16}
    else:
        y = op("MatMul", y, weight)
    graph.output("y", op("MultiHeadAttention", y, y, y, **attention), _TOKENS)
    return graph


def _convolutions(format: int | None) -> Graph:
    """Return a norm, two convolutions and attention: in a format, or else in standard operators."""
    graph, rng = Graph("check", 20, fused=True), np.random.default_rng(1)
    op, x = graph.op, graph.input("x", _SHAPE)
    gain, shift = rng.uniform(0.5, 1, (2, _CHANNELS))
    first, second = rng.integers(-_LEVELS, _LEVELS + 1, (2, _CHANNELS, _CHANNELS, 3, 3))
    sides = [2 * side - 1 for side in _SHAPE[1:3]]
    attention: dict[str, Any] = {"num_heads": _HEADS, "domain": CONTRIB_DOMAIN}
    if format:
        settings: dict[str, Any] = {"groups": _GROUPS, "epsilon": 1e-5, "activation": 1}
        y = op("GroupNorm", x, gain, shift, domain=KERNELS_DOMAIN, **settings)
        y = op("Add", _packed_conv(graph, y, first, format, ""), x)
        y = _packed_conv(graph, y, second, format, sides)
        attention |= {"domain": KERNELS_DOMAIN, "format": format}
    else:
        x = op("Transpose", x, perm=TO_CHANNELS_FIRST)
        grouped = op("Reshape", x, [0, _GROUPS, -1])
        y = op("InstanceNormalization", grouped, np.ones(_GROUPS), np.zeros(_GROUPS))
        y = op("Mul", op("Reshape", y, graph.shape(x)), gain[:, None, None])
        y = op("Add", y, shift[:, None, None])
        y = op("Conv", op("Mul", y, op("Sigmoid", y)), first * _STEP, pads=[1] * 4)
        y = graph.upsample(op("Add", y, x), graph.constant(sides))
        y = op("Transpose", op("Conv", y, second * _STEP, pads=[1] * 4), perm=TO_CHANNELS_LAST)
    tokens = op("Reshape", y, [0, -1, _CHANNELS])
    y = op("MultiHeadAttention", tokens, tokens, tokens, **attention)
    graph.output("y", y, [_SHAPE[0], "tokens", _CHANNELS])
    return graph


def _packed_conv(graph: Graph, x: str, levels: Array, format: int, sides: Any) -> str:
    inputs: list[Any] = [to_packed((levels * _STEP).astype(numpy_type(BFLOAT16))), "", "", "", ""]
    if format == INT8:
        ones, sums = np.ones(_CHANNELS), levels.sum(1, np.float32).reshape(_CHANNELS, -1).T
        inputs = [to_packed(levels.astype(np.int8)), "", ones, ones * _STEP, sums]
    settings: dict[str, Any] = {"channels": _CHANNELS, "kernel": 3, "pad_before": 1, "pad_after": 1}
    return graph.op("PackedConv", x, *inputs, sides, domain=KERNELS_DOMAIN, **settings)


def _run(graph: Graph, x: Array, instructions: InstructionSet, library: Library) -> Array:
    options = onnxruntime.SessionOptions()
    loading.register(options, instructions, library)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "check.onnx")).write_bytes(graph.to_model().SerializeToString())
        with reading(path) as file:
            fuse(file, threads=4)
            model = file.serialised()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    y: Array = session.run(None, {"x": x})[0]
    return y
