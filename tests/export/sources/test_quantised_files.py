"""fp8 and GGUF files, wherever weights are read, and the quantisations that are refused."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.paths import edit_json
from tests.support.processes import linux_only
from tests.support.reading import assert_reads, checked
from tests.support.single_files import (
    as_bytes,
    as_comfy_z_image,
    finish_gguf,
    in_fp8,
    in_one_file,
    published_listing,
    split_again,
    tensors_in,
    without_weights,
    write_gguf,
    write_hollow,
)

QUICK = {"provider": "cpu", "slim": False}
SMALL_PICTURE = {"seed": 1, "steps": 2, "width": 48, "height": 48}
LLAMA_CPP = {
    "embed_tokens": "token_embd",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn\.(\w_norm)": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    "^norm": "output_norm",
}


@pytest.mark.parametrize(
    ("scale_name", "options"),
    [
        ("scale_weight", {}),
        ("weight_scale", {}),
        ("weight_scale", {"by_row": True}),
        ("scale_weight", {"dtype": torch.float8_e5m2}),
        (None, {}),
    ],
)
def test_fp8_is_its_value_times_its_scale(z_image, scale_name, options):
    tensors = tensors_in(z_image / "transformer")
    stored, meant = in_fp8(as_comfy_z_image(tensors), scale_name, **options)
    layer = "layers.0.attention.qkv"
    stored |= {f"{layer}.{name}": torch.tensor(9.0) for name in ("input_scale", "scale_input")}
    stored[f"{layer}.comfy_quant"] = as_bytes(format="float8_e4m3fn")
    stored["scaled_fp8"] = torch.zeros(2).to(torch.float8_e4m3fn)
    stored["x_embedder.bias"] = stored["x_embedder.bias"].to(torch.float8_e4m3fn)
    meant["x_embedder.bias"] = stored["x_embedder.bias"].float()
    save_file({f"model.diffusion_model.{k}": v for k, v in stored.items()}, "z.safetensors")
    expected = split_again(tensors, meant)
    assert_reads(checked(z_image, "transformer", checkpoint="z.safetensors"), expected)
    assert_reads(checked("z.safetensors", "transformer", config=z_image), expected)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_quantised_z_image_file_draws_as_diffusers_does_with_its_values(z_image, suffix):
    tensors = tensors_in(z_image / "transformer")
    tuned = as_comfy_z_image({name: values.flip(0) for name, values in tensors.items()})
    if suffix == "gguf":
        meant = write_gguf("z.gguf", tuned)
    else:
        stored, meant = in_fp8(tuned, "scale_weight")
        save_file(stored, "z.safetensors")
    folder = export_model(f"z.{suffix}", config=z_image, precision="fp32", **QUICK)
    stock = oracle.load(z_image)
    stock.transformer.load_state_dict(split_again(tensors, meant))
    oracle.assert_matches(Pipeline(folder, provider="cpu").generate("a", **SMALL_PICTURE), stock)
    manifest = Manifest.read(folder)
    assert manifest.parts["text_encoder"].source == z_image.name
    ((part, (_, change)),) = manifest.validation.alterations.items()
    assert part == "transformer" and re.match("dequantised from (scaled fp8|GGUF's Q4_0)", change)


def test_a_folder_in_fp8_is_validated_with_its_scales(small):
    source, stock = without_weights(small("sd15"), "unet"), oracle.load(small("sd15"))
    stored, meant = in_fp8(stock.unet.state_dict(), "weight_scale")
    save_file(stored, source / "unet/diffusion_pytorch_model.safetensors")
    stock.unet.load_state_dict(meant)
    folder = export_model(source, "out", **QUICK)
    oracle.assert_matches(Pipeline(folder, provider="cpu").generate("a dog", seed=1), stock)
    assert Manifest.read(folder).validation.alterations == {"unet": ["dequantised from scaled fp8"]}


def test_a_whole_sdxl_in_gguf(small):
    source = small("deep-sdxl")
    meant = write_gguf("xl.gguf", in_one_file("sdxl", source))
    save_file(meant, "twin.safetensors")
    for part in ("text_encoder", "text_encoder_2", "unet", "vae_decoder"):
        twin = checked("twin.safetensors", part, config=source)
        expected = {name: twin.weights.read(name) for name in twin.shapes()}
        assert_reads(checked("xl.gguf", part, config=source), expected)


def test_a_text_encoder_under_llama_cpps_names(z_image):
    def renamed(name):
        for old, new in LLAMA_CPP.items():
            name = re.sub(old, new, name)
        return name

    source, tensors = without_weights(z_image, "text_encoder"), tensors_in(z_image / "text_encoder")
    names = {name: renamed(name.removeprefix("model.")) for name in tensors}
    stored = {names[name]: values for name, values in tensors.items()}
    meant = write_gguf(source / "text_encoder/Qwen3-4B-Q8_0.gguf", stored, ["Q8_0", "F16"])
    assert_reads(checked(source, "text_encoder"), {name: meant[names[name]] for name in names})


def test_a_quantised_vae(small):
    tensors = tensors_in(small("sd21") / "vae")
    stored, meant = in_fp8(tensors, "scale_weight")
    save_file(stored, "vae.safetensors")
    assert_reads(checked(small("sd15"), "vae_decoder", vae="vae.safetensors"), meant)
    meant = write_gguf("vae.gguf", tensors)
    assert_reads(checked(small("sd15"), "vae_encoder", vae="vae.gguf"), meant)


def test_the_published_fp8_keys_are_all_used(checkpoint_keys, model_configs):
    listing = checkpoint_keys / "quantized" / "z-image-turbo-fp8-scaled.part.txt"
    file = write_hollow(Path("z.safetensors"), *published_listing(listing))
    configs = Path(
        shutil.copytree(model_configs / "z-image-turbo", "z", copy_function=shutil.copyfile)
    )
    edit_json(configs / "transformer/config.json", n_layers=1, n_refiner_layers=1)  # as it lists
    assert (
        "dequantised from scaled fp8"
        in checked(file, "transformer", config=configs).weights.alterations()
    )


@linux_only
@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_dequantising_holds_one_tensor_at_a_time(suffix):
    def private_bytes():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    path, names = Path(f"large.{suffix}"), [f"{number}.weight" for number in range(64)]
    if suffix == "gguf":
        writer, kind = gguf.GGUFWriter(path, "test"), gguf.GGMLQuantizationType.Q4_0
        for name in names:
            writer.add_tensor(name, np.zeros((1024, 32 * 18), np.uint8), raw_dtype=kind)
        finish_gguf(writer)
    else:
        scales = {name.replace("weight", "weight_scale"): [] for name in names}
        write_hollow(
            path, dict.fromkeys(names, (1024, 1024)) | scales, dict.fromkeys(names, "F8_E4M3")
        )
    before = private_bytes()
    file = Checkpoint.open(path.name, [path])
    sizes = [(each.read().nbytes, private_bytes() - before) for each in file.tensors.values()]
    assert sum(size for size, _ in sizes) == 2**28
    assert max(grown for _, grown in sizes) < 2**26


BYTES, FP8 = (
    torch.zeros(16, 4, 3, 3, dtype=torch.uint8),
    torch.zeros(16, 4, 3, 3).to(torch.float8_e4m3fn),
)
INT8 = {"weight": BYTES.char(), "weight_scale": torch.ones(())}


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (
            {"weight": BYTES.char(), "comfy_quant": as_bytes(format="int8_tensorwise")},
            "int8_tensorwise",
        ),
        (
            {"comfy_quant": as_bytes(format="int8_tensorwise", convrot=True)},
            "int8_tensorwise and convrot",
        ),
        ({"weight": FP8, "comfy_quant": as_bytes(format="float8_e4m3fn", convrot=True)}, "convrot"),
        ({"weight": FP8, "comfy_quant": as_bytes(format="mxfp8")}, "mxfp8"),
        ({"comfy_quant": BYTES.flatten()}, "description is damaged"),
        ({"weight": BYTES, "weight_scale_2": torch.ones(())}, "nvfp4"),
        ({"weight.absmax": torch.ones(9), "weight.quant_state.bitsandbytes__nf4": BYTES}, "nf4"),
        ({"qweight": BYTES, "wscales": torch.ones(1)}, "SVDQuant"),
        ({"weight": FP8, "weight_scale_inv": torch.ones(1, 1)}, "a scale for each block"),
        ({"weight": FP8, "weight_scale": torch.ones(4, 4)}, "a scale for each block"),
        ({"weight": FP8, "weight_scale": BYTES}, "scales in uint8"),
        ({"weight": BYTES.char(), "weight_scale": torch.ones(())}, "int8 values"),
        ({"weight": BYTES.char()}, "int8 values"),
        (INT8 | {"comfy_quant": as_bytes(format="int8_tensorwise", smooth=1)}, "and smooth"),
        (
            INT8 | {"comfy_quant": as_bytes(format="int8_tensorwise", convrot=True)},
            "groups of",
        ),
        (INT8 | {"comfy_quant": as_bytes(format="convrot_w4a4")}, "convrot_w4a4"),
        (INT8 | {"comfy_quant": as_bytes(format="int8_tensorwise"), "weight": BYTES}, "as uint8"),
        ({"weight": FP8, "scale": torch.ones(())}, "an unknown method"),
    ],
)
def test_other_quantisations_are_refused_by_name(small, layer, name):
    source = without_weights(small("sd15"), "unet")
    file = source / "unet/diffusion_pytorch_model.safetensors"
    layer = {f"conv_in.{key}": values.clone() for key, values in layer.items()}
    save_file(tensors_in(small("sd15") / "unet") | layer, file)
    for model, options in ((source, {}), (small("sd15"), {"checkpoint": file})):
        with pytest.raises(ModelError, match=f"quantised with .*{name}.*can't be read"):
            checked(model, "unet", ignore_unexpected=True, **options)


def test_a_quantisation_that_a_header_or_a_config_states(small):
    stated = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
    save_file({"a.weight": BYTES}, "a.safetensors", stated)
    with pytest.raises(ModelError, match="quantised with nvfp4"):
        export_model("a.safetensors")
    source = without_weights(small("sd15"), "unet")
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(source / "unet/config.json", quantization_config=stated)
    with pytest.raises(ModelError, match="quantised with bitsandbytes nf4"):
        export_model(source, "out")


def test_gguf_files_that_cannot_be_read():
    writer = gguf.GGUFWriter("q8_k.gguf", "test")
    writer.add_tensor("a", np.zeros((1, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)
    finish_gguf(writer)
    finish_gguf(gguf.GGUFWriter("empty.gguf", "test"))
    write_gguf("whole.gguf", {"a": torch.ones(64, 64)})
    Path("cut.gguf").write_bytes(Path("whole.gguf").read_bytes()[:-999])
    faults = {
        "q8_k": "quantised with GGUF's Q8_K",
        "empty": "GGUF file with no",
        "cut": "file again",
    }
    for name, message in faults.items():
        with pytest.raises(ModelError, match=message):
            export_model(f"{name}.gguf")
