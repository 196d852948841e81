"""Z-Image's ControlNets as they are published: single files, with no config."""

import json
from pathlib import Path

import pytest
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.contents import open_file, read_contents
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import make_plan
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support import z_controlnets
from tests.support.checkpoints import parameters_of, random_tensors
from tests.support.paths import read_json
from tests.support.single_files import as_comfy_z_image, published_listing, write_hollow

FIRST = "control_noise_refiner.0.before_proj.weight"
NARROW = {"dim": 24, "n_heads": 2, "n_kv_heads": 2}
PLACES = {"1.0": 5, "2.0": 2, "2.1": 2, "lite": 10}  # how far apart
QUICK = {"precision": "fp32", "provider": "cpu", "target": "portable", "slim": False}


def config_for(version):
    places = list(range(0, 30, PLACES[version]))
    return z_controlnets.config_for(version, **NARROW, control_layers_places=places)


def checked_config(path):
    """The config that the file implies, once each tensor has its place in a graph."""
    options = ExportOptions(precision="fp32", target="portable")
    source = open_file(Path(path), options)
    contents = read_contents(source, options)
    make_plan(source, contents, options, PROVIDERS["cpu"])
    for network in contents.networks.values():
        network.check_weights()
    return contents.networks["controlnet"].config


def assert_same(config, expected):
    stated = {key: value for key, value in expected.items() if not key.startswith("_")}
    assert json.loads(json.dumps({key: config[key] for key in stated})) == stated


@pytest.mark.parametrize("version", PLACES)
def test_the_tensors_tell_the_version(version):
    tensors = random_tensors(config_for(version.replace("2.0", "2.1")), 0)
    if version == "2.0":
        tensors[FIRST].zero_()
    save_file(tensors, "union.safetensors")
    assert_same(checked_config("union.safetensors"), config_for(version))


def test_a_file_gives_the_export_of_its_folder(tmp_path):
    config = config_for("lite")
    folder = z_controlnets.write("lite", tmp_path / "folder", **config)
    tensors = as_comfy_z_image(random_tensors(config, 10))
    save_file({f"model.diffusion_model.{n}": v for n, v in tensors.items()}, "lite.safetensors")
    of_folder = Manifest.read(export_model(folder, "a", validate="none", **QUICK))
    of_file = Manifest.read(export_model("lite.safetensors", "b", **QUICK | {"slim": True}))
    weights = [name for name in of_folder.files if name.endswith(".data")]
    assert [of_file.files[name] for name in weights] == [of_folder.files[n] for n in weights] != []
    assert (of_file.family, of_file.add_on.scale) == ("z-image", 0.75)
    assert of_file.validation.graph_errors.keys() == of_file.parts.keys()
    assert max(of_file.validation.graph_errors.values()) <= 1e-4


def test_a_file_of_no_known_version_needs_a_config():
    save_file(random_tensors(z_controlnets.config_for("lite", **NARROW), 0), "two.safetensors")
    with pytest.raises(ModelError, match=r"of 2 layers.*config\.json"):
        export_model("two.safetensors", "out", **QUICK)


@pytest.mark.parametrize(
    ("listing", "name", "changes"),
    [
        (None, "z-image-controlnet-1.0", {}),
        (
            "z-image-union-2.1",
            "z-image-controlnet",
            {"add_control_noise_refiner": "control_layers"},
        ),
        ("z-image-union-2.1", "z-image-controlnet", {}),
        ("z-image-union-2.1-lite", "z-image-controlnet-lite", {}),
    ],
    ids=list(PLACES),
)
def test_the_published_files(model_configs, checkpoint_keys, tmp_path, listing, name, changes):
    config = read_json(model_configs / name / "config.json") | changes
    shapes = {name: list(each.shape) for name, each in parameters_of(config).items()}
    if listing:
        shapes, _ = published_listing(checkpoint_keys / "controlnets" / f"{listing}.txt")
    is_trained = config["add_control_noise_refiner"] == "control_noise_refiner"
    if is_trained:
        shapes[FIRST] = shapes.pop(FIRST)  # last in the file
    path = write_hollow(tmp_path / "union.safetensors", shapes, dict.fromkeys(shapes, "BF16"))
    if is_trained:
        with path.open("r+b") as file:
            file.seek(-1, 2)
            file.write(b"\x3c")
    assert_same(checked_config(path), config)
