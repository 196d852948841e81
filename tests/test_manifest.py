"""Parts are known by their roles, and every format is read and written back as the newest."""

import dataclasses
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline, add_on_info, manifest, model_info
from ortdiffusion.manifest import FORMAT_VERSION, MANIFEST_FILE, DynamicShift, Manifest
from tests.support.paths import FIXTURES, edit_json, read_json


def rewrite(folder, **changes):
    dataclasses.replace(Manifest.read(folder), **changes).write(folder)


def copy_part(folder, old, new):
    """Return the manifest's parts and files, with a second copy of a part."""
    shutil.copytree(folder / old, folder / new)
    read = Manifest.read(folder)
    files = {name.replace(f"{old}/", f"{new}/"): record for name, record in read.files.items()}
    return {"parts": read.parts | {new: read.parts[old]}, "files": read.files | files}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_export_is_written_in_the_newest_format_and_stays_the_same(version):
    with tarfile.open(FIXTURES / f"format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    folders = [path.parent for path in Path().rglob(MANIFEST_FILE)]
    assert version in [Manifest.read(folder).format_version for folder in folders]
    for folder in folders:
        before = Manifest.read(folder)
        describe = add_on_info if before.add_on else model_info
        fingerprint = describe(folder).fingerprint
        before.write(folder)
        assert Manifest.read(folder) == dataclasses.replace(before, format_version=FORMAT_VERSION)
        assert describe(folder).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("name", "target", "has_unfused", "expected"),
    [
        ("unet", "ort", True, {"int8": ["cpu", "openvino"]}),
        ("unet", "ort", False, {"int8": ["cpu"]}),
        ("unet", "portable", False, {}),
        ("transformer", "ort", True, {"int8": ["cpu"]}),
        ("transformer", "cuda", False, {}),
    ],
)
def test_format_1_implies_who_runs_int8(demo_copy, name, target, has_unfused, expected):
    content = read_json(demo_copy / MANIFEST_FILE)
    part = content["parts"]["unet"] | {"precision": "int8", "target": target}
    for implied in ("role", "providers", "is_convolutional", "has_attention_bias"):
        part.pop(implied, None)
    files = {f"{name}/model.unfused.onnx": {"size": 1, "sha256": ""}} if has_unfused else {}
    edit_json(demo_copy / MANIFEST_FILE, format_version=1, parts={name: part}, files=files)
    read = Manifest.read(demo_copy).parts[name]
    assert (read.role, read.providers) == ("step", expected)
    assert (read.is_convolutional, read.has_attention_bias) == (name == "unet", name != "unet")


def test_each_part_of_a_schedule_changes_the_fingerprint(demo_copy):
    read, line = Manifest.read(demo_copy), DynamicShift(0, 1, 2, True)
    few = dataclasses.replace(line, few_steps=manifest.FewStepShift(1, 1, 10, 200, 4300))
    changes = [{}, {"last_time": 0.1}, {"fixed_times": [1.0]}]
    changes += [{"dynamic_shift": line}, {"dynamic_shift": few}]
    fingerprints = set()
    for change in changes:
        training = dataclasses.replace(read.recipe.training, **change)
        rewrite(demo_copy, recipe=dataclasses.replace(read.recipe, training=training))
        fingerprints.add(model_info(demo_copy).fingerprint)
    assert len(fingerprints) == len(changes)


def test_a_denoiser_under_any_name_draws_the_same(demo, demo_copy):
    changes, recipe = copy_part(demo_copy, "unet", "dit"), Manifest.read(demo_copy).recipe
    del changes["parts"]["unet"]
    needs = [name.replace("unet", "dit") for name in recipe.needs]
    rewrite(demo_copy, **changes, recipe=dataclasses.replace(recipe, needs=needs))
    expected = demo.generate("a dog", seed=1, steps=10, fast=True)
    assert Pipeline(demo_copy, provider="cpu").generate(expected.request).image == expected.image


@pytest.mark.parametrize(("refines", "expected"), [(False, 2), (True, 1)])
def test_one_models_step_graphs_stay_loaded_together(demo_copy, refines, expected):
    rewrite(demo_copy, **copy_part(demo_copy, "unet", "control"))
    pipe = Pipeline(demo_copy, refiner="demo", provider="cpu", low_memory=True)
    states = pipe.encode("a dog")["prompt_embeds"]
    inputs = {"sample": np.zeros((1, 4, 8, 8)), "timestep": np.ones(1)}
    for model, part in ((pipe._models[0], "control"), (pipe._models[refines], "unet")):
        model.run(part, inputs | {"encoder_hidden_states": states})
    assert len(pipe._pool.loaded) == expected
