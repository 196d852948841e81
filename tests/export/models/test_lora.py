"""LoRAs at run time and baked in, against diffusers."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.adapters.keys import flat
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support import oracle
from tests.support.loras import (
    ATTENTION,
    assert_wrappers_change_nothing,
    merge_into,
    random_factors,
    wrapped,
    write_kohya,
    write_peft,
)
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE
from tests.support.reading import contents_of
from tests.support.trainers import read_for

REQUEST = {"seed": 1, "steps": 3, "width": 88, "height": 56}  # odd sides, once halved
Z_REQUEST = {"seed": 1, "steps": 3, "width": 80, "height": 48}


def test_alone_stacked_swapped_and_removed_again():
    first = write_kohya("first.safetensors", random_factors(DEMO_FOLDER, ATTENTION))
    second = write_peft("second.safetensors", random_factors(DEMO_FOLDER, "^unet", 1, rank=5))
    stock, pipe = oracle.load(DEMO_SOURCE), Pipeline("demo", provider="cpu")
    for path in (first, second):
        stock.load_lora_weights(path, adapter_name=path.stem)
    plain = pipe.generate("a dog", **REQUEST)
    for loras in ({first: 0.7}, {first: 1, second: -0.5}, {second: 1}):
        pipe.set_loras(list(loras.items()))
        stock.set_adapters([path.stem for path in loras], list(loras.values()))
        result = pipe.generate("a dog", **REQUEST)
        oracle.assert_matches(result, stock)
        assert relative_error(result.latents, plain.latents) > 0.05
    assert pipe.generate("a dog", lora=(first, 0), **REQUEST).image == plain.image
    pipe.set_loras()
    assert pipe.generate("a dog", **REQUEST).image == plain.image
    oracle.assert_matches(plain, oracle.cached(DEMO_SOURCE))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_every_layer_of_every_network(small, exported, name):
    factors = random_factors(folder := exported(small(name)))
    file = write_kohya("all.safetensors", factors, alpha=1.5)
    result = Pipeline(folder, provider="cpu").generate("a dog", lora=f"{file}:0.8", **REQUEST)
    oracle.assert_matches(result, merge_into(oracle.load(small(name)), factors, 0.8 * 1.5 / 3))


@pytest.mark.parametrize("name", ["sd15", "sdxl", "z-image"])
def test_random_wrappers_give_the_same_pixels(small, exported, name, caplog):
    folder = exported(small(name), **{"precision": "fp32"} if name == "z-image" else {})
    file = write_peft("a.safetensors", random_factors(folder))
    with Pipeline(folder, provider="cpu") as pipe:
        assert_wrappers_change_nothing(pipe, file, caplog)


@pytest.mark.parametrize(
    "name",
    [
        "diffusion_model.layers.0.self_attn.o_proj",  # of a denoiser with a language model's names
        "lora_te1_text_model_encoder_layers_0_self_attn_q_proj",  # CLIP's
        "text_encoder_4.model.layers.0.self_attn.o_proj",
        "control_layers.0.attention.to_q",
        "transformer.vace_layers.0.attention.to_q",
    ],
)
def test_a_name_that_only_ends_like_z_images_is_refused(z_image, name):
    networks = contents_of(z_image).networks
    shapes = (
        networks["text_encoder"].weights.layer_shapes()
        | networks["transformer"].weights.layer_shapes()
    )
    outputs, inputs = next(s for n, s in shapes.items() if flat(name).endswith(flat(n)))
    pair = {"lora_A": torch.ones(2, inputs), "lora_B": torch.ones(outputs, 2)}
    save_file({f"{name}.{end}.weight": each for end, each in pair.items()}, "a.safetensors")
    with pytest.raises(InputError, match="2 of its 2 keys match no layer"):
        read_for(z_image, "a.safetensors")


def test_sdxl_under_its_original_names_in_fp16_and_bf16(small, exported):
    folder = exported(small("sdxl"))
    factors = random_factors(folder, r"^unet.*blocks?\..*(attentions|resnets)")
    tensors = load_file(write_kohya("plain.safetensors", factors))
    blocks = {
        "down_blocks_0_resnets_0": "input_blocks_1_0",
        "down_blocks_1_resnets_0": "input_blocks_3_0",
        "down_blocks_1_attentions_0": "input_blocks_3_1",
        "mid_block_resnets_0": "middle_block_0",
        "mid_block_attentions_0": "middle_block_1",
        "mid_block_resnets_1": "middle_block_2",
        **{f"up_blocks_{n // 2}_resnets_{n % 2}": f"output_blocks_{n}_0" for n in range(4)},
        **{f"up_blocks_0_attentions_{n}": f"output_blocks_{n}_1" for n in range(2)},
        "conv1": "in_layers_2",
        "conv2": "out_layers_3",
        "time_emb_proj": "emb_layers_1",
        "conv_shortcut": "skip_connection",
    }
    original = tensors
    for new, old in blocks.items():
        original = {name.replace(new, old): values for name, values in original.items()}
    pipe = Pipeline(folder, provider="cpu")
    for dtype in (torch.float16, torch.bfloat16):
        save_file({n: v.to(dtype) for n, v in original.items()}, f"{dtype}.safetensors")
        save_file({n: v.to(dtype).float() for n, v in tensors.items()}, f"{dtype}-wide.safetensors")
        narrow, wide = (f"{dtype}{end}.safetensors" for end in ("", "-wide"))
        images = [pipe.generate("a dog", lora=file, **REQUEST).image for file in (narrow, wide)]
        assert images[0] == images[1]


def test_alpha_in_diffusers_metadata():
    factors = random_factors(DEMO_FOLDER, r"^unet.*to_[qv]")
    config = {"r": 3, "lora_alpha": 6, "alpha_pattern": {"attn2.to_v": 1.5}}
    config |= {"target_modules": ["to_q", "to_v"]}
    stated = json.dumps({f"unet.{name}": value for name, value in config.items()})
    file = write_peft("a.safetensors", factors, {"lora_adapter_metadata": stated})
    stock = oracle.load(DEMO_SOURCE)
    stock.load_lora_weights(file)
    result = Pipeline("demo", provider="cpu").generate("a dog", lora=file, **REQUEST)
    oracle.assert_matches(result, stock)


def test_z_image_with_its_modulation_and_fused_names(z_image, exported):
    folder = exported(z_image, precision="fp32")
    factors = random_factors(folder, r"^transformer\.layers")
    tensors = load_file(write_peft("peft.safetensors", factors))
    tensors = {name.replace("transformer.", "diffusion_model."): v for name, v in tensors.items()}
    save_file(tensors, "toolkit.safetensors")
    stock, pipe = oracle.load(z_image), Pipeline(folder, provider="cpu")
    stock.load_lora_weights("toolkit.safetensors")
    oracle.assert_matches(pipe.generate("a dog", lora="toolkit.safetensors", **Z_REQUEST), stock)

    factors = random_factors(folder, r"^text_encoder|^transformer\.layers\.0\.attention")
    fused, name = dict(factors), "layers.0.attention.{}"
    shared = factors["transformer", name.format("to_q")][0]
    ups = [fused.pop(("transformer", name.format(f"to_{n}")))[1] for n in "qkv"]
    fused["transformer", name.format("qkv")] = shared, np.concatenate(ups)
    fused["transformer", name.format("out")] = fused.pop(("transformer", name.format("to_out.0")))
    for n, up in zip("qkv", ups, strict=True):
        factors["transformer", name.format(f"to_{n}")] = shared, up
    result = pipe.generate("a dog", lora=write_peft("fused.safetensors", fused), **Z_REQUEST)
    oracle.assert_matches(result, merge_into(oracle.load(z_image), factors))


def test_a_quantised_z_image_takes_one(z_image, exported):
    folder = exported(z_image, precision="int8", validate="none", slim=False)
    file = write_peft("a.safetensors", random_factors(folder, r"^transformer"))
    exact, rounded = (
        Pipeline(each, provider="cpu").generate("a dog", lora=file, **Z_REQUEST).latents
        for each in (exported(z_image, precision="fp32"), folder)
    )
    plain = Pipeline(folder, provider="cpu").generate("a dog", **Z_REQUEST).latents
    assert relative_error(rounded, exact) < 0.02 < 0.1 < relative_error(plain, exact)


@pytest.mark.parametrize(
    "options",
    [
        {"cfg": "if"},
        {"cfg": "split", "target": "portable", "opset": 14},
        {"static": True, "width": 88, "height": 56},
    ],
    ids=["if", "portable", "static"],
)
def test_other_kinds_of_export(demo, options):
    file = write_peft("a.safetensors", random_factors(DEMO_FOLDER))
    folder = export_model(DEMO_SOURCE, "out", provider="cpu", validate="none", **options)
    expected = demo.generate("a dog", lora=file, **REQUEST)
    result = Pipeline(folder, provider="cpu").generate(expected.request)
    assert relative_error(result.latents, expected.latents) <= 1e-4


def test_baked_in(cli, demo):
    plain = write_kohya("plain.safetensors", factors := random_factors(DEMO_FOLDER), alpha=1.5)
    file = write_peft("a.safetensors", factors)
    save_file(wrapped(load_file(file), random.Random(0)), file, {"lora_alpha": "1.5"})
    flags = ("--lora", f"{file}:0.6", "--provider", "cpu", "--no-slim", "--no-external-data")
    assert cli("export", DEMO_SOURCE, "-o", "out", *flags)[0] == 0
    manifest = Manifest.read(file.with_name("out"))
    assert manifest.validation.image.psnr >= 70
    assert manifest.parts["unet"].source == "demo-source + a.safetensors:0.6"
    expected = demo.generate("a dog", lora=(plain, 0.6), **REQUEST)
    result = Pipeline("out", provider="cpu").generate("a dog", **REQUEST)
    assert relative_error(result.latents, expected.latents) <= 1e-4


def test_an_export_without_sites_says_so():
    folder = export_model(DEMO_SOURCE, "out", provider="cpu", validate="none", external_data=False)
    file = write_peft("a.safetensors", random_factors(DEMO_FOLDER))
    with pytest.raises(ModelError, match="without --no-external-data"):
        Pipeline(folder, provider="cpu").generate("a dog", lora=file)
