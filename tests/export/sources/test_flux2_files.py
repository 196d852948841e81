"""FLUX.2-klein in single files, and the quantisations of Black Forest Labs' layout."""

import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from tests.support import flux2
from tests.support.checkpoints import copy_configs
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import (
    UNET,
    VAE_NAMES,
    as_black_forest,
    in_fp8,
    in_int8,
    published_listing,
    replaced,
    split_again,
    tensors_in,
    write_gguf,
    write_published,
)
from tests.support.transformer_files import KLEIN_9B, publish, published_configs

BLOCKS = {"flux2-klein": (5, 20), KLEIN_9B: (8, 24)}


@pytest.fixture(scope="module")
def source(small):
    return small(flux2.write)


@pytest.fixture(scope="module")
def tuned(source):
    return {name: v.flip(0) for name, v in tensors_in(source / "transformer").items()}


@pytest.mark.parametrize(
    ("listing", "name"),
    [
        ("single-files/flux2-klein-4b.txt", "flux2-klein"),
        ("single-files/flux2-klein-9b.txt", KLEIN_9B),
        ("diffusers/flux2-klein/transformer.txt", "flux2-klein"),
        ("quantized/flux2-klein-4b-fp8.part.txt", "flux2-klein"),
        ("quantized/flux2-klein-9b-int8.part.txt", KLEIN_9B),
    ],
)
def test_published_keys_choose_their_configs_and_fill_them(
    checkpoint_keys, model_configs, hub, caplog, listing, name
):
    publish(hub, name, published_configs(model_configs, name))
    blocks = dict(zip(("double_blocks", "single_blocks"), BLOCKS[name], strict=True))
    file = write_published(Path("a.safetensors"), checkpoint_keys / listing, blocks)
    transformer = checked(file, "transformer")
    assert len(transformer.skeleton.transformer_blocks) == BLOCKS[name][0]
    size = "9B" if name == KLEIN_9B else "4B"
    assert f'`config="black-forest-labs/FLUX.2-klein-base-{size}"`' in caplog.text


@pytest.mark.parametrize(
    ("listing", "part"),
    [
        ("single-files/flux2-vae.txt", "vae_decoder"),
        ("diffusers/flux2-klein/vae.txt", "vae_encoder"),
        ("diffusers/flux2-klein/text_encoder.txt", "text_encoder"),
    ],
)
def test_published_keys_fill_the_other_networks(checkpoint_keys, model_configs, listing, part):
    copy_configs(model_configs / "flux2-klein", source := Path("a"))
    shutil.rmtree("a/tokenizer")
    flux2.copy_tokenizer(model_configs, source / "tokenizer")
    file = write_published(Path("a/text_encoder/a.safetensors"), checkpoint_keys / listing)
    network = checked(source, part, **{} if part == "text_encoder" else {"vae": file})
    assert not [each for each in network.weights.alterations() if "zeros" in each]


def test_the_made_up_files_have_the_published_names(checkpoint_keys):
    own, _ = published_listing(checkpoint_keys / "diffusers/flux2-klein/transformer.txt")
    made = as_black_forest({name: torch.empty(shape, device="meta") for name, shape in own.items()})
    published, _ = published_listing(checkpoint_keys / "single-files/flux2-klein-4b.txt")
    assert {name: list(values.shape) for name, values in made.items()} == published


def test_a_file_is_read_as_diffusers_reads_it(source, tuned):
    save_file(as_black_forest(tuned), "a.safetensors")
    stock = diffusers.Flux2Transformer2DModel.from_single_file(
        "a.safetensors", config=str(source), subfolder="transformer"
    )
    assert_reads(checked("a.safetensors", "transformer", config=source), stock.state_dict())
    assert_reads(checked(source, "transformer", checkpoint="a.safetensors"), tuned)


def test_a_file_with_every_network(source, tuned):
    encoder, vae = (
        {name: -values for name, values in tensors_in(source / part).items()}
        for part in ("text_encoder", "vae")
    )
    # ComfyUI's newer files call a norm's scale its weight.
    tensors = {UNET + k.replace(".scale", ".weight"): v for k, v in as_black_forest(tuned).items()}
    tensors |= {f"text_encoders.qwen3_4b.transformer.{k}": v for k, v in encoder.items()}
    save_file(tensors | {f"vae.{k}": v for k, v in vae.items()}, "a.safetensors")
    networks = contents_of("a.safetensors", config=source).networks
    for part, expected in (("text_encoder", encoder), ("transformer", tuned), ("vae_decoder", vae)):
        networks[part].check_weights()
        assert_reads(networks[part], expected)
    with pytest.raises(ModelError, match="is a whole model"):
        checked(source, "transformer", checkpoint="a.safetensors")


