"""Rounding a weight, with and without a sketch of its inputs."""

import pytest
import torch

from ortdiffusion.export.precision.rotated import rotated, row_steps
from ortdiffusion.export.precision.rounding import round_blocks
from ortdiffusion.export.precision.sketches import Sketch, sketching
from ortdiffusion.runtime.kernels.modes import LONGEST_WEIGHTS
from tests.support.matrices import longest_run
from tests.support.measures import relative_error

INPUTS = 300


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(64, INPUTS) * torch.randn(INPUTS).exp()


def error(weight, tokens, seen=None):
    sketch = None if seen is None else Sketch(INPUTS)
    for some in seen.split(100) if sketch else ():
        sketch.add(some)
    levels, scales, balance = round_blocks(weight, 4, 32, sketch)
    rounded = rotated((levels * scales[..., None]).flatten(1))[:, :INPUTS] * balance
    return relative_error(tokens @ rounded.T, tokens @ weight.T)


def test_a_sketch_halves_the_error_on_like_inputs_and_costs_others_little(weight):
    seen, alike = torch.randn(2, 400, 20) @ torch.randn(20, INPUTS) + torch.randn(2, 400, INPUTS)
    assert error(weight, alike, seen) < 0.5 * error(weight, alike)
    unlike = torch.randn(400, INPUTS)
    assert error(weight, unlike, seen) < 1.25 * error(weight, unlike)


@pytest.mark.parametrize("kind", ["zeros", "one token", "one channel", "huge channel", "nan"])
def test_inputs_that_tell_nothing_do_no_harm(weight, kind):
    tokens, seen = torch.randn(2, 200, INPUTS)
    seen = {
        "zeros": 0 * seen,
        "one token": seen[:1],
        "one channel": seen * torch.eye(INPUTS)[7],
        "huge channel": seen * (1 + 3e4 * torch.eye(INPUTS)[7]),
        "nan": seen.where(seen < 3, torch.nan),
    }[kind]
    assert error(weight, tokens, seen) < 1.4 * error(weight, tokens)


def test_layers_that_read_one_value_share_a_sketch():
    root, sketches = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3)), {}
    with torch.no_grad(), sketching(root, "012", sketches):
        for x in torch.randn(2, 5, 8):
            root[2](root[0](x) + root[1](x))
    assert sketches["0"] is sketches["1"] is not sketches["2"]
    assert sketches["0"].squares.sum() == pytest.approx(10)


def test_int8_levels_keep_the_bounds_that_the_kernels_rely_on(weight):
    rows = torch.cat([rotated(weight), torch.ones(1, 384), torch.eye(384)[:1]])
    levels = (rows / row_steps(rows)[:, None]).round().numpy()
    assert longest_run(levels).max() <= LONGEST_WEIGHTS
    assert abs(levels).max() <= 127 and abs(levels[:, 0::2] + levels[:, 1::2]).max() <= 128
