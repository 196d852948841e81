"""Each kernel beside numpy, on random shapes, for every instruction set that the machine has."""

import numpy as np
import pytest

from ortdiffusion.onnxgraph.layouts import to_packed
from ortdiffusion.runtime.kernels.modes import BFLOAT16, FLOAT, INT8, INT16_LEVELS, Mode
from tests.support import kernels as k
from tests.support.kernels import noise, random_attention, random_layer
from tests.support.measures import relative_error

FORMATS = pytest.mark.parametrize("format", [INT8, BFLOAT16, FLOAT], ids=["int8", "bf16", "fp32"])
ROUNDED = pytest.mark.parametrize("format", [INT8, BFLOAT16], ids=["int8", "bf16"])
# Against the same rounding in numpy. A value that lies between two levels may go either way.
BOUNDS = {INT8: 1.5e-3, BFLOAT16: 1e-3, FLOAT: 5e-5}
ATTENTION_BOUNDS = {INT8: 0.03, BFLOAT16: 0.008}  # against exact sums, on noise


def statistics(moments):
    """Return each image's and channel's mean and variance, from a layer's moments."""
    counts = moments[..., :1].astype(float)
    means, squares = np.split(np.where(counts > 0, moments[..., 1:], 0).astype(float), 2, -1)
    mean = (counts * means).sum(1, keepdims=True) / counts.sum(1, keepdims=True)
    return mean[:, 0], (squares + counts * (means - mean) ** 2).sum(1) / counts.sum(1)


def check_moments(outputs):
    y = outputs["y"].astype(float)
    pixels, (mean, variance) = y.reshape(len(y), -1, y.shape[-1]), statistics(outputs["moments"])
    assert relative_error(mean, pixels.mean(1)) < 1e-4
    np.testing.assert_allclose(variance, pixels.var(1), rtol=1e-3, atol=1e-6)


@FORMATS
def test_layers_match_numpy(instructions, format):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        inputs, attributes, expected = random_layer(rng, format, instructions)
        outputs = k.layer(inputs, attributes, instructions).run_guarded()
        assert outputs["y"].shape == expected.shape, seed
        assert relative_error(outputs["y"], expected) < BOUNDS[format], seed
        if attributes.get("keeps_moments"):
            check_moments(outputs)


@FORMATS
def test_winograd_matches_numpy_and_is_near_the_direct_sums(instructions, format):
    """These maps are wide or tall enough for several runs and blocks."""
    # In int16, a term of an outlier that lies between two levels may go either way.
    like_numpy, like_direct = (1 / INT16_LEVELS, 0.002) if format == INT8 else (1e-4, 0.005)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        images, sides = rng.integers(1, 4), rng.permutation(rng.integers(3, [12, 200]))
        (inputs, outputs), (before, after) = rng.integers(1, 150, 2), rng.integers(3, size=2)
        unit = 1 if seed % 3 else 16  # whole vectors of channels are read without a copy
        inputs += -inputs % unit
        given, weight = k.random_weight(rng, (outputs, inputs, 3, 3), format)
        x = k.rounded(k.awkward(rng, images, *sides, inputs).astype(float), format)
        expected = k.convolved_as_kernels(x, weight, 1, before, after, format, instructions)
        given |= {"balance": np.ones(inputs, np.float32)} if format == INT8 else {}
        given |= k.in_maps(rng, x.astype(np.float32), unit) if seed % 2 else {"x": np.float32(x)}
        given["addend"] = noise(rng, *expected.shape)
        attributes = {"channels": outputs, "kernel": 3, "pad_before": before, "pad_after": after}
        attributes = {name: int(value) for name, value in attributes.items()} | {"keeps_moments": 1}
        made = k.layer(given, attributes, instructions, threads=5).run_guarded()
        alone = k.layer(given, attributes, instructions, threads=1).run()
        assert np.array_equal(made["y"], alone["y"]), seed
        sums = made["y"] - given["addend"] - given["bias"]
        assert relative_error(sums, expected) < like_numpy, seed
        assert relative_error(sums, k.convolved(x, weight, 1, before, after)) < like_direct, seed
        check_moments(made)


