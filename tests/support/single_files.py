"""Checkpoints in one file, under the original names."""

import json
import math
import re

import torch
from safetensors.torch import load_file

from tests.support.paths import read_json, read_shapes

UNET, VAE = "model.diffusion_model.", "first_stage_model."
CLIP_L = "conditioner.embedders.0.transformer.text_model."
LISTS = {
    "sd15": {UNET: "UNET-v1-SD", "cond_stage_model.transformer.text_model.": "CLIP-v1-SD"},
    "sd15-inpaint": {UNET: "UNET-v1-Inpainting", "cond_stage_model.transformer.": "CLIP-v1-SD"},
    "sd21": {UNET: "UNET-v2-SD", "cond_stage_model.model.": "CLIP-v2-SD"},
    "sdxl": {
        UNET: "UNET-XL-SD",
        CLIP_L: "CLIP-v1-SD",
        "conditioner.embedders.1.model.": "CLIP-XL-SD",
    },
    "sdxl-refiner": {UNET: "UNET-XL-Refiner", "conditioner.embedders.0.model.": "CLIP-XL-SD"},
}


def published_shapes(keys, name):
    return {
        prefix + key: shape
        for prefix, file in (LISTS[name] | {VAE: "VAE-v1-SD"}).items()
        for key, shape in read_shapes(keys / "shapes" / f"{file}.txt").items()
    }


def write_hollow(path, shapes):
    """A full-size file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def in_one_file(keys, family, folder):
    """A diffusers folder's tensors, renamed by the published map."""
    maps = read_json(keys / "keymaps" / f"stable_diffusion_{family}.json")
    owners = {"unet": "unet", "vae": "vae", "text_encoder_2": "te1"}
    owners["text_encoder"] = "te" if family == "sd1" else "te0"
    tensors = {
        f"{owners[path.parent.name]}_{name}": values
        for path in folder.glob("*/*.safetensors")
        for name, values in load_file(path).items()
    }
    renamed = {old: tensors[n] for old, n in maps["ldm_diffusers_keymap"].items() if n in tensors}
    for old, recipe in maps["ldm_diffusers_operator_map"].items():
        if recipe["cat"][0] in tensors:
            renamed[old] = torch.cat([tensors[name] for name in recipe["cat"]])
    for name, values in renamed.items():
        if re.search(r"attn_1\.(q|k|v|proj_out)\.weight", name):
            renamed[name] = values[..., None, None]
    if (projection := tensors.get("te1_text_projection.weight")) is not None:
        renamed = {name: v for name, v in renamed.items() if "text_projection" not in name}
        renamed["conditioner.embedders.1.model.text_projection"] = projection.T.contiguous()
    return renamed