def test_the_base_model_is_chosen_by_its_configs(small, source, tuned, hub, caplog):
    publish(hub, "flux2-klein", source)
    save_file(tuned, "a.safetensors")
    assert contents_of("a.safetensors", config=small(flux2.write_base)).recipe.defaults.steps == 50
    assert "base model" not in caplog.text
    assert contents_of("a.safetensors").recipe.defaults.steps == 4
    assert "base model" in caplog.text


@pytest.mark.parametrize("kind", ["weight_scale", "scale_weight", None, "int8", "convrot", "gguf"])
def test_a_quantised_file_has_the_values_that_it_stands_for(source, tuned, kind):
    file, tensors = "a.safetensors", as_black_forest(tuned)
    if kind == "gguf":
        meant = write_gguf(file := "a.gguf", tensors)
    elif kind in ("int8", "convrot"):
        stored, meant = in_int8(tensors, group=16 if kind == "convrot" else None)
        save_file(stored, file)
    else:
        stored, meant = in_fp8(tensors, kind)
        stored |= {n: v[None] for n, v in stored.items() if n.endswith("qkv.scale_weight")}
        save_file(stored | {"single_blocks.0.linear1.input_scale": torch.tensor(9.0)}, file)
    transformer = checked(file, "transformer", config=source)
    for name, values in split_again(tuned, meant, as_black_forest).items():
        np.testing.assert_allclose(transformer.weights.read(name), values, atol=1e-6, rtol=0)
        if kind == "convrot":  # and so are near the model's own
            np.testing.assert_allclose(values, tuned[name], atol=0.01)


def test_a_vae_under_black_forest_labs_names(small, source):
    tensors = {name: -values for name, values in tensors_in(source / "vae").items()}
    inside = ((r"^quant_conv", "encoder.quant_conv"), (r"^post_", "decoder.post_"))
    save_file({replaced(k, VAE_NAMES + inside): v for k, v in tensors.items()}, "ae.safetensors")
    for part in ("vae_decoder", "vae_encoder"):
        assert_reads(checked(source, part, vae="ae.safetensors"), tensors)
    with pytest.raises(ModelError, match="has 8 latent channels, and this model's VAE has 4"):
        contents_of(small("sd15"), vae="ae.safetensors")
    save_file({"decoder.layers.0.weight": torch.ones(64, 8, 3, 3)}, "tiny.safetensors")
    with pytest.raises(ModelError, match="is an AutoencoderTiny, and this model takes"):
        contents_of(source, vae="tiny.safetensors")


def test_files_and_configs_that_do_not_suit_each_other(source, tuned, z_image, hub):
    publish(hub, "flux2-klein", source)
    tensors = as_black_forest(tuned)
    save_file(tensors, "a.safetensors")
    save_file(tensors | {"guidance_in.in_layer.weight": torch.ones(96, 256)}, "dev.safetensors")
    save_file(tensors | {"txt_in.weight": torch.ones(96, 64)}, "other.safetensors")
    save_file(tensors | {"txt_in.weight": torch.ones(96, 12288)}, "large.safetensors")
    blocks = {name: v for name, v in tensors.items() if re.match(r"\w+_blocks", name)}
    save_file(blocks, "part.safetensors")
    for model, options, message in (
        ("dev.safetensors", {}, "as FLUX.2-dev does"),
        ("other.safetensors", {}, "Give `config` the model that it was made from"),
        ("large.safetensors", {"config": source}, f'klein 9B, .* Use `config="{KLEIN_9B}"`'),
        ("a.safetensors", {"config": z_image}, 'is FLUX.2-klein, .* Use `config="flux2-klein"`'),
        ("part.safetensors", {}, "has only some of a model's layers"),
        (source, {"checkpoint": "part.safetensors"}, "a mix of two models"),
        (z_image, {"checkpoint": "a.safetensors"}, "of another family than this model"),
    ):
        with pytest.raises(ModelError, match=message):
            contents_of(model, **options)
