"""LoRAs for FLUX.1, in each trainer's style."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from ortdiffusion.export.networks.weights import NetworkWeights
from ortdiffusion.runtime.adapters import lora
from tests.support import flux, oracle
from tests.support.single_files import as_black_forest, tensors_in
from tests.support.trainers import (
    assert_merges,
    assert_wrapped_in_both_namings,
    read_for,
    train,
    write_published_lora,
)

REQUEST = {"seed": 1, "steps": 2, "width": 48, "height": 32}


@pytest.fixture(scope="module")
def source(small):
    return small(flux.write)


@pytest.fixture(scope="module")
def tensors(source):
    return tensors_in(source / "transformer")


@pytest.fixture(scope="module")
def pipe(source, exported):
    with Pipeline(exported(source, precision="fp32", slim=False), provider="cpu") as pipeline:
        yield pipeline


def flat(prefix):
    """The style of Kohya's trainer, for another network."""
    return lambda name: f"{prefix}_{name.replace('.', '_')}", "lora_down", "lora_up", 2


def xlabs(layer):
    if match := re.fullmatch(r"(double_blocks\.\d+)\.(img|txt)_attn\.(qkv|proj)", layer):
        return f"{match[1]}.processor.{match[3]}_lora{1 if match[2] == 'img' else 2}"
    return None


@pytest.mark.parametrize(
    ("listing", "counts"),
    [
        ("kohya", [494]),
        ("kohya-clip", [72, 494]),
        ("diffusers", [494]),
        ("peft", [381]),
        ("ai-toolkit", [418]),
        ("hyper-sd", [504]),
        ("onetrainer-dora", [72, 168, 266]),
    ],
)
def test_published_keys_all_fit(checkpoint_keys, model_configs, monkeypatch, listing, counts):
    # A DoRA's lengths would take every weight of the model. Small models test them.
    monkeypatch.setattr(lora, "magnitude_gains", lambda weight, term, gains, on_inputs: gains)
    monkeypatch.setattr(NetworkWeights, "read", lambda weights, name: np.zeros(1))
    file = write_published_lora(checkpoint_keys / "loras" / f"flux-{listing}.txt")
    read = read_for(model_configs / "flux-dev", file)
    assert [len(layers) for _, layers in sorted(read.changes.items())] == counts
    assert ["is PEFT's" in each for each in read.warnings] == [True] * (listing == "peft")
    with pytest.raises(InputError, match=r"made for FLUX\.1"):
        read_for(model_configs / "flux2-klein", file)


@pytest.mark.parametrize(
    ("listing", "message"),
    [("flux2-klein-4b-kohya.part", r"made for FLUX\.2"), ("sd35-medium-kohya", "another family")],
)
def test_published_keys_of_other_families(checkpoint_keys, model_configs, listing, message):
    file = write_published_lora(checkpoint_keys / "loras" / f"{listing}.txt")
    with pytest.raises(InputError, match=message):
        read_for(model_configs / "flux-dev", file)


@pytest.mark.parametrize(
    ("style", "kind", "rename"),
    [
        ("kohya", "lora", as_black_forest),
        ("kohya", "lokr", as_black_forest),
        ("kohya", "inputs", as_black_forest),
        ("kohya", "outputs", as_black_forest),
        ("ai-toolkit", "lora", as_black_forest),
        ("diffusers", "lora", dict),
        ("peft", "lora", dict),
        ("onetrainer", "inputs", dict),
    ],
)
def test_each_style_is_merged_as_by_hand(source, tensors, style, kind, rename):
    assert_merges(source, *train(tensors, style, kind, rename))


@pytest.mark.parametrize("prefix", ["lora_te2", "lora_te3", "text_encoders.t5xxl.transformer"])
def test_each_name_for_t5(source, prefix):
    name_of, *rest = flat(prefix)
    style = (lambda name: "relative" not in name and ".block." in name and name_of(name), *rest)
    assert_merges(source, *train(tensors_in(source / "text_encoder_2"), style), "text_encoder_2")


@pytest.mark.parametrize("kind", ["lokr", "outputs"])
def test_fused_and_swapped_layers_at_run_time(source, tensors, pipe, kind):
    file, merged = train(tensors, "kohya", kind, as_black_forest)
    save_file(file, "a.safetensors")
    stock = flux.load(source)
    stock.transformer.load_state_dict(merged)
    result = pipe.generate("a dog", lora="a.safetensors", **REQUEST)
    oracle.assert_matches(result, stock, flux.call(stock, result.request))


