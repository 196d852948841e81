"""LoRA files with random factors, under the names that trainers give."""

import math
import random
import re
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.paths import read_json

KOHYA = {"unet": "lora_unet", "text_encoder": "lora_te", "text_encoder_2": "lora_te2"}
KOHYA["transformer"] = "lora_unet"
ATTENTION = r"attentions|self_attn|mlp|attention\.|feed_forward|adaLN"
WRAPPERS = ("base_model", "model", "module", "_orig_mod", "lora", "lycoris", "ema", "net_g", "0")
NETWORKS = {
    "text_encoder": ["text_encoder", "te", "te1"],
    "text_encoder_2": ["text_encoder_2", "te2"],
    "unet": ["unet", "diffusion_model", ""],
    "transformer": ["transformer", "unet", "dit", ""],
}


def random_factors(export, pattern=".", seed=0, rank=3):
    """By part and layer, shaped as torch has them."""
    rng, factors = np.random.default_rng(seed), {}
    for path in sorted(Path(export).glob("*/layers.json")):
        for layer, (outputs, *inputs) in read_json(path).items():
            if re.search(pattern, f"{path.parent.name}.{layer}"):
                down = rng.standard_normal((rank, *inputs)) / math.sqrt(math.prod(inputs))
                up = rng.standard_normal((outputs, rank, *[1] * (len(inputs) - 1))) / 10
                factors[path.parent.name, layer] = down.astype(np.float32), up.astype(np.float32)
    return factors


def write_peft(path, factors, metadata=None):
    tensors = {}
    for (part, layer), (down, up) in factors.items():
        tensors |= {f"{part}.{layer}.lora_A.weight": down, f"{part}.{layer}.lora_B.weight": up}
    save_file(tensors, path, metadata)
    return Path(path)


def write_kohya(path, factors, alpha=1.5):
    prefixes, tensors = dict(KOHYA), {}
    if any(part == "text_encoder_2" for part, _ in factors):
        prefixes["text_encoder"] = "lora_te1"
    for (part, layer), (down, up) in factors.items():
        if layer.startswith("encoder."):
            layer = f"text_model.{layer}"
        name = f"{prefixes[part]}_{layer.replace('.', '_')}"
        tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        tensors[f"{name}.alpha"] = np.array(alpha, np.float32)
    save_file(tensors, path)
    return Path(path)


def merge_into(pipeline, factors, gain=1.0):
    """The definition of a LoRA, on a stock pipeline's weights."""
    import torch

    for (part, layer), (down, up) in factors.items():
        weight = getattr(pipeline, part).get_submodule(layer).weight
        change = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
        weight.data = weight.data + gain * torch.from_numpy(change).reshape(weight.shape)
    return pipeline


def wrapped(tensors, rng):
    """Return `write_peft`'s tensors with a random wrapper for each network, in a random style."""
    starts, renamed = {}, {}
    mark, adapter = rng.choice("._"), rng.choice(["", ".default", ".my-style_2"])
    for part, names in NETWORKS.items():
        words = rng.choices(WRAPPERS, k=rng.randint(0, 3))
        words += ["".join(rng.choices(string.ascii_letters, k=7)), rng.choice(names)]
        starts[part] = mark.join(filter(None, rng.sample(words, len(words))))
    for key, values in tensors.items():
        part, layer, factor = re.fullmatch(r"(\w+)\.(.+)\.(lora_[AB])\.weight", key).groups()
        renamed[f"{starts[part]}{mark}{layer.replace('.', mark)}.{factor}{adapter}.weight"] = values
    return renamed


def assert_wrappers_change_nothing(pipe, file, caplog, turns=4):
    """`file` has `write_peft`'s keys. Each family's test draws other wrappers, by its own seed."""
    tensors, request = load_file(file), {"seed": 1, "steps": 1, "width": 32, "height": 32}
    expected, rng = pipe.generate("a dog", lora=file, **request), random.Random(len(tensors))
    caplog.clear()
    for turn in range(turns):
        save_file(renamed := wrapped(tensors, rng), name := f"wrapped-{turn}.safetensors")
        result = pipe.generate("a dog", lora=name, **request)
        assert result.image == expected.image, next(iter(renamed))
        assert np.array_equal(result.latents, expected.latents)
    assert "only in part" not in caplog.text
    assert pipe.generate("a dog", lora=(file, 0.5), **request).image != expected.image
