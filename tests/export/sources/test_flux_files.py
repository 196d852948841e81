"""FLUX.1 and its T5 in single files."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from tests.support import flux, oracle
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import (
    UNET,
    VAE_NAMES,
    as_black_forest,
    in_fp8,
    published_listing,
    replaced,
    split_again,
    tensors_in,
    without_weights,
    write_gguf,
    write_hollow,
    write_published,
)
from tests.support.transformer_files import publish

BLOCKS = {"double_blocks": 19, "single_blocks": 38}
LLAMA_CPP = (
    ("^shared", "token_embd"),
    ("encoder.final_layer_norm", "enc.output_norm"),
    ("encoder.block", "enc.blk"),
    ("layer.0.layer_norm", "attn_norm"),
    ("layer.1.layer_norm", "ffn_norm"),
    ("relative_attention_bias", "rel_b"),
    ("layer.0.SelfAttention.", "attn_"),
    ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
    ("layer.1.DenseReluDense.wi_1", "ffn_up"),
    ("layer.1.DenseReluDense.wo", "ffn_down"),
)


@pytest.fixture(scope="module")
def source(small):
    return small(flux.write)


@pytest.fixture(scope="module")
def tuned(source):
    return {name: v.flip(0) for name, v in tensors_in(source / "transformer").items()}


def write_hollow_gguf(path, listing):
    writer, size = gguf.GGUFWriter(path, "flux"), 0
    shapes, kinds = published_listing(listing)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[kinds[name]]
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
        size += int(np.prod(stored)) + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    return path


@pytest.mark.parametrize(
    ("listing", "name"),
    [
        ("single-files/flux-schnell.txt", "flux-schnell"),
        ("single-files/flux-dev.txt", "flux-dev"),
        ("diffusers/flux-dev/transformer.txt", "flux-dev"),
        ("quantized/flux-dev-fp8-scaled.part.txt", "flux-dev"),
        ("quantized/flux-kontext-gguf-q4_k_m.txt", "flux-dev"),
    ],
)
def test_published_keys_choose_their_configs_and_fill_them(
    checkpoint_keys, model_configs, hub, caplog, listing, name
):
    publish(hub, name, model_configs / name)
    if "gguf" in listing:
        file = write_hollow_gguf(Path("a.gguf"), checkpoint_keys / listing)
    else:
        file = write_published(Path("a.safetensors"), checkpoint_keys / listing, BLOCKS)
    assert checked(file, "transformer").config.guidance_embeds == (name == "flux-dev")
    assert ('`config="flux-kontext"`' in caplog.text) == (name == "flux-dev")


def test_t5s_published_fp8_keys_fill_its_config(checkpoint_keys, model_configs):
    flux.copy_published(model_configs, source := Path("dev"), "flux-dev")
    listing = checkpoint_keys / "quantized/t5xxl-fp8-scaled.part.txt"
    shapes, dtypes = published_listing(listing)
    for name in [n for n in shapes if ".block.0." in n and "relative" not in n]:
        for later in (name.replace("block.0", f"block.{number}") for number in range(24)):
            shapes[later], dtypes[later] = shapes[name], dtypes[name]
    write_hollow(source / "text_encoder_2/t5xxl_fp8_e4m3fn_scaled.safetensors", shapes, dtypes)
    assert "dequantised from scaled fp8" in checked(source, "text_encoder_2").weights.alterations()
    with pytest.raises(ModelError, match=r"a text encoder alone.*text_encoder_2"):
        contents_of(write_published(Path("t5.safetensors"), listing))


def test_the_made_up_files_are_what_diffusers_converts(checkpoint_keys):
    """Its converter knows only the published width, so these have all rows but one column."""
    shapes, _ = published_listing(checkpoint_keys / "single-files/flux-dev.txt")
    file = {name: torch.randn(shape[0], *[1] * len(shape[1:])) for name, shape in shapes.items()}
    made = as_black_forest(convert_flux_transformer_checkpoint_to_diffusers(dict(file)))
    assert made.keys() == file.keys()
    assert all(made[name].equal(values) for name, values in file.items())


def test_comfyuis_fp8_file_of_every_network_draws_as_diffusers_does(source, tuned):
    stock = flux.load(source)
    stored, meant = in_fp8(as_black_forest(tuned), "scale_weight")
    for name in [name for name in stored if name.endswith(".bias")]:  # in fp8, without the scale
        stored[name] = stored[name].to(torch.float8_e4m3fn)
        meant[name] = stored[name].float()
        stored[name.replace(".bias", ".scale_input")] = torch.tensor(9.0)
    stock.transformer.load_state_dict(split_again(tuned, meant, as_black_forest))
    file = {UNET + name: values for name, values in stored.items()}
    file[f"{UNET}scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    for part, start, whole in (
        ("text_encoder", "clip_l", "text_model."),
        ("text_encoder_2", "t5xxl", ""),
    ):
        stored, meant = in_fp8(getattr(stock, part).state_dict(), None)
        getattr(stock, part).load_state_dict(meant)
        file |= {
            f"text_encoders.{start}.transformer.{whole}{n}": v.clone() for n, v in stored.items()
        }
        file[f"text_encoders.{start}.logit_scale"] = torch.ones(())
    file["text_encoders.clip_l.transformer.text_projection.weight"] = torch.ones(32, 32)
    stock.vae.decoder.conv_out.weight.data *= -1
    file |= {f"vae.{replaced(n, VAE_NAMES)}": v for n, v in stock.vae.state_dict().items()}
    save_file(file, "a.safetensors")
    options = {"config": source, "precision": "fp32", "slim": False, "validate": "none"}
    with Pipeline(export_model("a.safetensors", **options), provider="cpu") as pipe:
        result = pipe.generate("a dog", seed=1, steps=2, width=48, height=32)
    oracle.assert_matches(result, stock, flux.call(stock, result.request))


def test_a_fine_tune_in_gguf(source, tuned):
    meant = split_again(tuned, write_gguf("a.gguf", as_black_forest(tuned)), as_black_forest)
    assert_reads(checked(source, "transformer", checkpoint="a.gguf"), meant)


def test_t5_as_one_file_in_its_folder(source):
    folder, tensors = (
        without_weights(source, "text_encoder_2"),
        tensors_in(source / "text_encoder_2"),
    )
    names = {name: replaced(name, LLAMA_CPP) for name in tensors}
    file = folder / "text_encoder_2/t5-v1_1-xxl-encoder-Q8_0.gguf"
    meant = write_gguf(file, {names[name]: v for name, v in tensors.items()}, ["Q8_0", "F16"])
    assert_reads(checked(folder, "text_encoder_2"), {name: meant[names[name]] for name in names})
    file.unlink()
    stored, meant = in_fp8(tensors, "scale_weight")
    save_file(stored, file.with_name("t5xxl_fp8_e4m3fn_scaled.safetensors"))
    assert_reads(checked(folder, "text_encoder_2"), meant)


def test_its_tensors_tell_the_model_where_they_can(small, source, tuned, hub, caplog):
    publish(hub, "flux-dev", source)
    publish(hub, "flux-schnell", small(flux.write_schnell))
    tensors = as_black_forest(tuned)
    save_file(tensors, "dev.safetensors")
    save_file({n: v for n, v in tensors.items() if "guidance" not in n}, "schnell.safetensors")
    save_file(tensors | {"img_in.weight": torch.ones(96, 384)}, "fill.safetensors")
    assert contents_of("schnell.safetensors").recipe.defaults.steps == 4
    kontext = contents_of("dev.safetensors", config=small(flux.write_kontext))
    assert kontext.recipe.conditioning.references == 1 and "Kontext" not in caplog.text
    assert contents_of("dev.safetensors").recipe.defaults.steps == 28
    assert '`config="flux-kontext"`' in caplog.text
    for model, options, message in (
        ("fill.safetensors", {}, "as FLUX.1 Fill, Canny and Depth do"),
        ("schnell.safetensors", {"config": source}, 'Use `config="flux-schnell"`'),
        (source, {"checkpoint": "schnell.safetensors"}, "lacks time_text_embed.guidance"),
        (small(flux.write_schnell), {"checkpoint": "dev.safetensors"}, "unexpected.*guidance_in"),
    ):
        with pytest.raises(ModelError, match=message):
            contents_of(model, **options)