def test_onetrainers_dora_of_every_network_at_run_time(source, pipe):
    stock, file = flux.load(source), {}
    prefixes = {
        "text_encoder": "te1_text_model",
        "text_encoder_2": "te2",
        "transformer": "transformer",
    }
    for part, prefix in prefixes.items():
        module, (name_of, *rest) = getattr(stock, part), flat(f"lora_{prefix}")
        linear = {n for n, each in module.named_modules() if isinstance(each, torch.nn.Linear)}
        style = ({name: name_of(name) for name in linear}.get, *rest)
        own, merged = train(module.state_dict(), style, "inputs")
        module.load_state_dict(merged)
        file |= own
    save_file(file, "a.safetensors")
    result = pipe.generate("a dog", lora="a.safetensors", **REQUEST)
    oracle.assert_matches(result, stock, flux.call(stock, result.request))


@pytest.mark.parametrize("trainer", ["xlabs", "split qkv"])
def test_styles_that_diffusers_reads_too(source, tensors, pipe, trainer):
    if trainer == "xlabs":
        file, _ = train(tensors, (xlabs, "down", "up", None), rename=as_black_forest)
        for name, (outputs, inputs) in {"qkv": (288, 96), "proj": (96, 480)}.items():
            start = f"single_blocks.1.processor.{name}_lora"
            file[f"{start}.down.weight"] = torch.full((3, inputs), 0.1).triu(40)
            file[f"{start}.up.weight"] = torch.linspace(-0.1, 0.1, 3 * outputs).view(-1, 3)
    else:  # Kohya's trainer saves the three as one, with zeros between them
        file, _ = train(tensors, "kohya", rename=as_black_forest)
        file = {name: values for name, values in file.items() if "_attn_" in name}
        for name in [name for name in file if name.endswith("qkv.lora_up.weight")]:
            file[name] = file[name] * torch.eye(3).repeat_interleave(96, 0)
    save_file(file, "a.safetensors")
    stock = flux.load(source)
    stock.load_lora_weights(Path("a.safetensors"))
    result = pipe.generate("a dog", lora="a.safetensors", **REQUEST)
    oracle.assert_matches(result, stock, flux.call(stock, result.request))


def test_a_control_lora_is_refused(source, tensors):
    file, _ = train(tensors, ("{}".format, "lora_A", "lora_B", None), rename=as_black_forest)
    save_file(file | {"single_blocks.0.norm.key_norm.scale": torch.ones(32)}, "a.safetensors")
    with pytest.raises(InputError, match="is a control LoRA"):
        read_for(source, "a.safetensors")


def test_random_wrappers_give_the_same_pixels(source, tensors, exported, caplog):
    folder = exported(source, precision="fp32", slim=False)
    assert_wrapped_in_both_namings(folder, tensors, as_black_forest, caplog)


@pytest.mark.parametrize(
    ("layer", "like"),
    [
        ("single_transformer_blocks.9.norm_out.linear", "norm_out.linear"),
        ("audio_proj_out", "proj_out"),
        ("adapter.x_embedder", "x_embedder"),
    ],
)
def test_a_layer_that_the_model_lacks_is_not_taken_for_a_shorter_name(source, tensors, layer, like):
    file, _ = train(tensors, "diffusers")
    file = {key.replace(f"transformer.{like}.", f"transformer.{layer}."): file[key] for key in file}
    save_file(file, "a.safetensors")
    read = read_for(source, "a.safetensors")
    assert like not in read.changes["transformer"] and "in part: 2 of its" in read.warnings[0]


def test_fused_factors_keep_the_rank_that_the_header_states(source):
    name = "diffusion_model.double_blocks.0.img_attn.qkv"
    pair = {"lora_A": torch.ones(12, 96), "lora_B": torch.ones(288, 12)}
    file = {f"{name}.{end}.weight": each for end, each in pair.items()}
    save_file(file, "a.safetensors", {"transformer.lora_alpha": "8", "transformer.r": "4"})
    changes = read_for(source, "a.safetensors").changes["transformer"].values()
    assert [set(each.terms[0].dense().flat) for each in changes] == [{24}] * 3
