"""Samplers against diffusers' schedulers, step by step, around a made-up denoiser."""

import numpy as np
import pytest

from ortdiffusion.arrays import Size
from ortdiffusion.manifest import Training
from ortdiffusion.runtime.sampling.noise import Noise
from ortdiffusion.runtime.sampling.samplers import FLOW_SAMPLERS, SAMPLERS
from ortdiffusion.runtime.sampling.schedules import (
    CURVES,
    FLOW_SCHEDULES,
    SCHEDULES,
    SPACINGS,
    make_schedule,
)
from tests.support.measures import relative_error

pytest.importorskip("diffusers")

from tests.support.oracle import denoiser, our_steps, stock_steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:__array_wrap__"),  # diffusers' own
]

STOCK = {
    "pndm": {"_class_name": "PNDMScheduler", "skip_prk_steps": True},
    "ddim": {"_class_name": "DDIMScheduler", "clip_sample": False},
    "euler": {"_class_name": "EulerDiscreteScheduler"},
    "euler-a": {"_class_name": "EulerAncestralDiscreteScheduler"},
    "heun": {"_class_name": "HeunDiscreteScheduler"},
    "lms": {"_class_name": "LMSDiscreteScheduler"},
    "dpmpp-2m": {"_class_name": "DPMSolverMultistepScheduler"},
    "dpmpp-2m-sde": {
        "_class_name": "DPMSolverMultistepScheduler",
        "algorithm_type": "sde-dpmsolver++",
    },
    "dpm2-a": {"_class_name": "KDPM2AncestralDiscreteScheduler"},
    "deis": {"_class_name": "DEISMultistepScheduler"},
    "tcd": {"_class_name": "TCDScheduler"},
    "unipc": {"_class_name": "UniPCMultistepScheduler"},
    "lcm": {"_class_name": "LCMScheduler"},
}
WITHOUT_CURVES = ("pndm", "ddim", "euler-a", "lcm", "tcd")
PAIRS = [
    (sampler, schedule)
    for sampler in STOCK
    for schedule in (None, *(() if sampler in ("lcm", "tcd") else (*SPACINGS, *CURVES)))
    if not (schedule in CURVES and sampler in WITHOUT_CURVES)
]


def config_for(sampler, schedule, prediction):
    config = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    config |= {
        "steps_offset": 1,
        "prediction_type": prediction,
        **STOCK.get(sampler, STOCK["euler"]),
    }
    if schedule in SPACINGS:
        config["timestep_spacing"] = schedule
    elif schedule:
        config[f"use_{schedule}_sigmas"] = True
    return config


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(("sampler", "schedule"), PAIRS)
def test_each_step_equals_diffusers(sampler, schedule, prediction):
    config = config_for(sampler, schedule, prediction)
    name = "beta" if schedule == "beta" else None  # which is no export's default
    # In one step along a curve, diffusers' DEIS stays where it is.
    for steps in (1, 2, 3, 7, 30)[sampler == "deis" and schedule in CURVES :]:
        expected = list(stock_steps(config, steps))
        # These report the halves of a step apart.
        if sampler in ("heun", "dpm2-a"):
            expected = [*expected[1::2], expected[-1]]
        elif sampler == "pndm" and steps > 1:
            expected = expected[1:]
        for ours, theirs in zip(our_steps(config, sampler, steps, name), expected, strict=True):
            assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_schedule_stays_finite_at_any_step_count(sampler):
    config = config_for(sampler, None, "v_prediction")
    for schedule in SCHEDULES:
        for steps in (1, 2, 61, 499, 500):
            walked = list(our_steps(config, sampler, steps, schedule))
            assert len(walked) == steps
            assert np.isfinite(walked[-1]).all()


@pytest.mark.parametrize("name", FLOW_SCHEDULES)
@pytest.mark.parametrize("sampler", FLOW_SAMPLERS)
def test_flow_samplers_reach_a_known_distribution(sampler, name):
    mean, deviation = 0.7, 0.5

    def exact_velocity(x, timestep):
        t = timestep / 1000
        variance = ((1 - t) * deviation) ** 2 + t**2
        return (t - (1 - t) * deviation**2) / variance * (x - (1 - t) * mean) - mean

    run, convention = SAMPLERS[sampler]
    schedule = make_schedule(
        Training("flow", "trailing", flow_shift=3), convention, name, 300, Size(100, 100)
    )
    noise = Noise(3, (100, 100))
    start = noise() * schedule.noise_scale
    *_, (x, _) = run(denoiser(exact_velocity, schedule), start, schedule, noise)
    assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.02)
