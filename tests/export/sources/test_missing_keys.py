"""A key that a config lacks means its library's default. Schedulers have their own tests."""

import inspect
import json
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import diffusers
import peft
import pytest
import transformers
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from ortdiffusion.runtime.models.optimum import read_optimum
from tests.export.models.test_lycoris import REQUEST, save_with_peft
from tests.support import controlnets, flux, flux2, oracle, qwen_image, z_controlnets
from tests.support.paths import DEMO_SOURCE, FIXTURES, read_json, write_json
from tests.support.reading import contents_of
from tests.support.single_files import as_black_forest, in_one_file, tensors_in

SOURCES = {
    "sd15": "sd15",
    "sdxl": "sdxl",
    "refiner": "refiner",
    "z-image": "z-image",
    "flux": flux.write,
    "flux2": flux2.write,
    "qwen-image": qwen_image.write,
    "controlnet": controlnets.write,
    "z-controlnet": z_controlnets.writer("2.1"),
}


def library_defaults(path, config):
    """The defaults of the class that reads this file."""
    if path.name == "preprocessor_config.json":
        defaults = transformers.Qwen2VLImageProcessorPil().to_dict()
    elif path.parent.name.startswith("text_encoder"):
        library = type(transformers.AutoConfig.for_model(config["model_type"]))
        defaults = library().to_dict()
        # These follow from other keys, or name the writer.
        derived = ("architectures", "dense_act_fn", "is_gated_act", "layer_types", "num_decoder")
        defaults = {key: value for key, value in defaults.items() if not key.startswith(derived)}
    else:
        name = config["_class_name"].removeprefix("ORT")
        parameters = inspect.signature(getattr(diffusers, name).__init__).parameters.values()
        defaults = {each.name: each.default for each in parameters}
        defaults = {key: v for key, v in defaults.items() if v is not inspect.Parameter.empty}
    return json.loads(json.dumps(defaults))


def assert_defaults_apply(folder, read, skipped=("scheduler",)):
    """Leaving out any key must give what stating its default gives, even if that is a refusal."""

    def outcome(path, config):
        write_json(path, config)
        try:
            return read()
        except ModelError as error:
            return re.sub(r"[][()]|list|tuple", "", str(error))  # JSON has lists for tuples

    patterns = ("model_index.json", "config.json", "*/config.json", "processor/preprocessor_*")
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    assert paths and not isinstance(read(), str)
    for path in (path for path in paths if not path.parent.name.startswith(skipped)):
        whole = read_json(path)
        defaults = library_defaults(path, whole)
        for key in sorted(defaults.keys() & whole.keys()):
            lacking = {name: value for name, value in whole.items() if name != key}
            stating = whole | {key: defaults[key]}
            assert outcome(path, lacking) == outcome(path, stating), (path, key)
        write_json(path, whole)


def summary(source, **options):
    contents = contents_of(source, **options)
    networks = {n: (e.interface(), e.shapes(), e.licence) for n, e in contents.networks.items()}
    entry = contents.add_on and contents.add_on.manifest_entry
    return networks, contents.recipe, contents.size, entry


@pytest.mark.parametrize("name", SOURCES)
def test_in_a_source(small, name):
    folder = Path(shutil.copytree(small(SOURCES[name]), "source"))
    assert_defaults_apply(folder, lambda: summary(folder))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_in_an_export_of_optimum(name):
    with tarfile.open(FIXTURES / "optimum.tar.xz") as archive:
        archive.extractall(filter="data")

    def read():
        manifest = read_optimum(Path(name))
        return manifest.recipe, [replace(e, weight_bytes={}) for e in manifest.parts.values()]

    assert_defaults_apply(Path(name), read)
    scheduler, expected = Path(name, "scheduler/scheduler_config.json"), read()
    drop(scheduler, "_class_name")
    assert read() == expected


def drop(path, *keys):
    write_json(path, {key: value for key, value in read_json(path).items() if key not in keys})


def test_a_guided_flux_file_does_not_fit_configs_that_say_nothing_of_guidance(small):
    configs = Path(shutil.copytree(small(flux.write), "configs"))
    assert read_json(configs / "transformer/config.json")["guidance_embeds"]
    save_file(as_black_forest(tensors_in(configs / "transformer")), "dev.safetensors")
    drop(configs / "transformer/config.json", "guidance_embeds")
    with pytest.raises(ModelError, match="has the configs of another model"):
        contents_of("dev.safetensors", config=configs)


def test_a_unet_file_fits_configs_that_leave_its_width_to_the_default(small):
    configs, tensors = Path(shutil.copytree(small("sd15"), "b")), in_one_file("sd1", small("sd15"))
    width = inspect.signature(diffusers.UNet2DConditionModel).parameters["cross_attention_dim"]
    for name in (name for name in tensors if name.endswith("attn2.to_k.weight")):
        tensors[name] = tensors[name].new_zeros(len(tensors[name]), width.default)
    save_file(tensors, "a.safetensors")
    drop(configs / "unet/config.json", width.name)
    denoiser = contents_of("a.safetensors", config=configs).denoiser
    assert denoiser.config.cross_attention_dim == width.default


@pytest.mark.parametrize(("name", "side"), [("sd15", 512), ("sdxl", 1024)])
def test_a_unet_without_a_size_has_its_familys(small, name, side):
    drop(Path(shutil.copytree(small(name), "source"), "unet/config.json"), "sample_size")
    assert contents_of("source").size == (side, side)


def test_the_output_channels_are_checked_when_either_count_is_a_default(small):
    config = Path(shutil.copytree(small(qwen_image.write), "source"), "transformer/config.json")
    drop(config, "out_channels")
    with pytest.raises(ModelError, match="out_channels=64"):
        contents_of("source")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (peft.LoraConfig(r=3, target_modules=["to_v"]), "lora_alpha"),
        (peft.LoHaConfig(r=3, target_modules=["to_v"]), "alpha"),
        (peft.LoKrConfig(alpha=80, decompose_factor=8, target_modules=["to_v"]), "r"),
    ],
    ids=["lora", "loha", "lokr"],
)
def test_in_a_config_of_peft(demo, config, key):
    stock = oracle.load(DEMO_SOURCE)
    stock.unet = save_with_peft(stock.unet, config, "style")
    drop(Path("style", "adapter_config.json"), key)
    oracle.assert_matches(demo.generate("a dog", lora="style", **REQUEST), stock)
