"""Files whose tensors are under an unknown key, or have other sizes than a config gives."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import KEYS_AND_VALUES
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import controlnets, flux, flux2, ip_adapters, oracle, qwen_image, upscalers
from tests.support.checkpoints import random_tensors
from tests.support.configs import TINY_VAE, VAE
from tests.support.loras import random_factors, write_peft
from tests.support.paths import read_json
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import (
    VAE_NAMES,
    as_black_forest,
    in_one_file,
    replaced,
    tensors_in,
    without_weights,
    write_gguf,
)

TRAINING = {
    "epoch": 3,
    "model": {"name": "its settings"},
    "step": torch.tensor(9),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
}


def as_pickle(tensors, path="a.pt"):
    torch.save({"run 7": {"weights_g": tensors}, **TRAINING}, path)
    return path


def with_prefix(tensors, path="a.safetensors"):
    save_file({f"trainer.G_1.{name}": values for name, values in tensors.items()}, path)
    return path


def assert_same_weights(file, twin, parts, **options):
    for part in parts:
        expected = checked(twin, part, **options)
        assert_reads(
            checked(file, part, **options), {n: expected.weights.read(n) for n in expected.shapes()}
        )


@pytest.mark.parametrize("wrap", [as_pickle, with_prefix])
class TestUnderAnUnknownKey:
    def test_a_whole_model(self, small, wrap):
        source = small("deep-sd")
        save_file(tensors := in_one_file("sd1", source), "twin.safetensors")
        parts = ["text_encoder", "unet", "vae_decoder"]
        assert_same_weights(wrap(tensors), "twin.safetensors", parts, config=source)
        with pytest.raises(ModelError, match="is a whole model"):
            checked(source, "unet", checkpoint=wrap(tensors), ignore_unexpected=True)

    def test_a_denoiser_alone_and_as_a_fine_tune(self, small, wrap):
        source = small(flux.write)
        tensors = {name: -each for name, each in tensors_in(source / "transformer").items()}
        file = wrap(as_black_forest(tensors))
        assert_reads(checked(file, "transformer", config=source), tensors)
        assert_reads(checked(source, "transformer", checkpoint=file), tensors)

    def test_a_vae_as_a_file_and_in_its_folder(self, small, wrap):
        source, tensors = without_weights(small("sd15"), "vae"), random_tensors(VAE, seed=5)
        file = wrap(tensors)
        assert_reads(checked(source, "vae_decoder", vae=file), tensors)
        assert_reads(checked(file, "vae_encoder", only="vae_encoder", config=source), tensors)
        suffix = ".bin" if wrap is as_pickle else ".safetensors"
        Path(file).rename(source / f"vae/diffusion_pytorch_model{suffix}")
        network = checked(source, "vae_decoder")
        assert_reads(network, tensors)
        assert "converted" in network.weights.alterations()[0], (
            "diffusers would load no weights from it"
        )

    def test_a_controlnet(self, wrap):
        config = controlnets.config_for("sd15", cross_attention_dim=768, norm_num_groups=32)
        tensors = random_tensors(config | {"block_out_channels": [32] * 3}, seed=1)
        assert_reads(checked(wrap(tensors), "controlnet"), tensors)

    def test_an_ip_adapter(self, small, wrap):
        folder = small(ip_adapters.write)
        tensors = ip_adapters.tensors_for(read_json(small("sd15") / "unet/config.json"))
        options = {"image_encoder": folder / "image_encoder"}
        assert_same_weights(wrap(tensors), folder / "sd15.bin", [KEYS_AND_VALUES], **options)

    def test_an_upscaler(self, wrap):
        tensors = upscalers.esrgan(blocks=1)
        assert_reads(checked(wrap(upscalers.with_old_names(tensors)), "upscaler"), tensors)


def test_a_lora_and_embeddings_under_an_unknown_key(demo):
    def embeds(**files):
        return demo.encode("a zorp.v2", **files)["prompt_embeds"].tolist()

    vectors = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    save_file({"zorp.v2": vectors}, "twin.safetensors")
    expected = embeds(embedding="twin.safetensors")
    for inner in ({"zorp.v2": vectors}, {"string_to_param": {"*": vectors}}, {"clip_l": vectors}):
        torch.save({"learned": inner, "step": 5}, "zorp.v2.pt")
        assert embeds(embedding="zorp.v2.pt") == expected != embeds()

    lora = write_peft("lora.safetensors", random_factors(DEMO_FOLDER, "^text_encoder"))
    torch.save({"adapter": load_file(lora) | {"bundle_emb.zorp.v2.emb_params": vectors}}, "a.pt")
    assert embeds(lora="a.pt") == embeds(lora=lora, embedding="twin.safetensors") != expected


def test_two_sets_of_weights_are_named(z_image):
    good, other = upscalers.compact(), upscalers.compact(seed=1)
    torch.save({"G": other, "G_ema": good, "D": {"conv0.weight": torch.ones(1)}}, "a.pth")
    assert_reads(checked("a.pth", "upscaler"), good)
    for tensors in (good, tensors_in(z_image / "transformer")):
        torch.save({"student": tensors, "teacher": tensors}, "b.pth")
        with pytest.raises(ModelError, match="several sets of weights, under student and teacher"):
            contents_of("b.pth")


def test_a_small_decoder_under_the_authors_names_matches_diffusers(small, klein):
    source = small(flux2.write)
    config = read_json(source / "vae/config.json") | {"decoder_block_out_channels": [2, 4, 6, 10]}
    tensors = random_tensors(config, seed=3)
    inside = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    renamed = {
        inside.get(n.split(".")[0], "") + replaced(n, VAE_NAMES): tensors[n] for n in tensors
    }
    save_file(renamed, "small.safetensors")
    options = {"precision": "fp32", "slim": False, "validate": "none", "force": True}
    folder = shutil.copytree(klein, "out")
    export_model(source, folder, only="vae_decoder", vae="small.safetensors", **options)
    with Pipeline(folder, provider="cpu") as pipe:
        result = pipe.generate("a dog", seed=1, steps=1, width=32, height=32)
    stock = flux2.load(source)
    stock.vae = diffusers.AutoencoderKLFlux2.from_config(config).eval()
    stock.vae.load_state_dict(tensors, strict=False)
    oracle.assert_matches(result, stock, flux2.call(stock, result.request))

    whole = as_black_forest(tensors_in(source / "transformer"))
    save_file(whole | {f"vae.{name}": each for name, each in tensors.items()}, "all.safetensors")
    assert_reads(checked("all.safetensors", "vae_decoder", config=source), tensors)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("sd15", {"block_out_channels": [4, 12, 12, 20], "layers_per_block": 3}),
        ("sd15", {key: each for key, each in TINY_VAE.items() if "num_" not in key}),
        (qwen_image.write, {"base_dim": 6, "decoder_base_dim": 10}),
    ],
    ids=["kl", "taesd", "qwen-image"],
)
def test_a_vaes_file_of_other_widths(small, model, changes):
    own = {} if "_class_name" in changes else read_json(small(model) / "vae/config.json")
    save_file(tensors := random_tensors(own | changes, seed=1), "vae.safetensors")
    for part in ("vae_decoder", "vae_encoder"):
        assert_reads(checked(small(model), part, vae="vae.safetensors"), tensors)


def test_a_vae_alone_has_the_widths_of_its_tensors():
    sizes = {"block_out_channels": [32, 32, 64, 64], "decoder_block_out_channels": [32] * 4}
    config = {"_class_name": "AutoencoderKLFlux2", "layers_per_block": 1, **sizes}
    tensors = random_tensors(config, seed=1)
    save_file(tensors, "vae.safetensors")
    assert_reads(checked("vae.safetensors", "vae_decoder", only="vae_decoder"), tensors)


@pytest.mark.parametrize("family", [flux.write, flux2.write, "deep-sdxl"])
def test_a_gguf_in_rows_of_256_that_records_no_shapes(small, family):
    source, parts = small(family), ["transformer"]
    if callable(family):
        tensors = as_black_forest(tensors_in(source / "transformer"))
    else:
        tensors = in_one_file("sdxl", source)
        parts = ["text_encoder", "text_encoder_2", "unet", "vae_decoder"]
    rows = {
        name: each.reshape(-1, 256) if each.ndim > 1 and each.numel() % 256 == 0 else each
        for name, each in tensors.items()
    }
    assert np.mean([rows[name].shape != tensors[name].shape for name in rows]) > 0.2
    meant = write_gguf("a.gguf", rows)
    save_file({name: meant[name].reshape(tensors[name].shape) for name in meant}, "a.safetensors")
    assert_same_weights("a.gguf", "a.safetensors", parts, config=source)


def test_a_reshaped_gguf_of_another_model_is_still_refused(small):
    source = small(flux.write)
    tensors = as_black_forest(tensors_in(source / "transformer"))
    for name, message in (
        ("img_in", "FLUX.1 Fill"),
        ("double_blocks.0.img_mlp.2", "has the shape"),
    ):
        wider = tensors[f"{name}.weight"].repeat(1, 2).reshape(-1, 256)
        write_gguf(f"{name}.gguf", tensors | {f"{name}.weight": wider})
        with pytest.raises(ModelError, match=message):
            checked(f"{name}.gguf", "transformer", config=source)
