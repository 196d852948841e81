"""A flow schedule that follows the image's size, against diffusers."""

import shutil

import diffusers
import numpy as np
import pytest
from diffusers.pipelines.z_image.pipeline_z_image import calculate_shift

from ortdiffusion import Pipeline, model_info
from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.sources.scheduler import read_scheduler
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.sampling.samplers import SAMPLERS
from ortdiffusion.runtime.sampling.schedules import make_schedule
from tests.support import oracle
from tests.support.paths import edit_json, read_json

DYNAMIC = {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": True}
# Steep, so that the tests' small sizes have clearly different shifts.
STEEP = {"base_image_seq_len": 16, "max_image_seq_len": 64, "base_shift": 0.3, "max_shift": 1.5}


@pytest.fixture(scope="module")
def source(z_image, tmp_path_factory):
    folder = shutil.copytree(z_image, tmp_path_factory.mktemp("dynamic") / "z-image")
    edit_json(folder / "scheduler" / "scheduler_config.json", **DYNAMIC, **STEEP)
    return folder


@pytest.fixture(scope="module")
def folder(source, exported):
    return exported(source, precision="fp32")


def timesteps(stated, steps, latents):
    training = read_scheduler(stated, is_flow=True).training
    schedule = make_schedule(training, SAMPLERS["euler"].convention, "trailing", steps, latents)
    return [level.timestep for level in schedule.levels[:-1]]


@pytest.mark.parametrize("kind", ["exponential", "linear"])
@pytest.mark.parametrize("latents", [Size(2, 2), Size(64, 64), Size(168, 96), Size(256, 256)])
def test_timesteps_equal_diffusers(kind, latents):
    stated = DYNAMIC | {"time_shift_type": kind, "shift": 3.0}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(stated)
    for steps in (1, 8, 50):
        mu = calculate_shift((latents.width // 2) * (latents.height // 2))
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
        assert timesteps(stated, steps, latents) == pytest.approx(scheduler.timesteps, rel=1e-5)


@pytest.mark.parametrize(("width", "height"), [(32, 32), (80, 48), (128, 128)])
def test_one_export_matches_diffusers_at_each_size(folder, source, width, height):
    pipe = Pipeline(folder, provider="cpu")
    result = pipe.generate("a dog", seed=1, steps=4, width=width, height=height)
    oracle.assert_matches(result, oracle.cached(source))


def test_validation_keeps_the_models_scheduler(folder):
    validation = Manifest.read(folder).validation
    assert not validation.alterations and validation.image.latent_error <= 1e-4


def test_the_shift_is_part_of_the_fingerprint(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    recipe = read_json(copy / "ortdiffusion.json")["recipe"]
    recipe["training"]["dynamic_shift"]["slope"] *= 2
    edit_json(copy / "ortdiffusion.json", recipe=recipe)
    assert model_info(copy).fingerprint != model_info(folder).fingerprint


@pytest.mark.parametrize("changes", [{}, {"time_shift_type": "linear", "max_shift": 0.1}])
def test_a_size_at_which_the_steps_fall_together_is_refused(changes):
    with pytest.raises(InputError, match="size nearer to the model's own"):
        timesteps(DYNAMIC | changes, 8, Size(1024, 1024))


@pytest.mark.parametrize(
    "changes", [{"max_image_seq_len": 256}, {"base_shift": None}, {"max_shift": float("nan")}]
)
def test_a_config_that_gives_no_shift_is_refused(changes):
    with pytest.raises(ModelError, match=r"scheduler_config\.json"):
        read_scheduler(DYNAMIC | changes, is_flow=True)