@pytest.mark.parametrize("channels", [448, 449, 640, 2560])
def test_the_largest_int16_sums_do_not_overflow(instructions, channels):
    """All taps are alike and all pixels too, so Winograd's terms are at their largest."""
    levels = np.full((1, channels, 3, 3), 127, np.int8)
    sums = np.full((9, 16), 127 * channels, np.float32)
    x = np.ones((1, 10, 10, channels), np.float32)
    inputs = {"x": x, "balance": np.ones(channels, np.float32), "weight": to_packed(levels)}
    inputs |= {"weight_steps": np.ones(1, np.float32), "weight_sums": sums}
    y = k.layer(inputs, {"channels": 1, "kernel": 3}, instructions).run()["y"]
    np.testing.assert_allclose(y, k.convolved(x, levels.astype(float)), rtol=1e-5)


@ROUNDED
def test_a_huge_pixel_costs_only_the_outputs_that_read_it_their_precision(instructions, format):
    rng = np.random.default_rng(0)
    inputs = k.random_weight(rng, (21, 37, 3, 3), format)[0] | {"x": noise(rng, 1, 12, 12, 37)}
    inputs |= {"balance": np.ones(37, np.float32)} if format == INT8 else {}
    attributes = {"channels": 21, "kernel": 3, "pad_before": 1, "pad_after": 1}
    before = k.layer(inputs, attributes, instructions).run()["y"]
    inputs["x"][0, 4, 7] *= 1e6
    after = k.layer(inputs, attributes, instructions).run()["y"]
    rows, columns = slice(3, 6), slice(6, 9)
    if Mode(instructions, format).square_side == 4:  # whose terms mix a square's pixels, in fp32
        rows, columns = slice(0, 8), slice(4, 12)
        far = np.ones((12, 12), bool)
        far[3:6, 6:9] = False
        assert abs(after - before)[0, far].max() < 1e-5 * abs(after).max()
    after[0, rows, columns] = before[0, rows, columns]
    assert np.array_equal(after, before)


def test_a_group_norm_is_exact_on_a_large_flat_map(instructions):
    """Sums of squares in fp32 would lose deviations that are a thousandth of the mean."""
    rng = np.random.default_rng(0)
    x, gain, shift = 100 + noise(rng, 2, 200, 150, 24) / 10, *noise(rng, 2, 24)
    inputs = {"x": x, "gain": gain, "shift": shift}
    y = k.layer(inputs, {"groups": 4, "epsilon": 1e-6}, instructions).run_guarded()["y"]
    assert relative_error(y, k.normalised(x.astype(float), gain, shift, 4, 1e-6)) < 1e-4


def test_a_norm_takes_the_moments_that_its_inputs_layers_kept(instructions):
    rng, maps = np.random.default_rng(0), {}
    for suffix, channels in ("", 20), ("2", 70):
        inputs = k.random_weight(rng, (channels, 9, 1, 1), FLOAT)[0] | {
            "x": noise(rng, 3, 19, 17, 9)
        }
        made = k.layer(inputs, {"channels": channels, "keeps_moments": 1}, instructions).run()
        maps |= {f"x{suffix}": made["y"], f"moments{suffix}": made["moments"]}
    affine = {"gain": noise(rng, 90), "shift": noise(rng, 90)}
    expected = k.normalised(np.concatenate([maps["x"], maps["x2"]], -1), *affine.values(), 6, 1.0)
    y = k.layer(maps | affine, {"groups": 6}, instructions).run()["y"]
    assert relative_error(y, expected) < 1e-5
    maps["moments2"][..., 1:] *= 2
    assert relative_error(k.layer(maps | affine, {"groups": 6}, instructions).run()["y"], y) > 0.01


