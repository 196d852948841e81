"""DoRA, LoHa, LoKr and whole differences, against PEFT and the papers' formulas."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.export import export_model
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import lycoris, oracle
from tests.support.loras import random_factors, write_kohya
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE

REQUEST = {"seed": 1, "steps": 2, "width": 88, "height": 56}  # odd sides, once halved
Z_REQUEST = {"seed": 1, "steps": 2, "width": 80, "height": 48}
TARGETS = {"target_modules": ["to_q", "to_out.0", "ff.net.0.proj", "conv1", "conv", "proj_in"]}
PATTERNS = {
    "rank_pattern": {"attn2.to_q": 2, r"^up_blocks\.\d+.*conv1": 5},
    "alpha_pattern": {"attn1.to_q": 1, "to_q": 5, r"down_blocks\..*\.(conv1|proj_in)": 7},
}
LYCORIS = {"r": 3, "alpha": 5, **TARGETS, **PATTERNS}


def save_with_peft(network, config, folder, **options):
    """Save an adapter with random values, and merge it into the network."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(network, config)
    for name, values in adapted.named_parameters():
        if "magnitude" in name:
            values.data *= 1 + torch.randn_like(values) / 20
        elif values.requires_grad:
            values.data = torch.randn_like(values) / (50 if "lora_" in name else 9)
    adapted.save_pretrained(folder, **options)
    return adapted.merge_and_unload()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=3, lora_alpha=6, use_rslora=True, **TARGETS, **PATTERNS),
        peft.LoraConfig(r=3, lora_alpha=6, use_dora=True, **TARGETS),
        peft.LoraConfig(r=3, lora_alpha=6, lora_bias=True, target_modules=["to_out.0", "conv1"]),
        peft.LoHaConfig(use_effective_conv2d=True, **LYCORIS),
        peft.LoKrConfig(use_effective_conv2d=True, decompose_both=True, **LYCORIS),
        peft.LoKrConfig(r=64, alpha=16, decompose_factor=4, **TARGETS),
    ],
    ids=["rslora", "dora", "bias", "loha", "lokr", "full lokr"],
)
def test_what_peft_saves(demo, config, caplog):
    stock = oracle.load(DEMO_SOURCE)
    stock.unet = save_with_peft(stock.unet, config, "style")
    caplog.clear()
    result = demo.generate("a dog", lora="style", **REQUEST)
    oracle.assert_matches(result, stock)
    assert not caplog.text
    assert relative_error(demo.generate("a dog", **REQUEST).latents, result.latents) > 0.005


def test_a_peft_folder_for_the_text_encoder_as_a_pickle_and_by_name():
    stock = oracle.load(DEMO_SOURCE)
    config = peft.LoraConfig(r=2, lora_alpha=40, use_dora=True, target_modules=["v_proj", "fc1"])
    folder = Path("loras", "my.style")
    save_with_peft(stock.text_encoder, config, folder, safe_serialization=False)
    with Pipeline("demo", provider="cpu", lora_folder="loras") as pipe:
        result = pipe.generate("a dog", lora=folder / "adapter_model.bin", **REQUEST)
        oracle.assert_matches(result, stock)
        assert pipe.generate("a dog <lora:my.style>", **REQUEST).image == result.image

        settings = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 2}))
        assert pipe.generate("a dog <lora:my.style>", **REQUEST).image != result.image


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_every_form_on_every_layer_stacked_at_other_scales(small, exported, name, caplog):
    pipe, stock = Pipeline(exported(small(name)), provider="cpu"), oracle.load(small(name))
    loras = lycoris.write_two(stock)
    caplog.clear()
    result = pipe.generate("a dog", lora=loras, **REQUEST)
    assert not caplog.text
    oracle.assert_matches(result, stock)
    plain = pipe.generate("a dog", **REQUEST)
    assert relative_error(plain.latents, result.latents) > 0.01
    assert pipe.generate("a dog", lora=(loras[0][0], 0), **REQUEST).image == plain.image


def test_with_guidance_inside_the_graph_and_from_a_pack(small, exported):
    stock = oracle.load(small("sd15"))
    loras = lycoris.write_two(stock)
    pack = pack_model(exported(small("sd15")), "pack", provider="cpu")
    assert not (pack / "unet" / "model.onnx").exists()
    for folder in (exported(small("sd15"), cfg="if"), pack):
        result = Pipeline(folder, provider="cpu").generate("a dog", lora=loras, **REQUEST)
        oracle.assert_matches(result, stock)


