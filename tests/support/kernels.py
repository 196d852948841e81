"""Running one of the CPU kernels' operators, and the same sums in numpy."""

import ctypes
import math
import mmap
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from ortdiffusion.onnxgraph.layouts import STRIP, to_packed
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine.selection import onnxruntime
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    FLOAT,
    INT8,
    INT16_LEVELS,
    LANES,
    PLAIN,
    UINT8,
    WINOGRAD_PIXELS,
    Library,
    Mode,
)
from ortdiffusion.runtime.kernels.signatures import (
    DOMAIN,
    LAYER_ATTRIBUTES,
    ROTARY_ATTRIBUTES,
    Activation,
    AttentionInput,
    LayerInput,
)

_GUARD, _FILL = 4096, 0xA5
_MAPS = ("x", "x2", "x3", "x4", "x5")


def require_kernels():
    """Return the instruction set that the kernels run with, or skip the test if there is none."""
    instructions, reason = kernels.available()
    if not instructions:
        (pytest.fail if os.environ.get("ORTDIFFUSION_REQUIRE_KERNELS") else pytest.skip)(reason)
    return instructions


class Operator:
    """A session of one node. `inputs` are arrays by position, with None for an absent one."""

    def __init__(
        self, name, inputs, attributes, instructions, threads=2, library=Library.CONVOLUTIONS
    ):
        from ortdiffusion.runtime.kernels import loading

        self.feeds = {f"in{n}": before_a_gap(x) for n, x in enumerate(inputs) if x is not None}
        self.outputs = {"y": FLOAT, "workspace": UINT8}
        self.outputs |= {"moments": FLOAT} if name == "Layer" else {}
        names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
        attributes = {"threads": threads} | attributes
        node = helper.make_node(name, names, list(self.outputs), domain=DOMAIN, **attributes)
        value = helper.make_tensor_value_info
        graph = helper.make_graph(
            [node],
            name,
            [value(name, _type_of(x), None) for name, x in self.feeds.items()],
            [value(name, dtype, None) for name, dtype in self.outputs.items()],
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        options = onnxruntime().SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        loading.register(options, instructions, library)
        self.session = onnxruntime().InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def binding(self, outputs=None):
        binding = self.session.io_binding()
        for name, x in self.feeds.items():
            binding.bind_input(name, "cpu", 0, _type_of(x), x.shape, x.ctypes.data)
        for name in self.outputs:
            if outputs is None:
                binding.bind_output(name)
            else:
                y = outputs[name]
                binding.bind_output(name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return binding

    def run(self):
        self.session.run_with_iobinding(binding := self.binding())
        return dict(zip(self.outputs, binding.copy_outputs_to_cpu(), strict=True))

    def run_guarded(self):
        """Run into buffers that start as rubbish, and check the bytes on both sides of each."""
        first = self.run()
        buffers = {n: np.full(y.nbytes + 2 * _GUARD, _FILL, np.uint8) for n, y in first.items()}
        buffers["workspace"][_GUARD:-_GUARD] = 0xFF  # NaN, in any format that has one
        outputs = {
            name: buffers[name][_GUARD:-_GUARD].view(y.dtype).reshape(y.shape)
            for name, y in first.items()
        }
        self.session.run_with_iobinding(self.binding(outputs))
        for name, buffer in buffers.items():
            assert (buffer[:_GUARD] == _FILL).all() and (buffer[-_GUARD:] == _FILL).all(), name
        np.testing.assert_array_equal(outputs["y"], first["y"])
        return outputs


def before_a_gap(x):
    """Return a copy that ends where an unreadable page begins, so that reading on would crash."""
    x = np.asarray(x, order="C")
    if sys.platform != "linux" or not x.size:
        return x
    size = x.nbytes + -x.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0
    )
    copy = pages[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _type_of(x):
    return helper.np_dtype_to_tensor_dtype(x.dtype)


def layer(inputs, attributes, instructions, threads=2, library=Library.CONVOLUTIONS):
    """Return a `Layer`, whose inputs are named in lower case."""
    given = [inputs.get(name.lower()) for name in LayerInput.__members__]
    return Operator("Layer", given, LAYER_ATTRIBUTES | attributes, instructions, threads, library)


def attention(q, k, v, heads, format, instructions, threads=2, rotary=ROTARY_ATTRIBUTES, **more):
    """Return an `Attention`, whose further inputs are named in lower case."""
    inputs = {"queries": q, "keys": k, "values": v} | more
    given = [inputs.get(name.lower()) for name in AttentionInput.__members__]
    attributes = {"num_heads": heads, "format": format} | rotary
    return Operator("Attention", given, attributes, instructions, threads, library_with(format))


def library_with(attention_format):
    return next(library for library in Library if attention_format in library.attention_formats)


def random_weight(rng, shape, format, prefix=""):
    """Return a layer's inputs for a weight in torch's layout, and that weight's exact values."""
    values = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)
    inputs = {f"{prefix}bias": rng.standard_normal(shape[0], np.float32)}
    if format != INT8:
        values = values.astype(ml_dtypes.bfloat16 if format == BFLOAT16 else np.float32)
        return inputs | {f"{prefix}weight": to_packed(values)}, values.astype(np.float64)
    # As large as neighbours may be, so that a sum in 16 bits would show any saturation.
    levels = rng.integers(-127, 128, shape)
    first, second = levels[:, 0:-1:2], levels[:, 1::2]
    second[...] = (first + second).clip(-127, 127) - first
    steps = (rng.uniform(0.5, 2, shape[0]) / 73 / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    sums = np.pad(levels.reshape(*shape[:2], -1).sum(1).T, [(0, 0), (0, -shape[0] % STRIP)])
    names = [f"{prefix}weight", *(f"{prefix or 'weight_'}{name}" for name in ("steps", "sums"))]
    arrays = (to_packed(levels.astype(np.int8)), steps, sums.astype(np.float32))
    exact = levels * steps.astype(np.float64).reshape(-1, *[1] * (len(shape) - 1))
    return inputs | dict(zip(names, arrays, strict=True)), exact


def normalised(x, gain, shift, groups, epsilon):
    """Return a group norm of a channels-last map, or with no groups a layer norm."""
    parts = x.reshape(len(x), -1, groups, x.shape[-1] // groups) if groups else x
    axes = (1, 3) if groups else -1
    parts = (parts - parts.mean(axes, keepdims=True)) / np.sqrt(
        parts.var(axes, keepdims=True) + epsilon
    )
    return parts.reshape(x.shape) * gain + shift


def rounded(x, format):
    """Return a layer's input as the kernels round it."""
    if format == BFLOAT16:
        return x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)
    if format == FLOAT:
        return x
    low, high = x.min(-1, keepdims=True).clip(max=0), x.max(-1, keepdims=True).clip(min=0)
    step = (high - low).clip(1e-30) / 255
    return ((x - low) / step).round() * step + low


def convolved(x, weight, stride=1, before=0, after=0):
    if weight.ndim == 2:
        return x @ weight.T
    padded = np.pad(x, [(0, 0), (before, after), (before, after), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (1, 2))
    return np.tensordot(windows[:, ::stride, ::stride], weight, ([3, 4, 5], [1, 2, 3]))


def convolved_as_kernels(x, weight, stride, before, after, format, instructions, is_copied=True):
    """Return an ungated layer's sums, with its input and Winograd's terms rounded as they are."""
    y = convolved(rounded(x, format), weight, stride, before, after)
    suits = format == BFLOAT16 or (format == INT8 and not instructions.has_int8_dot)
    if (
        suits
        and weight.shape[2:] == (3, 3)
        and stride == 1
        and y[0, ..., 0].size >= WINOGRAD_PIXELS
    ):
        if Mode(instructions, format).widens_bf16:  # nothing is rounded
            return convolved(x, weight, stride, before, after)
        x = rounded(x, format) if is_copied or format == INT8 else x
        return _by_winograd(x, weight, before, after, format)
    return y


def _by_winograd(x, weight, before, after, format):
    """Return F(2 x 2, 3 x 3) from its matrices, with each transform rounded as the kernels do."""
    b = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    g = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    a = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
    padded = np.pad(x, [(0, 0), (before, after + 1), (before, after + 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), (1, 2))[:, ::2, ::2]
    pixels, weights = b @ windows @ b.T, g @ weight @ g.T
    if format == INT8:
        ranges = windows.max(3, keepdims=True).clip(0) - windows.min(3, keepdims=True).clip(max=0)
        steps = abs(b) @ ranges @ abs(b.T) / INT16_LEVELS + 1e-30
        pixels = (pixels / steps).round() * steps
    else:
        pixels, weights = rounded(pixels, BFLOAT16), rounded(weights, BFLOAT16)
    squares = a @ np.einsum("nhwikl,oikl->nhwokl", pixels, weights, optimize=True) @ a.T
    y = squares.transpose(0, 1, 4, 2, 5, 3).reshape(len(x), 2 * squares.shape[1], -1, len(weight))
    return y[:, : padded.shape[1] - 3, : padded.shape[2] - 3]


def attended(q, k, v, heads, bias=0):
    depth = q.shape[-1] // heads
    q, k, v = (x.astype(float).reshape(*x.shape[:2], -1, depth).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(depth) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    y = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)
    return y.reshape(*y.shape[:2], -1)


def noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def awkward(rng, *shape):
    """Noise, which now and then has outliers, pixels of zeros or a large mean."""
    x = noise(rng, *shape)
    match rng.integers(5):
        case 0:
            x.flat[rng.integers(x.size, size=3)] *= 1000
        case 1:
            x[rng.random(shape[:-1]) < 0.3] = 0
        case 2:
            x += 20
    return x


def in_maps(rng, x, unit):
    """Return a layer's inputs that join to this map. Their channels are multiples of `unit`."""
    cuts = rng.permutation(range(unit, x.shape[-1], unit))[: rng.integers(1, len(_MAPS))]
    return dict(zip(_MAPS, np.split(x, sorted(cuts), -1), strict=False))


def needs_copy(given):
    """Return whether Winograd's method must copy a layer's input, and can't read it in place."""
    return "gain" in given or any(given[name].shape[-1] % LANES for name in given.keys() & _MAPS)


def random_layer(rng, format, instructions=PLAIN):
    """Return the inputs and attributes of a layer with random parts, and its exact output."""
    images, inputs, outputs = rng.integers(1, 4), rng.integers(1, 150), rng.integers(1, 150)
    kind = rng.choice(["conv", "conv", "tokens", "rows", "upsampled"][: 4 + (format != FLOAT)])
    is_map, size = kind in ("conv", "upsampled"), 3 if kind == "upsampled" else 1
    sides = {"tokens": [rng.integers(1, 300)], "rows": []}.get(kind, rng.integers(1, 22, 2))
    if kind == "tokens" and rng.random() < 0.3:
        inputs = rng.integers(400, 1500)  # deeper than the cache holds
    stride, before, after = 1, size // 2, size // 2
    if kind == "conv":
        size, stride = int(rng.choice([1, 2, 3, 3, 5])), int(rng.integers(1, 3))
        before, after = map(int, rng.integers(size, size=2))
        sides = np.maximum(sides, size)
    groups, unit = int(rng.choice([0, 1, 3, 8])), int(rng.choice([1, LANES]))  # of a map's channels
    inputs += -inputs % math.lcm(groups or 1, unit)
    x = awkward(rng, images, *sides, inputs)
    given, z = {"x": x}, x.astype(float)
    attributes = {"channels": int(outputs), "kernel": size, "stride": stride}
    attributes |= {"pad_before": before, "pad_after": after}

    if groups or rng.random() < 0.5:
        given |= {"gain": noise(rng, inputs), "shift": noise(rng, inputs)}
        attributes |= {"groups": groups, "epsilon": 1e-2, "silu": int(rng.integers(2))}
        z = normalised(z, given["gain"], given["shift"], groups, 1e-2)
        z = z * (1 + np.tanh(z / 2)) / 2 if attributes["silu"] else z
    if is_map and (groups or "gain" not in given) and rng.random() < 0.5:
        given |= in_maps(rng, x, unit)
    if format == INT8:
        given["balance"] = rng.uniform(0.3, 3, inputs).astype(np.float32)
        z = z * given["balance"]
    if kind == "upsampled":
        height, width = given["sides"] = 2 * np.array(sides) - rng.integers(2, size=2)
        z = z.repeat(2, 1).repeat(2, 2)[:, :height, :width]

    is_gated = kind != "upsampled" and rng.random() < 0.3

    def product(prefix):
        own, weight = random_weight(rng, (outputs, inputs, *[size] * 2 * is_map), format, prefix)
        if rng.random() < 0.2:
            del own[f"{prefix}bias"]
        given.update(own)
        bias = own.get(f"{prefix}bias", 0)
        if kind == "conv" and not is_gated:
            geometry, is_copied = (stride, before, after), needs_copy(given)
            return (
                convolved_as_kernels(z, weight, *geometry, format, instructions, is_copied) + bias
            )
        return convolved(rounded(z, format), weight, stride, before, after) + bias

    y = product("")
    if kind == "upsampled":
        return given, attributes, y
    attributes["keeps_moments"] = int(rng.integers(2))
    return given, attributes, with_ending(rng, given, attributes, y, is_gated and product("gate_"))


ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    Activation.TANH_GELU: lambda x: x * (1 + np.tanh((x + 0.044715 * x**3) * 0.797884561)) / 2,
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def random_operand(rng, shape):
    """Return noise that broadcasts to this shape, in one of the ways that graphs have."""
    images, *pixels, channels = shape
    per_image = (images, *[1] * len(pixels), channels)
    shapes = [shape, (1, *shape[1:]), per_image, (channels,), (*shape[:-1], 1), ()]
    return noise(rng, *shapes[rng.integers(len(shapes))])


def with_ending(rng, given, attributes, y, gate):
    """Give a layer a random activation and operands, and return what they make of its sums."""
    kind = attributes["activation"] = int(rng.integers(len(Activation)))
    y = ACTIVATIONS[kind](y) if gate is False else y * ACTIVATIONS[kind](gate)
    shape = (2 if len(y) == 1 and rng.random() < 0.5 else len(y), *y.shape[1:])
    operations = {"multiplier": np.multiply, "addend": np.add, "addend2": np.add}
    operations["slopes"] = lambda y, slopes: np.where(y > 0, y, y * slopes)
    for name, operation in operations.items():
        if rng.random() < 0.4:
            given[name] = random_operand(rng, shape)
            y = operation(y, given[name])
    return y


def random_attention(rng):
    images, heads, depth = rng.integers(1, 3), int(rng.integers(1, 4)), rng.integers(1, 100)
    counts = rng.integers(1, 200), *[rng.integers(1, 300)] * 2
    # Trained heads have large means, which mustn't cost precision.
    means = [noise(rng, heads * depth) * size for size in (0.5, 30, 30)]
    tokens = [noise(rng, images, count, heads * depth) for count in counts]
    return [x + mean for x, mean in zip(tokens, means, strict=True)], heads, means[2]
