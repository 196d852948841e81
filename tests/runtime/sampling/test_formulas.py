"""The samplers and schedules that diffusers lacks, or has only with another package's noise."""

import importlib
import sys
import types
from itertools import pairwise

import numpy as np
import pytest

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Training
from ortdiffusion.runtime.models.stable_diffusion import SD, SDXL
from ortdiffusion.runtime.sampling.noise import Noise
from ortdiffusion.runtime.sampling.samplers import SAMPLERS
from ortdiffusion.runtime.sampling.schedules import beta_quantiles, make_schedule, stretched
from tests.support.measures import relative_error

pytest.importorskip("diffusers")

import diffusers
import scipy.stats
import torch
from diffusers.schedulers import AysSchedules

from ortdiffusion.export.sources.scheduler import read_scheduler
from tests.support.configs import BETAS
from tests.support.oracle import SHAPE, denoiser, our_steps, predict, stock_steps

EULER = BETAS | {"_class_name": "EulerDiscreteScheduler", "steps_offset": 1}


def schedule_of(name, steps, sampler="euler", training=None):
    training = training or read_scheduler(EULER).training
    convention = SAMPLERS[sampler].convention
    return make_schedule(training, convention, name, steps, Size(6, 6), SD.ays_sigmas)


class BrownianPath:
    """The noise between two sigmas, from increments that are drawn as they are first needed."""

    def __init__(self):
        self.draw, self.values = Noise(3, SHAPE), {}
        self.draw()  # the first latents

    def __call__(self, start, end):
        start, end = float(start), float(end)
        known = min(self.values, default=start)
        origin = self.values.get(min(self.values, key=lambda s: abs(s - start), default=0), 0)
        self.values[end] = self.values.setdefault(known, 0) + (known - end) ** 0.5 * self.draw()
        return torch.from_numpy((self.values[end] - origin) / (start - end) ** 0.5)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("name", ["linspace", "trailing", "karras", "exponential"])
