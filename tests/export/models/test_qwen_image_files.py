"""Qwen-Image 2.1's single files and LoRAs."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from tests.support import oracle, qwen_image
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import (
    UNET,
    as_comfy_qwen_image,
    in_int8,
    published_listing,
    replaced,
    split_again,
    tensors_in,
    write_published,
)
from tests.support.trainers import (
    assert_merges,
    assert_wrapped_in_both_namings,
    read_for,
    train,
    write_published_lora,
)
from tests.support.transformer_files import publish

REQUEST = {"seed": 1, "steps": 2, "width": 64, "height": 32}


@pytest.fixture(scope="module")
def source(small):
    return small(qwen_image.write)


@pytest.fixture(scope="module")
def tensors(source):
    return tensors_in(source / "transformer")


@pytest.fixture(scope="module")
def published(model_configs, tmp_path_factory):
    qwen_image.copy_published(model_configs, folder := tmp_path_factory.mktemp("configs") / "qwen")
    return folder


def as_wan_vae(tensors, resnets):
    names = (
        (r"norm([12])\.", lambda m: f"residual.{3 * int(m[1]) - 3}."),
        (r"conv([12])\.", lambda m: f"residual.{4 * int(m[1]) - 2}."),
        (r"mid_block.resnets.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block.attentions.0", "middle.1"),
        (r"downsampler", f"resnets.{resnets}"),
        (r"upsampler", f"resnets.{resnets + 1}"),
        (r"(down|up)_blocks.(\d).resnets", r"\1samples.\2.\1samples"),
        (r"conv_shortcut", "shortcut"),
        (r"conv_in|^quant_conv", "conv1"),
        (r"post_quant_conv", "conv2"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
    )
    is_flat = re.compile(r"resample|attentions|bias|gamma").search
    return {replaced(n, names): v if is_flat(n) else v[:, :, None] for n, v in tensors.items()}


@pytest.mark.parametrize(
    "listing",
    ["diffusers/qwen-image-2.1/transformer", "quantized/qwen-image-2.1-int8-convrot.part"],
)
def test_published_keys_fill_the_transformer(checkpoint_keys, published, hub, caplog, listing):
    publish(hub, "qwen-image-2.1", published)
    blocks = {"transformer_blocks": 32}
    file = write_published(Path("a.safetensors"), checkpoint_keys / f"{listing}.txt", blocks)
    changes = checked(file, "transformer").weights.alterations()
    assert ("dequantised from int8 with convrot" in changes) == ("int8" in listing)
    assert '`config="qwen-image-2.1-turbo"`' in caplog.text


def test_the_published_vae_file_fills_its_config(checkpoint_keys, published):
    listing = checkpoint_keys / "single-files/qwen-image-2.1-vae.txt"
    file = write_published(Path("vae.safetensors"), listing)
    assert "zeros" not in str(checked(published, "vae_decoder", vae=file).weights.alterations())
    own, _ = published_listing(checkpoint_keys / "diffusers/qwen-image-2.1/vae.txt")
    made = as_wan_vae({name: torch.empty(s, device="meta") for name, s in own.items()}, 2)
    assert {name: list(each.shape) for name, each in made.items()} == published_listing(listing)[0]


def test_a_file_is_read_as_diffusers_reads_it(source, tensors):
    tuned = {name: values.flip(0) for name, values in tensors.items()}
    save_file({UNET + n: v for n, v in as_comfy_qwen_image(tuned).items()}, "a.safetensors")
    stock = diffusers.QwenImage21Transformer2DModel.from_single_file(
        "a.safetensors", config=str(source), subfolder="transformer"
    )
    assert_reads(checked("a.safetensors", "transformer", config=source), stock.state_dict())
    assert_reads(checked(source, "transformer", checkpoint="a.safetensors"), tuned)


def test_a_fused_layer_with_convrot(source, tensors):
    stored, meant = in_int8(as_comfy_qwen_image(tensors), group=64)
    save_file(stored, "a.safetensors")
    transformer = checked("a.safetensors", "transformer", config=source)
    for name, values in split_again(tensors, meant, as_comfy_qwen_image).items():
        np.testing.assert_allclose(transformer.weights.read(name), values, atol=1e-6, rtol=0)


def test_the_other_networks_under_comfyuis_names(source, tensors):
    encoder, vae = (
        {name: -values for name, values in tensors_in(source / part).items()}
        for part in ("text_encoder", "vae")
    )
    save_file(wan := as_wan_vae(vae, resnets=1), "vae.safetensors")
    assert_reads(checked(source, "vae_encoder", vae="vae.safetensors"), vae)
    file = {UNET + name: values for name, values in as_comfy_qwen_image(tensors).items()}
    file |= {f"vae.{name}": values for name, values in wan.items()}
    start = "text_encoders.qwen3vl_8b."
    file |= {
        f"{start}transformer.{n.replace('language_model.', '')}": v for n, v in encoder.items()
    }
    save_file(file | {f"{start}logit_scale": torch.ones(())}, "a.safetensors")
    for part in ("text_encoder", "vision_encoder", "vae_decoder"):
        assert_reads(checked("a.safetensors", part, config=source), encoder | vae)


def test_the_older_qwen_image_is_refused_for_its_age(source):
    layer = "transformer_blocks.0.img_mlp.net.0.proj"
    older = {"txt_norm.weight": torch.ones(8), f"{layer}.weight": torch.ones(8, 2)}
    save_file(older, "a.safetensors")
    with pytest.raises(ModelError, match=r"a Qwen-Image before 2\.1"):
        contents_of("a.safetensors")
    save_file(train(older, "kohya")[0], "lora.safetensors")
    with pytest.raises(InputError, match=r"made for a Qwen-Image before 2\.1"):
        read_for(source, "lora.safetensors")
    save_file({"decoder.conv1.weight": torch.ones(8, 4, 3, 3, 3)}, "vae.safetensors")
    with pytest.raises(ModelError, match="has 4 latent channels"):
        contents_of(source, vae="vae.safetensors")


def test_a_lora_of_the_same_width_from_another_family(checkpoint_keys, published):
    file = write_published_lora(checkpoint_keys / "loras/flux2-klein-9b-simpletuner-lokr.part.txt")
    with pytest.raises(InputError, match=r"made for FLUX\.2"):
        read_for(published, file)


@pytest.mark.parametrize("rename", [dict, as_comfy_qwen_image])
@pytest.mark.parametrize("style", ["diffusers", "ai-toolkit", "kohya"])
def test_each_style_of_lora_is_merged_as_by_hand(source, tensors, style, rename):
    assert_merges(source, *train(tensors, style, rename=rename))


@pytest.mark.parametrize(
    "start", ["text_encoder.{}", "text_encoders.qwen3vl_8b.transformer.model.{1}"]
)
def test_a_lora_of_the_language_model(source, start):
    def name_of(layer):
        inner = layer.removeprefix("model.language_model.")
        return inner.startswith("layers.") and start.format(layer, inner)

    style = (name_of, "lora_A", "lora_B", None)
    assert_merges(source, *train(tensors_in(source / "text_encoder"), style), "text_encoder")


def test_a_lora_at_run_time_and_baked_in(source, tensors, exported):
    lora, merged = train(tensors, "kohya", "outputs", as_comfy_qwen_image)
    save_file(lora, "a.safetensors")
    stock = qwen_image.load(source)
    stock.transformer.load_state_dict(merged)
    options = {"precision": "fp32", "slim": False}
    baked = export_model(source, "out", lora="a.safetensors", validate="none", **options)
    for folder, loras in ((exported(source, **options), "a.safetensors"), (baked, None)):
        with Pipeline(folder, provider="cpu") as pipe:
            pipe.generate("a dog", **REQUEST)  # whose keys and values mustn't be used again
            result = pipe.generate("a dog", lora=loras, **REQUEST)
        oracle.assert_matches(result, stock, qwen_image.call(stock, result.request))


def test_random_wrappers_give_the_same_pixels(source, tensors, exported, caplog):
    folder = exported(source, precision="fp32", slim=False)
    assert_wrapped_in_both_namings(folder, tensors, as_comfy_qwen_image, caplog)
