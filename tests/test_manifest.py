"""Parts are known by their roles, and an export says the oldest format that can hold it."""

import dataclasses
import json
import shutil
import tarfile

import numpy as np
import pytest

from ortdiffusion import Pipeline, manifest, model_info
from ortdiffusion.manifest import MANIFEST_FILE, DynamicShift, Manifest
from tests.support.paths import FIXTURES, read_json

# Added since format 1, whose readers draw the same pictures without them.
HARMLESS = {"written_for_cuda", "int8_error", "alterations", "largest_errors"}
HARMLESS |= {"activation_bits", "replaced_by"}
HARMLESS |= {"licences", "name", "link", "is_non_commercial"}
# Format 1 implies these by a part's name.
IMPLIED = {"role", "providers", "is_convolutional", "has_attention_bias"}
# In format 1 from the start, though null in its fixture.
STATIC = {"batch", "sequence_length"}


def version_after(folder, **changes):
    dataclasses.replace(Manifest.read(folder), **changes).write(folder)
    return read_json(folder / MANIFEST_FILE)["format_version"]


def copy_part(folder, old, new):
    """Return the manifest's parts and files, with a second copy of a part."""
    shutil.copytree(folder / old, folder / new)
    read = Manifest.read(folder)
    files = {name.replace(f"{old}/", f"{new}/"): record for name, record in read.files.items()}
    return {"parts": read.parts | {new: read.parts[old]}, "files": read.files | files}


def test_each_field_since_format_1_states_its_format_or_is_known_to_be_harmless():
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        text = archive.extractfile(f"models/format-1/{MANIFEST_FILE}").read()
    known = HARMLESS | IMPLIED | STATIC
    json.loads(text, object_hook=known.update)
    classes = [each for each in vars(manifest).values() if dataclasses.is_dataclass(each)]
    for held in (DynamicShift, manifest.FewStepShift, manifest.AddOn):  # only by a later field
        classes.remove(held)
    fields = [field for each in classes for field in dataclasses.fields(each)]
    assert [f.name for f in fields if f.name not in known and "format" not in f.metadata] == []


def test_only_what_format_1_cannot_say_makes_format_2(demo_copy):
    read = Manifest.read(demo_copy)
    assert version_after(demo_copy) == 1
    training = dataclasses.replace(read.recipe.training, dynamic_shift=DynamicShift(0, 1, 2, True))
    assert version_after(demo_copy, recipe=dataclasses.replace(read.recipe, training=training)) == 2
    assert version_after(demo_copy, recipe=read.recipe) == 1
    limited = dataclasses.replace(read.parts["unet"], providers={"fp32": ["cpu"]})
    assert version_after(demo_copy, parts=read.parts | {"unet": limited}) == 2
    assert Manifest.read(demo_copy).parts["unet"] == limited


def test_each_part_of_a_schedule_changes_the_fingerprint(demo_copy):
    read, line = Manifest.read(demo_copy), DynamicShift(0, 1, 2, True)
    few = dataclasses.replace(line, few_steps=manifest.FewStepShift(1, 1, 10, 200, 4300))
    changes = [{}, {"last_time": 0.1}, {"fixed_times": [1.0]}]
    changes += [{"dynamic_shift": line}, {"dynamic_shift": few}]
    fingerprints = set()
    for change in changes:
        training = dataclasses.replace(read.recipe.training, **change)
        version_after(demo_copy, recipe=dataclasses.replace(read.recipe, training=training))
        fingerprints.add(model_info(demo_copy).fingerprint)
    assert len(fingerprints) == len(changes)


def test_a_denoiser_under_any_name_draws_the_same(demo, demo_copy):
    changes, recipe = copy_part(demo_copy, "unet", "dit"), Manifest.read(demo_copy).recipe
    del changes["parts"]["unet"]
    needs = [name.replace("unet", "dit") for name in recipe.needs]
    assert version_after(demo_copy, **changes, recipe=dataclasses.replace(recipe, needs=needs)) == 2
    expected = demo.generate("a dog", seed=1, steps=10, fast=True)
    assert Pipeline(demo_copy, provider="cpu").generate(expected.request).image == expected.image


@pytest.mark.parametrize(("refines", "expected"), [(False, 2), (True, 1)])
def test_one_models_step_graphs_stay_loaded_together(demo_copy, refines, expected):
    version_after(demo_copy, **copy_part(demo_copy, "unet", "control"))
    pipe = Pipeline(demo_copy, refiner="demo", provider="cpu", low_memory=True)
    states = pipe.encode("a dog")["prompt_embeds"]
    inputs = {"sample": np.zeros((1, 4, 8, 8)), "timestep": np.ones(1)}
    for model, part in ((pipe._models[0], "control"), (pipe._models[refines], "unet")):
        model.run(part, inputs | {"encoder_hidden_states": states})
    assert len(pipe._pool.loaded) == expected