def test_dpmpp_sde_equals_diffusers_on_one_brownian_path(name, prediction, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsde", types.ModuleType("torchsde"))
    stock = importlib.import_module("diffusers.schedulers.scheduling_dpmsolver_sde")
    config = EULER | {"prediction_type": prediction, f"use_{name}_sigmas": True}
    config |= {"timestep_spacing": name} if name == "trailing" else {}
    for steps in (2, 7, 30):
        scheduler = stock.DPMSolverSDEScheduler.from_config(config)
        scheduler.set_timesteps(steps)
        scheduler.noise_sampler = BrownianPath()
        expected = list(stock_steps(config, steps, scheduler))
        walked = our_steps(config, "dpmpp-sde", steps, name)
        for ours, theirs in zip(walked, [*expected[1::2], expected[-1]], strict=True):
            assert relative_error(ours, theirs) < 1e-4


def singlestep(denoise, x, schedule, noise):
    """Lu et al. 2022, algorithm 1 with r = 1/2, down to where the fresh noise takes over."""
    for now, then in pairwise(schedule.levels[:-1]):
        up = then.sigma * np.sqrt(now.sigma**2 - then.sigma**2) / now.sigma
        h = np.log(now.sigma / np.sqrt(then.sigma**2 - up**2))
        u = np.exp(-h / 2) * x - np.expm1(-h / 2) * denoise(x, now)
        middle = schedule.level_at(now.sigma * np.exp(-h / 2))
        x = np.exp(-h) * x - np.expm1(-h) * denoise(u, middle) + up * noise()
        yield x


def multistep(denoise, x, schedule, noise):
    """The diffusion SDE's exact solution, by quadrature, over a polynomial through the estimates.

    As in DPM-Solver++(3M), the polynomial's square term counts half.
    """
    times, estimates = [], []
    points, weights = np.polynomial.legendre.leggauss(30)
    for now, then in pairwise(schedule.levels[:-1]):
        times, estimates = [*times[-2:], -np.log(now.sigma)], [*estimates[-2:], denoise(x, now)]
        h, rows = np.log(now.sigma / then.sigma), np.reshape(estimates, (len(times), -1))
        terms = np.polynomial.polynomial.polyfit(np.subtract(times, times[-1]), rows, len(rows) - 1)
        terms[2:] /= 2
        s = h * (points + 1) / 2
        drift = np.polynomial.polynomial.polyval(s, terms) @ (np.exp(2 * (s - h)) * weights * h)
        fresh = then.sigma * np.sqrt(-np.expm1(-2 * h)) * noise()
        x = np.exp(-2 * h) * x + drift.reshape(x.shape) + fresh
        yield x


@pytest.mark.parametrize("name", ["linspace", "karras", "exponential", "ays"])
@pytest.mark.parametrize(
    ("sampler", "formula"), [("dpmpp-2s-a", singlestep), ("dpmpp-3m-sde", multistep)]
)
def test_each_step_follows_the_paper(sampler, formula, name):
    for steps in (2, 3, 7, 30):
        schedule, noise = schedule_of(name, steps, sampler), Noise(3, SHAPE)
        denoise = denoiser(predict, schedule)
        expected = list(
            formula(denoise, noise() * np.float64(schedule.noise_scale), schedule, noise)
        )
        expected.append(denoise(expected[-1], schedule.levels[-2]))
        for ours, theirs in zip(our_steps(EULER, sampler, steps, name), expected, strict=True):
            assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("sampler", [name for name in SAMPLERS if name != "lcm"])
def test_samplers_reach_a_known_distribution(sampler):
    mean, variance = 0.7, 0.25
    schedule, noise = schedule_of("karras", 200, sampler), Noise(3, (200, 200))

    def exact(x, level):
        return mean + (x - mean) * variance / (variance + level.sigma**2)

    start = mean + noise() * schedule.noise_scale
    *_, (x, _) = SAMPLERS[sampler].run(exact, start, schedule, noise)
    # TCD's fresh noise doesn't shrink with its steps, and so neither does its error.
    tolerance = 0.06 if sampler == "tcd" else 0.015
    assert (x.mean(), x.std()) == pytest.approx((mean, variance**0.5), abs=tolerance)


@pytest.mark.parametrize("sampler", ["euler", "dpmpp-2m", "ddim"])
@pytest.mark.parametrize(
    ("name", "timesteps"),
    [
        ("simple", [999, 857, 714, 571, 428, 285, 142]),
        ("sgm-uniform", [999, 856.286, 713.571, 570.857, 428.143, 285.429, 142.714]),
    ],
)
def test_even_timesteps_as_comfyui_spaces_them(name, timesteps, sampler):
    schedule = schedule_of(name, 7, sampler)
    sigmas, found = zip(*schedule.levels[:-1], strict=True)
    assert found == pytest.approx(timesteps, abs=1e-3)
    logarithms = np.interp(timesteps, range(1000), np.log(schedule.training.sigmas))
    assert sigmas == pytest.approx(np.exp(logarithms), rel=1e-5)
    assert [schedule.aim(index) for index in range(6)] == list(sigmas[1:])


def test_align_your_steps_equals_diffusers_at_ten_steps_and_keeps_its_shape_at_others():
    for family, key in ((SD, "StableDiffusionSigmas"), (SDXL, "StableDiffusionXLSigmas")):
        published = AysSchedules[key]
        assert stretched(family.ays_sigmas, 10) == pytest.approx(published[:-1])
        assert stretched(family.ays_sigmas, 5) == pytest.approx(published[:-1:2])
        assert stretched(family.ays_sigmas, 20)[1] == pytest.approx(np.prod(published[:2]) ** 0.5)
    scheduler = diffusers.EulerDiscreteScheduler.from_config(EULER)
    scheduler.set_timesteps(sigmas=AysSchedules["StableDiffusionSigmas"])
    *_, expected = stock_steps(EULER, 10, scheduler)
    *_, ours = our_steps(EULER, "euler", 10, "ays")
    assert relative_error(ours, expected) < 1e-4


def test_beta_quantiles_equal_scipys():
    shares = np.linspace(0, 1, 501)
    np.testing.assert_allclose(beta_quantiles(shares), scipy.stats.beta.ppf(shares, 0.6, 0.6), 1e-6)


def test_a_flow_model_shifts_the_schedules_that_it_takes():
    training = Training("flow", "trailing", flow_shift=3)
    even = np.array([1, 0.75, 0.5, 0.25])
    for name, times in (("simple", even), ("beta", scipy.stats.beta.ppf(even, 0.6, 0.6))):
        levels = schedule_of(name, 4, training=training).levels[:-1]
        assert [each.timestep for each in levels] == pytest.approx(3000 * times / (1 + 2 * times))
    with pytest.raises(InputError, match="choose from: trailing, simple"):
        schedule_of("karras", 4, training=training)


def test_deis_counts_the_steps_that_an_image_stands_in_for():
    scheduler = diffusers.DEISMultistepScheduler(**BETAS)
    scheduler.set_timesteps(20)
    scheduler.set_begin_index(12)
    schedule = schedule_of("linspace", 20, "deis")
    rest, x = schedule.from_step(12), Noise(3, SHAPE)()
    walk = SAMPLERS["deis"].run(
        denoiser(predict, rest), x * np.hypot(1, rest.levels[0].sigma), rest, None
    )
    for timestep in scheduler.timesteps[12:]:
        output = torch.from_numpy(predict(x, float(timestep)))
        x = scheduler.step(output, timestep, torch.from_numpy(x)).prev_sample.numpy()
    assert relative_error(list(walk)[-1][0] / np.hypot(1, rest.levels[-1].sigma), x) < 1e-4
