"""Whole scheduler configs, as each of diffusers' classes saves them."""

import inspect
import json
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.scheduler import read_scheduler
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE, read_sampling
from tests.support import oracle
from tests.support.configs import BETAS
from tests.support.measures import relative_error
from tests.support.oracle import our_steps, stock_steps
from tests.support.paths import write_json

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # diffusers' own

SD = BETAS | {"steps_offset": 1, "clip_sample": False, "skip_prk_steps": True}
EXACT = [
    "DDIM",
    "DPMSolverMultistep",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "HeunDiscrete",
    "LCM",
    "LMSDiscrete",
    "PNDM",
    "UniPCMultistep",
]
# Every other class that takes betas, and those that only keep them from an earlier config.
OTHERS = {
    name.removesuffix("Scheduler")
    for name in dir(diffusers)
    if name.endswith("Scheduler")
    and "beta_start" in inspect.signature(getattr(diffusers, name).__init__).parameters
} - {*EXACT} | {"EDMEuler", "EDMDPMSolverMultistep"}


def saved(name, earlier=SD, **settings):
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(earlier, **settings)
    return json.loads(scheduler.to_json_string())


def assert_runs_as_its_reference(config):
    choice = read_scheduler(config)
    alphas = diffusers.DDIMScheduler(**BETAS).alphas_cumprod.numpy()
    np.testing.assert_allclose(choice.training.sigmas, (1 / alphas - 1) ** 0.5, rtol=1e-3)
    *_, expected = stock_steps(json.loads(choice.reference.to_json_string()), 5)
    *_, ours = our_steps(config, choice.sampler, 5)
    assert relative_error(ours, expected) < 1e-4
    assert read_sampling(config).sampler == choice.sampler
    return choice


@pytest.mark.parametrize("name", [*EXACT, *sorted(OTHERS)])
def test_each_class_on_stable_diffusions_betas(name, caplog):
    choice = assert_runs_as_its_reference(saved(name))
    assert (choice.replaced is None) == (name in EXACT)
    assert ("no exact match" in caplog.text) == (name not in EXACT)


@pytest.mark.parametrize(
    "earlier",
    ["DEISMultistep", "UniPCMultistep", "SASolver", "DDPM", "EDMDPMSolverMultistep", "TCD"],
)
def test_keys_that_an_earlier_class_left_behind(earlier):
    for name in (*EXACT, "DEISMultistep", "KDPM2Discrete"):
        config = saved(name) | saved(earlier) | {"_class_name": f"{name}Scheduler"}
        assert_runs_as_its_reference(config | {"use_karras_sigmas": True})


@pytest.mark.parametrize(
    ("name", "settings", "sampler"),
    [
        ("DPMSolverMultistep", {"algorithm_type": "dpmsolver"}, "dpmpp-2m"),
        ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver"}, "dpmpp-2m-sde"),
        ("DPMSolverMultistep", {"solver_order": 3, "solver_type": "heun"}, "dpmpp-2m"),
        ("DPMSolverMultistep", {"variance_type": "learned_range"}, "dpmpp-2m"),
        ("DPMSolverMultistep", {"_class_name": "DPMSolverSDEScheduler"}, "dpmpp-2m"),
        ("UniPCMultistep", {"solver_type": "bh1", "lower_order_final": False}, "unipc"),
        ("EulerDiscrete", {"use_beta_sigmas": True}, "euler"),
        ("PNDM", {"_class_name": "FlaxPNDMScheduler"}, "pndm"),
    ],
)
def test_settings_without_a_counterpart_are_named(name, settings, sampler):
    choice = assert_runs_as_its_reference(saved(name) | settings)
    assert choice.sampler == sampler
    assert all(str(value) in choice.replaced for value in settings.values())


def test_other_training_schedules_are_refused():
    for config, cause in (
        (saved("EDMDPMSolverMultistep", {}), "trained with EDM"),
        (saved("FlowMatchEulerDiscrete"), "trained with flow matching"),
        (saved("UniPCMultistep", use_flow_sigmas=True), "trained with flow matching"),
    ):
        with pytest.raises(ModelError, match=cause):
            read_scheduler(config)


def test_a_deis_folder_exports_and_draws_with_dpm_solver(small, caplog, cli):
    source = shutil.copytree(small("sd15"), "deis")
    write_json(Path(source, SCHEDULER_FILE), saved("DEISMultistep"))
    folder = export_model(source, "out", provider="cpu", slim=False)
    assert "DEISMultistepScheduler" in caplog.text and "becomes dpmpp-2m" in caplog.text
    assert "no exact match" in caplog.text and "generate with --sampler deis" in caplog.text
    assert Manifest.read(folder).recipe.defaults.sampler == "dpmpp-2m"
    validation = Manifest.read(folder).validation
    assert validation.image.latent_error < 1e-4
    assert list(validation.alterations) == ["scheduler"]
    assert re.search("Reference +scheduler: DEISMultistepScheduler", cli("info", folder)[1])
    scheduler = diffusers.DPMSolverMultistepScheduler(**BETAS, steps_offset=1)
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1)
    oracle.assert_matches(result, oracle.load(small("sd15"), scheduler=scheduler))
