"""LoRA files with random factors, under the names that trainers give."""

import math
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.paths import read_json

KOHYA = {"unet": "lora_unet", "text_encoder": "lora_te", "text_encoder_2": "lora_te2"}
KOHYA["transformer"] = "lora_unet"
ATTENTION = r"attentions|self_attn|mlp|attention\.|feed_forward|adaLN"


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
