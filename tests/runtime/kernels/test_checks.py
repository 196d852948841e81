"""A node from someone else's file gets an error, and never touches memory that isn't its own.

ORTDIFFUSION_FUZZ_SECONDS makes the fuzzing go on for that long, with further seeds.
"""

import itertools
import os
import time

import ml_dtypes
import numpy as np
import pytest

from ortdiffusion.runtime.kernels.modes import BFLOAT16, FLOAT, INT8, Library
from ortdiffusion.runtime.kernels.signatures import LAYER_ATTRIBUTES, AttentionInput, LayerInput
from tests.support import kernels as k
from tests.support import matrices as m

NAMES = [name.lower() for name in LayerInput.__members__]
NUMBERS = [0, 1, 2, 3, 5, 16, -1, -3, 31, 32, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
TYPES = [np.float32, np.int8, np.uint8, np.int64, np.float16, np.float64, ml_dtypes.bfloat16, bool]


def damaged(rng, x):
    shape = list(x.shape) or [1]
    axis = rng.integers(len(shape))
    match rng.integers(7):
        case 0:
            return x.astype(TYPES[rng.integers(len(TYPES))])
        case 1:
            shape[axis] = max(shape[axis] + rng.choice([-1, 1]), 0)
        case 2:
            shape[axis] = rng.choice([0, 1, 2, 2 * shape[axis]])
        case 3:
            shape.insert(axis, 1)
        case 4:
            del shape[axis]
        case 5:
            shape = rng.permutation(shape)
        case 6:
            return np.array(rng.choice(NUMBERS, x.shape)).astype(x.dtype)
    return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)


def damaged_operator(rng, instructions):
    operator = rng.choice(["Layer"] * 7 + ["Attention"] * 2 + ["RotaryNorm"])
    library = list(Library)[rng.integers(len(Library))]
    if operator == "Layer":
        if library == Library.CONVOLUTIONS:
            inputs, attributes, _ = k.random_layer(rng, rng.choice([INT8, BFLOAT16, FLOAT]))
        else:
            inputs, attributes, _ = m.random_linear(rng, rng.choice(list(m.LAYOUTS)))
        attributes, names = LAYER_ATTRIBUTES | attributes, NAMES
        if attributes["groups"] and rng.random() < 0.5:
            inputs["moments"] = k.noise(rng, len(inputs["x"]), 2, 1 + 2 * inputs["x"].shape[-1])
    else:
        (q, key, v), heads, more, attributes = m.random_placed_attention(rng)
        names = ["x", *(name.lower() for name in AttentionInput.__members__)]
        del names[1], names[4 if operator == "RotaryNorm" else len(names) :]
        inputs = {"x": q, "keys": key, "values": v} | more
        inputs = {name: inputs[name] for name in names if inputs[name] is not None}
        attributes |= {"num_heads": heads, "format": int(rng.choice(library.attention_formats))}
    attributes["threads"] = 2
    for _ in range(rng.integers(4)):
        name, setting = rng.choice(list(inputs)), rng.choice(list(attributes))
        match rng.integers(8):
            case 0 if name != "x":
                del inputs[name]
            case 1:
                inputs[rng.choice(names)] = inputs[name]
            case 2 | 3:
                attributes[setting] = NUMBERS[rng.integers(len(NUMBERS))]
            case 4:
                attributes[setting] = [None, "text", 0.5][rng.integers(3)]
            case _:
                inputs[name] = damaged(rng, inputs[name])
    given = [inputs.get(name) for name in names]
    return k.Operator(str(operator), given, attributes, instructions, 2, library)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_nodes_get_an_error_or_stay_within_their_tensors(fastest):
    end, refused = time.monotonic() + float(os.environ.get("ORTDIFFUSION_FUZZ_SECONDS", 0)), 0
    for seed in itertools.takewhile(lambda n: n < 300 or time.monotonic() < end, itertools.count()):
        operator = damaged_operator(np.random.default_rng(seed), fastest)
        try:
            operator.run()
        except RuntimeError:
            refused += 1
        else:
            operator.run_guarded()
    print(f"{fastest.name}: {refused} of {seed + 1} were refused")
    assert 0.4 < refused / seed < 0.8


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"x": np.zeros((2, 4, 4, 13), np.float32)}, {}, "weight doesn't fit"),
        ({"x": np.zeros((2, 4, 4, 8), np.float16)}, {}, "isn't float32"),
        ({"x": np.zeros((0, 4, 4, 8), np.float32)}, {}, "is empty"),
        ({"x": np.zeros((2, 16, 8), np.float32)}, {}, "four axes"),
        ({"x": np.zeros((2, 2, 4, 8), np.float32)}, {}, "smaller than the kernel"),
        ({"bias": np.zeros(4, np.float32)}, {}, "bias or scale doesn't fit"),
        ({"addend": np.zeros((3, 2, 2, 5), np.float32)}, {}, "addend doesn't fit"),
        ({"sides": np.array([9, 8])}, {"pad_before": 1, "pad_after": 1}, "twice the input's"),
        ({}, {"stride": 0}, "stride or padding is impossible"),
        ({}, {"channels": 2**62}, "weight doesn't fit"),
        ({}, {"groups": 3}, "groups don't divide"),
        ({}, {"threads": 0}, "threads is impossible"),
    ],
)
def test_each_refusal_names_its_cause(fastest, changes, attributes, message):
    inputs = k.random_weight(np.random.default_rng(0), (5, 8, 3, 3), BFLOAT16)[0]
    inputs |= {"x": np.zeros((2, 4, 4, 8), np.float32)} | changes
    with pytest.raises(RuntimeError, match=message):
        k.layer(inputs, {"channels": 5, "kernel": 3} | attributes, fastest).run()