@FORMATS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("height", [6, 10], ids=["direct", "winograd"])
def test_a_value_that_is_not_finite_spoils_just_the_pixels_or_squares_that_read_it(
    instructions, format, value, height
):
    rng = np.random.default_rng(0)
    inputs = k.random_weight(rng, (21, 37, 3, 3), format)[0] | {"x": noise(rng, 2, height, 7, 37)}
    inputs |= {"balance": np.ones(37, np.float32)} if format == INT8 else {}
    inputs["x"][1, 0, 3, 36] = value
    attributes = {"channels": 21, "kernel": 3, "pad_before": 1, "pad_after": 1}
    is_finite = np.isfinite(k.layer(inputs, attributes, instructions).run_guarded()["y"])
    assert not is_finite[1, :2, 2:5].any()
    has_wide_squares = height == 10 and Mode(instructions, format).square_side == 4
    is_finite[np.s_[1, :4] if has_wide_squares else np.s_[1, :2, 2:5]] = True
    assert is_finite.all()


@FORMATS
def test_zeros_give_the_bias(instructions, format):
    inputs = k.random_weight(np.random.default_rng(0), (5, 7), format)[0]
    inputs |= {"x": np.zeros((2, 3, 7), np.float32)}
    inputs |= {"balance": np.ones(7, np.float32)} if format == INT8 else {}
    assert (k.layer(inputs, {"channels": 5}, instructions).run()["y"] == inputs["bias"]).all()


@ROUNDED
def test_attention_matches_numpy(instructions, format):
    for seed in range(40):
        tokens, heads, mean = random_attention(np.random.default_rng(seed))
        y = k.attention(*tokens, heads, format, instructions).run_guarded()["y"]
        error = relative_error(y - mean, k.attended(*tokens, heads) - mean)
        assert error < ATTENTION_BOUNDS[format], seed


@ROUNDED
def test_attention_with_outliers_and_zeros(instructions, format):
    rng = np.random.default_rng(0)
    q, key, v = noise(rng, 3, 1, 333, 48)
    q[0, 5], q[0, 0] = 0, 1000 * key[0, 300]  # which attend to all keys, and to one
    y = k.attention(q, key, v, 2, format, instructions).run_guarded()["y"]
    expected = k.attended(q, key, v, 2)
    assert relative_error(y[0, 0], v[0, 300]) < ATTENTION_BOUNDS[format]
    assert np.abs(y - expected).max() < 0.3
    assert (
        not k.attention(*np.zeros((3, 1, 70, 8), np.float32), 2, format, instructions)
        .run()["y"]
        .any()
    )


def test_bf16_attention_keeps_the_tokens_beside_one_that_takes_nearly_all_weight(instructions):
    """As a prompt's first token does. Its value is small, so the others make the result."""
    rng = np.random.default_rng(0)
    q, (key, v) = noise(rng, 1, 100, 40), noise(rng, 2, 1, 77, 40)
    q[..., 0], key[0, 0, 0], v[0, 0] = 8, 6, 0
    y = k.attention(q, key, v, 1, BFLOAT16, instructions).run()["y"]
    assert relative_error(y, k.attended(q, key, v, 1)) < 0.03


@ROUNDED
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", range(3))
def test_attention_never_hides_a_value_that_is_not_finite(instructions, format, value, place):
    tokens = noise(np.random.default_rng(0), 3, 2, 301, 16)
    tokens[place, 1, 299, 3] = value
    is_finite = np.isfinite(k.attention(*tokens, 2, format, instructions).run_guarded()["y"])
    assert not is_finite[1, 299, 3] and is_finite[0].all() and is_finite[1, :, 8:].all()


@ROUNDED
def test_results_do_not_depend_on_the_number_of_threads(fastest, format):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        inputs, attributes, _ = random_layer(rng, format)
        tokens, heads, _ = random_attention(rng)
        layers = [k.layer(inputs, attributes, fastest, threads).run()["y"] for threads in (1, 5)]
        mixed = [k.attention(*tokens, heads, format, fastest, n).run()["y"] for n in (1, 5)]
        assert np.array_equal(*layers) and np.array_equal(*mixed)
