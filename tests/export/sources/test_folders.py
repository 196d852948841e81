"""diffusers folders as they are found: old, half downloaded, or with leftovers."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.networks.loading import load_reference
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import copy_configs, edit_tensors
from tests.support.paths import edit_json, write_json
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import published_listing, tensors_in, write_hollow

STEM = "diffusion_pytorch_model"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n"


@pytest.fixture
def source(small):
    return Path(shutil.copytree(small("sd15"), "source"))


@pytest.fixture
def unet(source):
    """Its tensors, which are taken out of the folder."""
    tensors = tensors_in(source / "unet")
    (source / "unet" / f"{STEM}.safetensors").unlink()
    return tensors


def write_set(folder, tensors, count, pattern, index=None):
    places = {
        name: pattern.format(f"-{n % count + 1:05}-of-{count:05}") for n, name in enumerate(tensors)
    }
    for file in {*places.values()}:
        save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    if index:
        write_json(folder / index, {"metadata": {}, "weight_map": places})


def assert_validates(source, expected, alterations):
    """Without alterations the reference is `from_pretrained`, which must find the same files."""
    network = checked(source, "unet")
    assert_reads(network, expected)
    assert network.weights.alterations() == alterations
    assert all(v.equal(expected[name]) for name, v in load_reference(network).state_dict().items())


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        (STEM + "{}.safetensors", f"{STEM}.safetensors.index.json"),
        (STEM + ".fp16{}.safetensors", f"{STEM}.safetensors.index.fp16.json"),
        (STEM + "{}.fp16.safetensors", f"{STEM}.safetensors.fp16.index.json"),  # the older form
        ("part{}_of_it.safetensors", f"{STEM}.safetensors.index.json"),
    ],
)
def test_only_the_index_says_which_shards_count(source, unet, pattern, index):
    stale = {name: values / 2 for name, values in unet.items()}
    write_set(source / "unet", stale, 3, pattern)
    write_set(source / "unet", stale, 1, pattern.format(""))
    write_set(source / "unet", unet, 2, pattern, index)
    assert_validates(source, unet, [])


@pytest.mark.parametrize("index", ["index.fp16", "fp16.index"])
def test_a_text_encoders_shards_under_either_form_of_variant(source, index):
    folder = source / "text_encoder"
    tensors = tensors_in(folder)
    (folder / "model.safetensors").unlink()
    pattern = "model.fp16{}.safetensors" if index == "index.fp16" else "model{}.fp16.safetensors"
    write_set(folder, tensors, 2, pattern, f"model.safetensors.{index}.json")
    encoder = checked(source, "text_encoder")
    assert_reads(encoder, tensors)
    name, values = next(load_reference(encoder).named_parameters())
    assert values.equal(torch.from_numpy(encoder.weights.read(name)))


def test_shards_that_are_missing_or_in_doubt(source, unet):
    folder, pattern = source / "unet", STEM + "{}.safetensors"
    write_set(folder, unet, 2, pattern)
    write_set(folder, unet, 3, pattern)
    with pytest.raises(ModelError, match=r"2 sets of shards.*move the older shards away"):
        checked(source, "unet")
    for path in folder.glob("*-of-00003*"):
        path.unlink()
    assert_validates(source, unet, ["converted from source/unet"])
    write_set(folder, unet, 2, pattern, f"{STEM}.safetensors.index.json")
    (folder / pattern.format("-00002-of-00002")).unlink()
    with pytest.raises(ModelError, match=f"lacks the shard {STEM}-00002-of-00002"):
        checked(source, "unet")


@pytest.mark.parametrize(
    ("name", "is_converted"),
    [
        (f"{STEM}.fp32.safetensors", False),
        (f"{STEM}.non_ema.safetensors", False),
        (f"{STEM}.bin", True),  # safetensors, all the same
        ("model.safetensors", True),  # transformers' name
        ("my unet (1).safetensors", True),
    ],
)
def test_the_only_file_of_weights_counts_under_any_name(source, unet, name, is_converted):
    save_file(unet, source / "unet" / name)
    (source / "unet" / f"._{name}").write_bytes(b"what macOS leaves on a shared disk")
    assert_validates(source, unet, ["converted from source/unet"] * is_converted)


def test_files_that_nothing_tells_apart(source, unet):
    for variant in ("ema", "non_ema"):
        save_file(unet, source / "unet" / f"{STEM}.{variant}.safetensors")
    with pytest.raises(ModelError, match=r"several files.*\.ema\..*\.non_ema\."):
        checked(source, "unet")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("text_encoder/model.safetensors", POINTER, "is a Git LFS pointer.*git lfs pull"),
        ("tokenizer/tokenizer.json", POINTER, "is a Git LFS pointer"),
        ("text_encoder/model.safetensors", "\n<!DOCTYPE html><html>", "is a web page"),
        ("text_encoder/model.safetensors", "", "is empty"),
    ],
)
def test_failed_downloads_are_named_for_what_they_are(source, file, content, message):
    (source / file).write_text(content)
    with pytest.raises(ModelError, match=message):
        export_model(source, "out")


def test_a_folder_of_single_files_names_them(source):
    Path("downloads").mkdir()
    Path("downloads/mix.safetensors").touch()
    with pytest.raises(ModelError, match=r"Name one of its files.*downloads.mix\.safetensors"):
        export_model("downloads", "out")


def test_layers_that_the_config_lacks_are_not_dropped_silently(source, cli):
    edit_json(source / "text_encoder/config.json", num_hidden_layers=1)
    flags = ("-o", "out", "--only", "text_encoder", "--provider", "cpu")
    status, _, message = cli("export", source, *flags)
    assert status == 2 and "encoder.layers.1." in message and "--ignore-unexpected" in message
    assert cli("export", source, *flags, "--ignore-unexpected")[0] == 0
    (change,) = Manifest.read(Path("out")).validation.alterations["text_encoder"]
    assert "without its unexpected text_model.encoder.layers.1." in change


def test_what_a_clip_holds_beside_its_parameters(source):
    extras = ("text_projection.weight", "logit_scale", "vision_model.post_layernorm.bias")
    edit_tensors(source / "text_encoder", lambda t: t.update({n: torch.ones(1) for n in extras}))
    assert checked(source, "text_encoder").weights.alterations() == []


def test_the_published_keys_of_z_images_folder_are_all_known(model_configs, checkpoint_keys):
    copy_configs(model_configs / "z-image-turbo", Path("z"))
    for part in ("text_encoder", "transformer", "vae"):
        shapes, _ = published_listing(checkpoint_keys / f"diffusers/z-image-turbo/{part}.txt")
        shapes |= {"lm_head.weight": [8, 8]} if part == "text_encoder" else {}
        stem = "model" if part == "text_encoder" else STEM
        write_hollow(Path("z", part, f"{stem}.safetensors"), shapes)
    for network in contents_of("z").networks.values():
        network.check_weights()
        assert network.weights.alterations() == []


@pytest.mark.parametrize(("version", "side"), [("0.7.2", 512), ("0.9.0", 256), ("0.30.0", 256)])
def test_an_old_sample_size_is_corrected_as_diffusers_does(source, version, side):
    edit_json(source / "unet/config.json", _diffusers_version=version, sample_size=32)
    contents = contents_of(source)
    assert contents.recipe.defaults.width == side == 8 * oracle.load(source).unet.config.sample_size
    assert any("is corrected" in each for each in contents.denoiser.weights.alterations()) == (
        side == 512
    )


def test_a_few_step_model_without_notes_gets_a_hint(source, caplog):
    def is_hinted(folder):
        caplog.clear()
        contents_of(folder)
        return "few-step" in caplog.text

    (source / "model_notes.json").unlink()
    assert not is_hinted(source)
    assert is_hinted(shutil.copytree(source, "Dream_Lightning"))
    edit_json(source / "scheduler/scheduler_config.json", timestep_spacing="trailing")
    assert is_hinted(source)
    write_json(source / "model_notes.json", {"steps": 1, "guidance": 0})
    assert not is_hinted(source)


def test_nan_matters_only_where_it_is_read(small, source, z_image):
    def spoil(folder, layer):
        def edit(tensors):
            for name in tensors:
                if f"{layer}." in name:
                    tensors[name].fill_(torch.nan)

        edit_tensors(folder, edit)

    z_copy = Path(shutil.copytree(z_image, "z"))
    spoil(z_copy / "text_encoder", "layers.2")
    folder = export_model(z_copy, "out", only="text_encoder", precision="fp32", provider="cpu")
    assert Manifest.read(folder).validation.graph_errors["text_encoder"] < 1e-4

    spoil(source / "text_encoder", "layers.1")  # SD 1.x does read its last layer
    with pytest.raises(ModelError, match=r"layers\.1\..* holds NaN"):
        export_model(source, "other", only="text_encoder", slim=False)
    spoil(source / "vae", "decoder.conv_in")
    with pytest.raises(ModelError, match="give another VAE with `vae`"):
        export_model(source, "other", only="vae_decoder", slim=False)
    export_model(source, "other", only="vae_decoder", vae=small("sd15"), slim=False)
