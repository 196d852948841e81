"""Random adapters for the attention and feed-forward layers of an export's denoiser."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_LAYERS = r"(attn\d?|ff\w*)\."


def write_adapter(export: Path, part: str, kind: str, rank: int, path: Path) -> None:
    """Write a "lora", a "dora" or a "loha"."""
    rng, tensors = np.random.default_rng(rank), {}
    for layer, shape in json.loads((export / part / "layers.json").read_bytes()).items():
        if not (re.search(_LAYERS, layer) and len(shape) == 2):
            continue
        down, up = (rank, shape[1]), (shape[0], rank)
        shapes = {"lora_A.weight": down, "lora_B.weight": up}
        if kind == "loha":
            shapes = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down}
        for name, own in shapes.items():
            tensors[f"{part}.{layer}.{name}"] = (rng.standard_normal(own) / 100).astype(np.float16)
        if kind == "dora":
            tensors[f"{part}.{layer}.lora_magnitude_vector"] = np.ones(shape[0], np.float16)
    save_file(tensors, path)
