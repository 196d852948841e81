"""Whole scheduler configs, as each of diffusers' classes saves them."""

import inspect
import json
import re
import shutil
from dataclasses import astuple, replace
from pathlib import Path

import diffusers
import numpy as np
import pytest

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.scheduler import read_scheduler
from ortdiffusion.export.sources.source import open_folder
from ortdiffusion.export.validate.comparison import compare
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE, read_sampling
from tests.support import oracle
from tests.support.configs import BETAS
from tests.support.measures import relative_error
from tests.support.oracle import our_steps, stock_steps
from tests.support.paths import edit_json, write_json

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # diffusers' own

SD = BETAS | {"steps_offset": 1, "clip_sample": False, "skip_prk_steps": True}
EXACT = [
    "DDIM",
    "DEISMultistep",
    "DPMSolverMultistep",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "HeunDiscrete",
    "KDPM2AncestralDiscrete",
    "LCM",
    "LMSDiscrete",
    "PNDM",
    "TCD",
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


def with_scheduler(source, config):
    copy = Path(shutil.copytree(source, "source"))
    (copy / "model_notes.json").unlink()
    write_json(copy / SCHEDULER_FILE, config)
    edit_json(copy / "model_index.json", scheduler=["diffusers", config["_class_name"]])
    return copy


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
    for name in (*EXACT, "KDPM2Discrete"):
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
        ("DEISMultistep", {"solver_order": 3, "lower_order_final": False}, "deis"),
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


@pytest.mark.parametrize(
    ("name", "settings", "defaults", "keywords"),
    [
        ("DEISMultistep", {}, (50, 7.5, "deis", None), {}),
        ("TCD", {}, (4, 1, "tcd", None), {"eta": 0.3}),
        ("KDPM2AncestralDiscrete", {}, (50, 7.5, "dpm2-a", None), {}),
        ("EulerDiscrete", {"use_beta_sigmas": True}, (50, 7.5, "euler", "beta"), {}),
    ],
)
def test_a_folder_defaults_to_its_own_scheduler(small, caplog, name, settings, defaults, keywords):
    source = with_scheduler(small("sd15"), saved(name, **settings))
    folder = export_model(source, "out", provider="cpu", precision="fp32", slim=False)
    manifest = Manifest.read(folder)
    assert astuple(manifest.recipe.defaults)[2:] == defaults
    assert "no exact match" not in caplog.text and "few-step" not in caplog.text
    assert manifest.validation.image.latent_error < 1e-4 and not manifest.validation.alterations
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1, steps=min(defaults[0], 16))
    oracle.assert_matches(result, oracle.load(source), oracle.arguments(result.request) | keywords)


def test_compare_gives_tcd_its_gamma(small):
    source = with_scheduler(small("sdxl"), saved("TCD"))
    folder = export_model(source, "out", provider="cpu", precision="fp32", slim=False)
    request = Request("a dog", seed=1, width=64, height=64)
    assert compare(open_folder(source), folder, request, "cpu").psnr >= 70


def test_a_folder_without_a_counterpart_draws_with_the_nearest(small, caplog, cli):
    source = with_scheduler(small("sd15"), saved("SASolver"))
    folder = export_model(source, "out", provider="cpu", slim=False)
    assert "SASolverScheduler" in caplog.text and "becomes dpmpp-2m" in caplog.text
    validation = Manifest.read(folder).validation
    assert validation.image.latent_error < 1e-4
    assert list(validation.alterations) == ["scheduler"]
    assert re.search("Reference +scheduler: SASolverScheduler", cli("info", folder)[1])
    scheduler = diffusers.DPMSolverMultistepScheduler(**BETAS, steps_offset=1)
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1, steps=4)
    oracle.assert_matches(result, oracle.load(small("sd15"), scheduler=scheduler))


def test_a_sampler_that_cannot_be_validated_is_named(caplog):
    read_scheduler(saved("DPMSolverMultistep") | {"_class_name": "DPMSolverSDEScheduler"})
    assert 'generate with `sampler="dpmpp-sde"`' in caplog.text


def without(config, key):
    """The config with a key left out, and with a wrong value that is marked to be ignored."""
    yield {name: value for name, value in config.items() if name != key}
    yield config | {key: 0.5, "_use_default_values": [key]}


@pytest.mark.parametrize("name", EXACT)
def test_a_missing_key_has_its_classes_default(name, caplog):
    whole = saved(name, timestep_spacing="trailing", prediction_type="v_prediction")
    for key in (key for key in whole if not key.startswith("_")):
        for config in without(whole, key):
            caplog.clear()
            choice, warning = read_scheduler(config), "no exact match" in caplog.text
            if key == "clip_sample" and choice.replaced:  # which only SDXL's pipeline leaves on
                continue
            caplog.clear()
            light = read_sampling(config)
            assert ("no exact match" in caplog.text) == warning
            assert warning == ((name, key) == ("PNDM", "skip_prk_steps"))
            assert light[:2] == (choice.sampler, choice.curve)
            np.testing.assert_allclose(light.training.sigmas, choice.training.sigmas, rtol=1e-3)
            assert replace(light.training, sigmas=[]) == replace(choice.training, sigmas=[])
            if not warning:
                *_, expected = stock_steps(config, 5)
                *_, ours = our_steps(config, choice.sampler, 5)
                assert relative_error(ours, expected) < 1e-4, key


@pytest.mark.parametrize("name", sorted(OTHERS - {"EDMEuler", "EDMDPMSolverMultistep"}))
def test_missing_betas_are_those_of_the_stated_class_and_not_the_nearest(name):
    config = {"_class_name": f"{name}Scheduler", "beta_schedule": "scaled_linear"}
    parameters = inspect.signature(getattr(diffusers, config["_class_name"]).__init__).parameters
    ends = {key: parameters[key].default for key in ("beta_start", "beta_end")}
    alphas = diffusers.DDIMScheduler(beta_schedule="scaled_linear", **ends).alphas_cumprod.numpy()
    for training in (read_scheduler(config).training, read_sampling(config).training):
        np.testing.assert_allclose(training.sigmas, (1 / alphas - 1) ** 0.5, rtol=1e-3)
