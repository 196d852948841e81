"""`--checkpoint` under each program's names, and what the result says about altered weights."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import edit_tensors, write_shards
from tests.support.configs import UNET as UNET_CONFIG
from tests.support.paths import DEMO_SOURCE, SUNSET
from tests.support.reading import assert_reads, checked
from tests.support.single_files import UNET, as_comfy_z_image, in_one_file, tensors_in

QUICK = {"provider": "cpu", "slim": False}


@pytest.fixture
def tuned_z(z_image):
    return {name: v.flip(0) for name, v in tensors_in(z_image / "transformer").items()}


def test_comfyuis_z_image_replaces_every_tensor_and_spares_the_download(z_image, tuned_z, hub):
    hub.repositories[PRESETS["z-image-turbo"].repository] = z_image
    save_file(as_comfy_z_image(tuned_z) | {"norm_final.weight": torch.ones(96)}, "z.safetensors")
    folder = export_model("z-image-turbo", checkpoint="z.safetensors", precision="fp32", **QUICK)
    assert not [name for _, name, _ in hub.downloads if re.match(r"transformer/diff", name)]
    stock = oracle.load(z_image)
    stock.transformer.load_state_dict(tuned_z)
    result = Pipeline(folder, provider="cpu").generate("a", seed=1, steps=2, width=48, height=48)
    oracle.assert_matches(result, stock)
    assert (
        "z.safetensors replaces all"
        in Manifest.read(folder).validation.alterations["transformer"][0]
    )


def test_a_z_image_file_takes_the_rest_from_the_preset(z_image, tuned_z, hub, caplog):
    hub.repositories[PRESETS["z-image-turbo"].repository] = z_image
    save_file(tuned_z, "z.safetensors")
    assert_reads(checked("z.safetensors", "transformer"), tuned_z)
    assert_reads(checked("z.safetensors", "vae_decoder"), tensors_in(z_image / "vae"))
    assert '`config="z-image"`.' in caplog.text
    with pytest.raises(ModelError, match="is Z-Image, and demo-source has the configs of another"):
        checked("z.safetensors", "transformer", config=DEMO_SOURCE)


def test_a_z_image_file_with_its_own_encoder(z_image, tuned_z):
    encoder = {name: -values for name, values in tensors_in(z_image / "text_encoder").items()}
    tensors = {f"text_encoders.qwen3_4b.transformer.{name}": v for name, v in encoder.items()}
    tensors |= {UNET + name: values for name, values in as_comfy_z_image(tuned_z).items()}
    save_file(tensors | {"text_encoders.qwen3_4b.logit_scale": torch.ones(())}, "all.safetensors")
    assert_reads(checked("all.safetensors", "text_encoder", config=z_image), encoder)
    assert_reads(checked("all.safetensors", "transformer", config=z_image), tuned_z)


@pytest.mark.parametrize(("model", "family"), [("deep-sd", "sd1"), ("deep-sdxl", "sdxl")])
def test_a_unet_under_the_original_names(small, model, family):
    tuned = Path(shutil.copytree(small(model), "tuned"))
    edit_tensors(tuned / "unet", lambda tensors: [values.neg_() for values in tensors.values()])
    whole, expected = in_one_file(family, tuned), tensors_in(tuned / "unet")
    unet = {name: values for name, values in whole.items() if name.startswith(UNET)}
    save_file(whole, "whole.safetensors")
    with pytest.raises(ModelError, match=r"whole model.*as the source, and the base .* `config`"):
        checked(small(model), "unet", checkpoint="whole.safetensors")
    assert_reads(checked("whole.safetensors", "unet", config=small(model)), expected)
    for prefix in (UNET, ""):
        save_file({prefix + k.removeprefix(UNET): v for k, v in unet.items()}, "unet.safetensors")
        with pytest.raises(ModelError, match="with this file as `checkpoint`"):
            export_model("unet.safetensors")
        assert_reads(checked(small(model), "unet", checkpoint="unet.safetensors"), expected)


@pytest.mark.parametrize("rename", [dict, as_comfy_z_image])
def test_a_model_with_fewer_or_more_layers_is_never_mixed_in(z_image, tuned_z, rename):
    fewer = {name: v for name, v in tuned_z.items() if not name.startswith("layers.1.")}
    more = tuned_z | {"layers.2.attention_norm1.weight": torch.ones(96)}
    save_file(rename(fewer), "fewer.safetensors")
    save_file(rename(more), "more.safetensors")
    with pytest.raises(ModelError, match=r"lacks layers\.1\..*a mix of two models"):
        checked(z_image, "transformer", checkpoint="fewer.safetensors", ignore_unexpected=True)
    with pytest.raises(ModelError, match=r"unexpected.*layers\.2\.attention_norm1"):
        checked(z_image, "transformer", checkpoint="more.safetensors")


def test_one_shard_stands_for_its_set(small):
    write_shards(Path("tuned"), UNET_CONFIG, 99, torch.float32, 3e5)
    first, *_, last = sorted(Path("tuned").glob("*.safetensors"))
    assert_reads(checked(small("sd15"), "unet", checkpoint=first), tensors_in(Path("tuned")))
    last.unlink()
    with pytest.raises(ModelError, match="lacks the shard number"):
        checked(small("sd15"), "unet", checkpoint=first)


def test_a_lora_is_sent_to_its_own_flag():
    with pytest.raises(ModelError, match="Give it to `lora`") as refusal:
        checked(DEMO_SOURCE, "unet", checkpoint=SUNSET)
    assert refusal.value.field == "checkpoint"


def test_the_result_says_what_the_reference_shares(exported, cli):
    def alterations():
        return Manifest.read(folder).validation.alterations

    folder = Path(shutil.copytree(exported(DEMO_SOURCE), "out"))
    assert alterations() == {} and "Reference" not in cli("info", folder)[1]
    common = ("export", DEMO_SOURCE, "-o", folder, "--provider", "cpu", "--no-slim")
    common += ("--force", "--only")
    _, _, log = cli(*common, "unet", "--lora", f"{SUNSET}:0.5", "--prediction-type", "v")
    assert "reference shares these changes to the unet: sunset" in " ".join(log.split())
    cli(*common, "vae_decoder", "--vae", DEMO_SOURCE / "vae")
    assert alterations() == {
        "unet": ["sunset.safetensors is baked in at 0.5"],
        "scheduler": ["v-prediction, by --prediction-type"],
        "vae_decoder": ["swapped for vae"],
    }
    assert re.search("Reference +vae_decoder: swapped for vae", cli("info", folder)[1])
    cli(*common, "unet")
    assert list(alterations()) == ["vae_decoder"]
