"""LoRAs under a single file's names, and a model's weights with one merged in by hand."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ortdiffusion import Pipeline
from ortdiffusion.runtime.adapters.lora import read_lora
from ortdiffusion.runtime.models import NAMINGS
from tests.support.loras import assert_wrappers_change_nothing, random_factors, write_peft
from tests.support.reading import contents_of
from tests.support.single_files import in_every_block, published_listing, split_again

# How each trainer names a layer, its two factors, and the alpha that it stores.
STYLES = {
    "kohya": (lambda n: f"lora_unet_{n.replace('.', '_')}", "lora_down", "lora_up", 1.5),
    "ai-toolkit": ("diffusion_model.{}".format, "lora_A", "lora_B", None),
    "diffusers": ("transformer.{}".format, "lora_A", "lora_B", None),
    "peft": ("base_model.model.{}".format, "lora_A", "lora_B", None),
    "onetrainer": (lambda n: f"lora_transformer_{n.replace('.', '_')}", "lora_down", "lora_up", 2),
    "simpletuner": (lambda n: f"lycoris_{n.replace('.', '_')}", "lora_down", "lora_up", 1),
}
RANK = 3


def train(tensors, style, kind="lora", rename=dict):
    """Return a LoRA for every linear layer of `rename(tensors)`, and `tensors` with it merged in.

    `style` is one of `STYLES` or a row like theirs, whose function may pass over a layer with None.
    `kind` is "lora", "lokr", or a DoRA for "inputs" or for "outputs".
    """
    name_of, down_name, up_name, alpha = STYLES.get(style, style)
    generator, lora, merged = torch.Generator().manual_seed(0), {}, rename(tensors)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    for key, weight in merged.items():
        layer = key.removesuffix(".weight")
        if weight.ndim != 2 or not (name := name_of(layer)):
            continue
        outputs, inputs = weight.shape
        if kind == "lokr":  # whose blocks of rows end inside the parts of a fused layer
            left = random(8, 4) / 6
            right = random(outputs // 8, inputs // 4) / math.sqrt(inputs)
            own, weight = {"lokr_w1": left, "lokr_w2": right}, weight + torch.kron(left, right)
        else:
            down, up = random(RANK, inputs) / math.sqrt(inputs), random(outputs, RANK) / 10
            own = {f"{down_name}.weight": down, f"{up_name}.weight": up}
            weight = weight + (alpha or RANK) / RANK * up @ down
        if kind in ("inputs", "outputs"):
            lengths = weight.norm(dim=int(kind == "outputs"), keepdim=True)
            own["dora_scale"] = lengths * (1 + random(*lengths.shape) / 10)
            weight = weight * own["dora_scale"] / lengths
        if kind == "outputs" and f"{layer}.bias" in merged:
            own["diff_b"] = random(outputs) / 10
            merged[f"{layer}.bias"] = merged[f"{layer}.bias"] + own["diff_b"]
        own |= {"alpha": torch.tensor(float(alpha))} if alpha else {}
        lora |= {f"{name}.{end}": values for end, values in own.items()}
        merged[key] = weight
    return lora, split_again(tensors, merged, rename)


def write_published_lora(listing, blocks=None, rank=1):
    """A file with a list's names and shapes, but for a rank that keeps it small."""
    tensors = {}
    for name, shape in in_every_block(published_listing(listing)[0], blocks or {}).items():
        if name.endswith(("lora_A.weight", "lora_down.weight")):
            shape = [rank, shape[1]]
        elif name.endswith(("lora_B.weight", "lora_up.weight")):
            shape = [shape[0], rank]
        tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
    save_file(tensors, "published.safetensors")
    return Path("published.safetensors")


def read_for(source, path):
    networks = {part: n for part, n in contents_of(source).networks.items() if n.takes_adapters}
    encoders = [part for part, network in networks.items() if network.role == "prompt"]
    return read_lora(
        str(path), {part: n.weights for part, n in networks.items()}, encoders, NAMINGS
    )


def assert_merges(source, lora, merged, part="transformer"):
    save_file(lora, "lora.safetensors")
    read = read_for(source, "lora.safetensors")
    assert not [each for each in read.warnings if "PEFT's" not in each]
    network = contents_of(source).networks[part]
    network.weights.lora = read.changes[part]
    for name in network.shapes():
        (key,) = {*network.stored_names(name)} & merged.keys()
        np.testing.assert_allclose(network.weights.read(name), merged[key], atol=2e-6, rtol=1e-5)


def assert_wrapped_in_both_namings(folder, tensors, rename, caplog):
    """A LoRA of every network, whose transformer has diffusers' names and then `rename`'s."""
    encoders = load_file(write_peft("a.safetensors", random_factors(folder, "^text_encoder")))
    with Pipeline(folder, provider="cpu") as pipe:
        for naming in (dict, rename):
            save_file(train(tensors, "diffusers", rename=naming)[0] | encoders, "a.safetensors")
            assert_wrappers_change_nothing(pipe, "a.safetensors", caplog, turns=2)
