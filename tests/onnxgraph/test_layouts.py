"""Each layout of a weight is undone by its inverse."""

import numpy as np
import pytest

from ortdiffusion.onnxgraph import layouts
from ortdiffusion.onnxgraph.builder import Weight, onnx_type


def restored(pieces, shape, bits=8):
    stored = {
        f"layer.weight{suffix}": Weight(values.shape, onnx_type(values), values.copy)
        for suffix, values in pieces.items()
    }
    return layouts.restored(stored, "layer.weight", shape, bits)


@pytest.mark.parametrize(("bits", "block"), [(8, 64), (4, 32), (4, 128)])
@pytest.mark.parametrize("inputs", [64, 200])
def test_blocks(bits, block, inputs):
    """64 inputs in one block of 128 take as many bytes as they do in eight bits."""
    rng, blocks = np.random.default_rng(0), -(-inputs // block)
    levels = rng.integers(2**bits, size=(3, blocks, block), dtype=np.uint8)
    scales = rng.random((3, blocks), np.float32)
    expected = ((levels - 2.0 ** (bits - 1)) * scales[..., None]).reshape(3, -1)[:, :inputs]
    pieces = {"": layouts.to_blocks(levels, bits), ".scales": scales}
    np.testing.assert_allclose(restored(pieces, [3, inputs], bits), expected, rtol=1e-6)


def test_taps_and_channels_last():
    weight = np.arange(4 * 5 * 9, dtype=np.float32).reshape(4, 5, 3, 3)
    taps = {suffix: layouts.to_tap(weight, *place) for place, suffix in layouts.TAPS.items()}
    for pieces in (taps, {"": weight.transpose(layouts.TO_CHANNELS_LAST)}):
        assert np.array_equal(restored(pieces, weight.shape), weight)


@pytest.mark.parametrize("layout", ["whole", "a tensor for each piece", "blocks"])
def test_a_rotated_weight_in_uneven_pieces(layout):
    rng = np.random.default_rng(0)
    levels, steps = rng.integers(-8, 8, (300, 128), np.int8), rng.random(300, np.float32)
    balance = rng.random(100, np.float32)
    expected = (levels * steps[:, None] @ layouts.hadamard())[:, :100] * balance
    pieces = {".balance": balance}
    if layout == "whole":
        pieces |= {"": layouts.to_pieces(levels), ".steps": layouts.to_pieces(steps[:, None])[:, 0]}
    elif layout == "blocks":
        blocks = layouts.to_blocks((levels + 8).astype(np.uint8)[:, None], 4)
        pieces = {".rotated_balance": balance, "": blocks, ".scales": steps[:, None]}
    else:  # as formats 1 to 5 have it
        for at in (0, 256):
            pieces |= {f".{at}": levels[at:][:256].T, f".{at}.scales": steps[at:][:256]}
    np.testing.assert_allclose(restored(pieces, [300, 100], 4), expected, atol=1e-3)
