"""A transformer's layers for the CPU kernels, and the same sums in numpy."""

from functools import partial

import ml_dtypes
import numpy as np

from ortdiffusion.onnxgraph.layouts import STRIP, hadamard, to_blocks, to_pieces
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    LONGEST_ACTIVATIONS,
    LONGEST_WEIGHTS,
    PLAIN,
    ROTATED,
    ROUNDING_LENGTH,
    RUN_STEPS,
    Library,
)
from tests.support import kernels
from tests.support.kernels import awkward, noise, random_operand, rounded, with_ending

# The bits of each one's blocks, if it has those, and whether its products are in int8.
LAYOUTS = {
    "bf16": (0, False),
    "int8": (0, True),
    "int4-blocks": (4, True),
    "int8-blocks": (8, False),
}


layer = partial(kernels.layer, library=Library.TRANSFORMERS)


def rotated(x):
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % ROTATED)])
    return (x.reshape(-1, ROTATED) @ hadamard()).reshape(x.shape)


def longest_run(x):
    """Return each row's greatest length among the channels that are summed together in int16."""
    squares = np.square(x).reshape(*x.shape[:-1], -1, RUN_STEPS, 2, 2)
    return np.sqrt(squares.sum((-1, -3)).max((-1, -2)))


def rounded_tokens(x, instructions):
    x = rotated(x)
    steps = np.abs(x).max(-1) / 127
    if instructions.sums_pairs:
        steps = np.maximum(steps, longest_run(x) / (LONGEST_ACTIVATIONS - ROUNDING_LENGTH))
    steps = steps.clip(1e-30)[..., None]
    return (x / steps).round() * steps


def random_matrix(rng, outputs, inputs, layout, prefix=""):
    """Return a layer's inputs for a matrix, and the values that the kernels multiply by."""
    bits, is_int8 = LAYOUTS[layout]
    values, given = noise(rng, outputs, inputs) / inputs**0.5, {"bias": noise(rng, outputs)}
    if bits:
        block, middle = rng.choice([8, 16, 32, 64]) * 8 // bits, 1 << (bits - 1)
        stored = inputs + -inputs % (ROTATED * 4 // bits)
        levels = rng.integers(2 * middle, size=(outputs, stored // block, block))
        given["scales"] = noise(rng, *levels.shape[:2]) / np.float32(middle * inputs**0.5)
        given["weight"] = to_blocks(levels.astype(np.uint8), bits)
        values = ((levels - middle) * given["scales"][..., None]).reshape(outputs, -1)
    if is_int8:
        values = values if bits == 4 else rotated(values)
        peaks = np.abs(np.hstack([values, values[:, 0::2] + values[:, 1::2]])).max(1)
        steps = np.maximum(peaks / 127, longest_run(values) / (LONGEST_WEIGHTS - ROUNDING_LENGTH))
        given["steps"] = steps = steps.astype(np.float32)
        levels = (values / steps[:, None]).round()
        values = levels * steps[:, None]
        if not bits:
            given["weight"] = to_pieces(levels.astype(np.int8))
            given["steps"] = to_pieces(steps[:, None])[:, 0]
    else:
        values = rounded(values, BFLOAT16)[:, :inputs]
        given.setdefault("weight", values.T.astype(ml_dtypes.bfloat16))
    names = {name: (prefix or "weight_" * name.startswith("s")) + name for name in given}
    return {names[name]: array for name, array in given.items()}, values


def random_linear(rng, layout, instructions=PLAIN):
    """Return the inputs and attributes of a layer with random parts, and its exact output."""
    bits, is_int8 = LAYOUTS[layout]
    sizes = [rng.integers(1, most if rng.random() < 0.3 else 150) for most in (1500, 2000, 700)]
    tokens, inputs, outputs = map(int, sizes)
    x = awkward(rng, *([rng.integers(1, 4), tokens] if rng.random() < 0.8 else [3]), inputs)
    given, attributes, z = {"x": x}, {"channels": outputs}, x.astype(float)
    if rng.random() < 0.6:
        given["gain"], is_rms = noise(rng, inputs), int(rng.integers(2))
        attributes |= {"epsilon": 1e-2, "rms": is_rms}
        z = z if is_rms else z - z.mean(-1, keepdims=True)
        z = z / np.sqrt(np.square(z).mean(-1, keepdims=True) + 1e-2) * given["gain"]
        for name, operation in ("factor", np.multiply), ("term", np.add):
            if rng.random() < 0.7:
                given[name] = random_operand(rng, x.shape)
                z = operation(z, given[name])
    elif inputs > 1 and x.ndim == 3 and rng.random() < 0.5:
        given["x"], given["x2"] = np.split(x, [rng.integers(1, inputs)], -1)
    if bits or is_int8:
        given["balance"] = noise(rng, inputs)
        z = z * given["balance"]
    z = rounded_tokens(z, instructions) if is_int8 else rounded(z, BFLOAT16)

    def product(prefix):
        first = attributes[f"{prefix}first"] = STRIP * int(rng.choice([0, 0, 1, 13]))
        total = first + outputs + rng.choice([0, 0, 7])
        own, weight = random_matrix(rng, total, inputs, layout, prefix)
        given.update(own)
        return (z @ weight.T + own[f"{prefix}bias"])[..., first : first + outputs]

    y, gate = product(""), rng.random() < 0.3 and product("gate_")
    return given, attributes, with_ending(rng, given, attributes, y, gate)


def random_rotation(rng, images, tokens, depth):
    """Return a gain or None, cosines and sines."""
    angles = noise(rng, rng.choice([1, images]), tokens, 1, depth)
    return 1 + noise(rng, depth) / 4 if rng.random() < 0.8 else None, np.cos(angles), np.sin(angles)


def placed(x, gain, cos, sin, epsilon, interleaved):
    heads, channels = (
        x.astype(float).reshape(*x.shape[:2], -1, cos.shape[-1]),
        np.arange(cos.shape[-1]),
    )
    if gain is not None:
        heads = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * gain
    partners = channels ^ 1 if interleaved else np.roll(channels, len(channels) // 2)
    return (heads * cos + heads[..., partners] * sin).reshape(x.shape)


def random_placed_attention(rng):
    """Return queries, keys and values, the number of heads, further inputs, and their settings."""
    images, queries, keys, groups, sharing, depth = rng.integers(1, [3, 150, 200, 3, 4, 40])
    heads, depth = int(groups * sharing), 2 * depth
    q, (key, v) = (
        noise(rng, images, queries, heads * depth),
        noise(rng, 2, images, keys, groups * depth),
    )
    more = {}
    for side, count in ("query", queries), ("key", keys):
        names = (f"{side}_{name}" for name in ("gain", "cos", "sin"))
        more |= zip(names, random_rotation(rng, images, count, depth), strict=True)
    bias = more["bias"] = noise(rng, *(rng.choice([1, n]) for n in (images, heads, queries)), keys)
    bias[..., 1:][rng.random(bias[..., 1:].shape) < 0.5] = -1e9
    return (q, key, v), heads, more, {"epsilon": 0.1, "interleaved": int(rng.integers(2))}
