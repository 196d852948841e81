"""What transformers need of the kernels, beside numpy, for every instruction set."""

import numpy as np
import pytest

from ortdiffusion.onnxgraph.layouts import to_pieces
from ortdiffusion.runtime.kernels.modes import BFLOAT16, FLOAT, INT8, INT16, LONGEST_WEIGHTS
from tests.support import kernels as k
from tests.support import matrices as m
from tests.support.kernels import noise
from tests.support.measures import relative_error

LAYOUTS = pytest.mark.parametrize("layout", m.LAYOUTS)
ATTENTION_BOUNDS = {INT8: 0.03, INT16: 0.008, BFLOAT16: 0.008, FLOAT: 2e-4}


@LAYOUTS
def test_linear_layers_match_numpy(instructions, layout):
    for seed in range(25):
        inputs, attributes, expected = m.random_linear(
            np.random.default_rng(seed), layout, instructions
        )
        y = m.layer(inputs, attributes, instructions, threads=5).run_guarded()["y"]
        assert y.shape == expected.shape, seed
        assert relative_error(y, expected) < 1.5e-3, seed
        assert np.array_equal(y, m.layer(inputs, attributes, instructions, 1).run()["y"]), seed


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_of_a_run_do_not_overflow(instructions, sign):
    """The weights are as long as they may be, and a token points exactly their way."""
    levels = np.tile(np.int8([1, 1, -1, -1]) * (LONGEST_WEIGHTS // 4), (16, 1024))
    x = sign * m.rotated(levels[:1]).astype(np.float32)
    inputs = {"x": x, "balance": np.ones(4096, np.float32), "weight": to_pieces(levels)}
    inputs["weight_steps"] = np.ones(16, np.float32)
    y = m.layer(inputs, {"channels": 16}, instructions).run()["y"]
    np.testing.assert_allclose(y, m.rotated(x) @ levels.T, rtol=0.015)


@LAYOUTS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_just_its_token(instructions, layout, value):
    rng, (bits, is_int8) = np.random.default_rng(0), m.LAYOUTS[layout]
    inputs = m.random_matrix(rng, 21, 137, layout)[0] | {"x": noise(rng, 2, 9, 137)}
    inputs |= {"balance": np.ones(137, np.float32)} if bits or is_int8 else {}
    inputs["x"][1, 8, 136] = value
    y = m.layer(inputs, {"channels": 21}, instructions).run_guarded()["y"]
    assert not np.isfinite(y[1, 8]).any() and np.isfinite(y).sum() == y.size - 21


def test_a_norm_alone_is_modulated_and_added(instructions):
    rng = np.random.default_rng(0)
    (x, stream), gain, gate = noise(rng, 2, 2, 50, 200), noise(rng, 200), noise(rng, 2, 1, 200)
    inputs = {"x": x, "gain": gain, "factor": gate, "term": stream}
    y = m.layer(inputs, {"rms": 1, "epsilon": 0.1}, instructions).run_guarded()["y"]
    normal = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.1)
    assert relative_error(y, stream + normal * gain * gate) < 1e-6


def test_heads_are_normed_and_rotated(instructions):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        images, tokens, heads, depth = rng.integers(1, [3, 50, 4, 70]) * [1, 1, 1, 2]
        inputs = (
            noise(rng, images, tokens, heads * depth),
            *m.random_rotation(rng, images, tokens, depth),
        )
        rotary = {"epsilon": 0.1, "interleaved": seed % 2}
        y = k.Operator("RotaryNorm", inputs, rotary, instructions).run_guarded()["y"]
        assert relative_error(y, m.placed(*inputs, **rotary)) < 1e-6, seed


@pytest.mark.parametrize("format", ATTENTION_BOUNDS, ids=["int8", "int16", "bf16", "fp32"])
def test_attention_takes_rotations_masks_and_shared_heads(instructions, format):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        (q, key, v), heads, more, rotary = m.random_placed_attention(rng)
        y = k.attention(q, key, v, heads, format, instructions, 2, rotary, **more).run_guarded()[
            "y"
        ]
        q, key = (
            m.placed(x, *(more[f"{side}_{name}"] for name in ("gain", "cos", "sin")), **rotary)
            for side, x in (("query", q), ("key", key))
        )
        expected = k.attended(q, key, v, heads, more["bias"])
        assert relative_error(y, expected) < ATTENTION_BOUNDS[format], seed


def test_a_hidden_block_of_keys_has_no_effect(instructions):
    q, key, v = noise(np.random.default_rng(0), 3, 1, 200, 32)
    bias = np.where(np.arange(200) < 130, -np.inf, 0).astype(np.float32)[None, None, None]
    y = k.attention(q, key, v, 2, FLOAT, instructions, bias=bias).run_guarded()["y"]
    assert relative_error(y, k.attended(q, key[:, 130:], v[:, 130:], 2)) < ATTENTION_BOUNDS[FLOAT]
