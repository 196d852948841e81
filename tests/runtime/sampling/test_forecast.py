"""`--fast`'s choice of steps, and its forecasts on a denoiser that is known exactly."""

import math

import numpy as np
import pytest

from ortdiffusion.arrays import Size
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.sampling.forecast import Forecast, is_forecast
from ortdiffusion.runtime.sampling.samplers import SAMPLERS
from ortdiffusion.runtime.sampling.schedules import make_schedule
from tests.support.measures import relative_error

# A photograph's spectrum, so that details keep appearing until the last step. Emoji settle early.
VARIANCES = (np.hypot(*np.meshgrid(*[np.fft.fftfreq(64)] * 2)).ravel() + 0.02) ** -2
VARIANCES /= VARIANCES.mean()
# The prompt settles a tenth of that variance.
PROMPTED_MEAN = np.random.default_rng(1).normal(0, np.sqrt(0.1 * VARIANCES))


def test_a_third_of_the_steps_call_the_denoiser_with_the_first_and_the_last_two():
    for steps in range(10, 200):
        called = [index for index in range(steps) if not is_forecast(index, steps)]
        assert called[0] == 0 and called[-2:] == [steps - 2, steps - 1]
        assert max(np.diff(called)) == 3 and len(called) <= steps / 3 + 2


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ([5], 5),
        ([0, 4], 4),  # no trend has been put to the test yet
        ([0, 4, 8], 12),
        ([0, 4, 6], 7),
        ([0, 4, 3], 3.25),
        ([0, 4, 1], 2.5),  # no further than the middle of the swing
        ([0, 1, 4], 7),
        ([3, 3, 4], 4),
    ],
)
def test_it_follows_the_share_of_the_trend_that_last_came_true(estimates, expected):
    forecast = Forecast()
    for index, clean in enumerate(estimates):
        for _ in range(2):  # as Heun does
            forecast.note(2.0**-index, *np.full((2, 3), clean, np.float32))
    result = forecast.at(2.0 ** -len(estimates))
    assert result.dtype == np.float32 and result == pytest.approx(expected)


def test_a_second_estimate_at_a_level_replaces_the_first():
    forecast = Forecast()
    forecast.note(16, *np.full(2, -9.0))
    assert forecast.at(8) == -9
    for sigma, clean in ((8, 1.0), (4, 7.0), (4, 3.0)):
        forecast.note(sigma, *np.full(2, clean))
    assert forecast.at(2) == pytest.approx(3 + 0.6 * (3 - 1))


@pytest.mark.parametrize(
    ("earlier", "kept"),
    [(None, 0.25), ([5, 0], 1), ([3, 4], 0.6 + 0.4 * 0.25), ([-5, 0], 0.25), ([0, 0], 0.25)],
)
def test_guidance_shrinks_with_sigma_unless_it_kept_its_direction(earlier, kept):
    forecast, unguided = Forecast(), np.ones(2, np.float32)
    if earlier:
        forecast.note(8, unguided + np.float32(earlier), unguided)
    forecast.note(4, unguided + np.float32([2, 0]), unguided)
    result = forecast.at(1)
    assert result.dtype == np.float32 and result == pytest.approx([1 + 2 * kept, 1])


def test_guidance_outlasts_the_first_steps_from_pure_noise():
    forecast = Forecast()
    forecast.note(2.0**24, np.array(3.0), np.array(1.0))
    assert (forecast.at(30), forecast.at(7.5)) == (3, 2)


def sample(name, steps, guidance, fast):
    sampler, rng = SAMPLERS[name], np.random.default_rng(0)
    training = Manifest.read(DEMO_FOLDER).recipe.training
    schedule = make_schedule(training, sampler.convention, "leading", steps, Size(64, 64))
    forecast, done = Forecast(), []

    def denoise(x, level):
        if fast and is_forecast(len(done), steps):
            return forecast.at(level.sigma)
        negative, positive = (
            mean + (x - mean) * variances / (variances + level.sigma**2)
            for mean, variances in ((0, VARIANCES), (PROMPTED_MEAN, 0.9 * VARIANCES))
        )
        clean = negative + guidance * (positive - negative)
        forecast.note(level.sigma, clean, positive)
        return clean

    def noise():
        return rng.standard_normal(len(VARIANCES))

    start = noise() * math.hypot(1, schedule.levels[0].sigma)
    for x, _ in sampler.run(denoise, start, schedule, noise):
        done.append(x)
    return done[-1]


@pytest.mark.parametrize("guidance", [1, 7.5])
@pytest.mark.parametrize("name", SAMPLERS)
def test_it_beats_fewer_steps_where_details_come_late(name, guidance):
    full = sample(name, 20, guidance, fast=False)
    fast, fewer = sample(name, 20, guidance, fast=True), sample(name, 8, guidance, fast=False)
    assert relative_error(fast, full) < relative_error(fewer, full)
