"""The preset for Z-Image's base model."""

import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import copy_configs, write_z_image
from tests.support.configs import Z_IMAGE
from tests.support.paths import edit_json, read_json
from tests.support.reading import contents_of
from tests.support.single_files import published_listing, write_hollow

PARTS = ("text_encoder", "transformer", "vae")
SIZE_KEYS = r"dim|heads|layers|block_out_channels|groups|(hidden|intermediate)_size"


def write_published(model_configs, folder):
    """The published index, scheduler, tokenizer and configs, with small networks."""
    published = model_configs / "z-image"
    configs = {
        part: read_json(published / part / "config.json")
        | {key: value for key, value in Z_IMAGE[part].items() if re.search(SIZE_KEYS, key)}
        for part in PARTS
    }
    write_z_image(folder, Z_IMAGE | configs)
    shutil.rmtree(folder / "tokenizer")
    copy_configs(model_configs / "z-image-turbo" / "tokenizer", folder / "tokenizer")
    for name in ("model_index.json", "scheduler/scheduler_config.json"):
        shutil.copyfile(published / name, folder / name)


@pytest.mark.parametrize("configs", ["made up", "published"])
def test_the_preset_is_guided_and_matches_diffusers(configs, hub, tmp_path, request):
    source = hub.repositories["Tongyi-MAI/Z-Image"] = tmp_path / "base"
    if configs == "published":
        write_published(request.getfixturevalue("model_configs"), source)
    else:
        edit_json(write_z_image(source) / "scheduler/scheduler_config.json", shift=6.0)
    options = {"precision": "fp32", "provider": "cpu", "slim": False, "validate": "none"}
    folder = export_model("z-image", **options)
    recipe, stock = Manifest.read(folder).recipe, oracle.load(source)
    assert (folder.name, recipe.training.flow_shift) == ("z-image", 6)
    assert (recipe.defaults.steps, recipe.defaults.guidance) == (50, 4)
    with Pipeline(folder, provider="cpu") as pipe:
        for prompt, options in (
            ("一只在草地上奔跑的狗", {"width": 80, "height": 48}),
            ("", {"width": 64, "height": 64, "guidance": 1, "negative": "a cat"}),
            ("a dog " * 300, {"width": 32, "height": 96, "guidance": 0}),
        ):
            oracle.assert_matches(pipe.generate(prompt, seed=1, steps=3, **options), stock)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler")
    for size, steps in (((512, 512), 28), ((1024, 1024), 50), ((2048, 1024), 50)):
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
        times = oracle.flow_times(folder, size, steps)
        np.testing.assert_allclose(times, scheduler.sigmas[:-1], rtol=1e-6)


def test_its_published_configs_take_turbos_tensor_names(model_configs, checkpoint_keys):
    copy_configs(model_configs / "z-image", Path("z"))
    copy_configs(model_configs / "z-image-turbo" / "tokenizer", Path("z/tokenizer"))
    for part in PARTS:
        shapes, _ = published_listing(checkpoint_keys / f"diffusers/z-image-turbo/{part}.txt")
        stem = "model" if part == "text_encoder" else "diffusion_pytorch_model"
        write_hollow(Path("z", part, f"{stem}.safetensors"), shapes)
    for network in contents_of("z").networks.values():
        network.check_weights()
        assert network.weights.alterations() == []