def test_baked_in_with_the_words_that_they_bring(demo, caplog):
    stock = oracle.load(DEMO_SOURCE)
    loras, vectors = lycoris.write_two(stock), torch.randn(2, 64)
    bundle = {"bundle_emb.Zorp.string_to_param.*": vectors}
    save_file(load_file(loras[0][0]) | bundle, "bundle.safetensors")
    loras[0] = ("bundle.safetensors", loras[0][1])
    options = {"provider": "cpu", "validate": "none", "slim": False, "lora": loras}
    folder = export_model(DEMO_SOURCE, "out", **options)
    stock.load_textual_inversion({"zorp": vectors})
    baked = Pipeline(folder, provider="cpu").generate("a zorp dog", **REQUEST)
    oracle.assert_matches(baked, stock)
    oracle.assert_matches(demo.generate("a zorp dog", lora=loras, **REQUEST), stock)

    export_model(DEMO_SOURCE, "inline", only="text_encoder", external_data=False, **options)
    assert "The word 'zorp' of bundle.safetensors is left out" in caplog.text


def test_z_image_in_fp32_and_int8(z_image, exported):
    stock = oracle.load(z_image)
    loras = lycoris.write_two(stock, r"^transformer|^text_encoder\.layers\.0")
    exact = Pipeline(exported(z_image, precision="fp32"), provider="cpu")
    result = exact.generate("a dog", lora=loras, **Z_REQUEST)
    oracle.assert_matches(result, stock)
    folder = exported(z_image, precision="int8", validate="none", slim=False)
    rounded = Pipeline(folder, provider="cpu").generate(result.request).latents
    plain = exact.generate("a dog", **Z_REQUEST).latents
    assert relative_error(rounded, result.latents) < 0.02 < relative_error(plain, result.latents)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_lokr_on_z_images_fused_attention(z_image, exported, axis):
    """Its four blocks of rows don't end where the query, the key and the value do."""
    stock, layer = oracle.load(z_image), "layers.0.attention"
    names = [f"{layer}.to_{each}.weight" for each in "qkv"]
    weight = torch.cat([stock.transformer.get_parameter(name).data for name in names])
    torch.manual_seed(0)
    tensors, change = lycoris.layer_tensors(weight, lycoris.lokr, axis)
    save_file({f"diffusion_model.{layer}.qkv.{k}": v for k, v in tensors.items()}, "a.safetensors")
    changes = {("transformer", n): each for n, each in zip(names, change.chunk(3), strict=True)}
    pipe = Pipeline(exported(z_image, precision="fp32"), provider="cpu")
    result = pipe.generate("a dog", lora="a.safetensors:4", **Z_REQUEST)
    oracle.assert_matches(result, lycoris.add_changes(stock, changes, 4))


@pytest.mark.parametrize(
    "spelt",
    [
        lambda layer: "lora_unet__" + layer.replace(".", "_"),
        lambda layer: "lycoris_" + layer.replace(".", "_").replace("2-1", "2_1"),
        lambda layer: "pipe.dit." + layer.replace("to_out.0", "to_out"),
        lambda layer: "base_model.model._orig_mod." + layer,
        lambda layer: "diffusion_model." + layer.replace("all_", "").replace(".2-1", ""),
    ],
)
def test_z_images_other_names(z_image, exported, spelt):
    factors = random_factors(folder := exported(z_image, precision="fp32"), "^transformer")
    tensors = {}
    for (_, layer), (down, up) in factors.items():
        own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": np.float32(1.5)}
        tensors |= {f"{spelt(layer)}.{name}": torch.tensor(each) for name, each in own.items()}
    save_file(tensors, "other.safetensors")
    plain = write_kohya("plain.safetensors", factors)
    pipe = Pipeline(folder, provider="cpu")
    images = [pipe.generate("a", lora=f, **Z_REQUEST).image for f in (plain, "other.safetensors")]
    assert images[0] == images[1]


def test_split_layers_win_over_fused_ones(z_image, exported, caplog):
    factors = random_factors(folder := exported(z_image, precision="fp32"), r"attention\.to_")
    both = dict(factors)
    down, up = factors["transformer", "layers.0.attention.to_q"]
    both["transformer", "layers.0.attention.qkv"] = -down, np.concatenate([up] * 3)
    both["transformer", "layers.0.attention.out"] = -down, up
    pipe = Pipeline(folder, provider="cpu")
    files = write_kohya("split.safetensors", factors), write_kohya("both.safetensors", both)
    images = [pipe.generate("a", lora=file, **Z_REQUEST).image for file in files]
    assert images[0] == images[1] and "has 4 of its layers under two names" in caplog.text


def test_fp32_weights_are_read_back_exactly():
    assert lycoris.read_back_error(DEMO_FOLDER, DEMO_SOURCE) == 0
