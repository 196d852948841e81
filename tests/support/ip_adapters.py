"""Small IP-Adapters and their encoder, laid out as in h94/IP-Adapter, and diffusers with them."""

import math

import diffusers
import torch
from safetensors.torch import save_file

from tests.support import oracle
from tests.support.checkpoints import random_tensors
from tests.support.configs import SMALL
from tests.support.paths import DEMO_SOURCE, read_json, write_json

ENCODER = {
    "architectures": ["CLIPVisionModelWithProjection"],
    "model_type": "clip_vision_model",
    "hidden_act": "gelu",
    "hidden_size": 40,
    "image_size": 42,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "patch_size": 14,
    "projection_dim": 24,
}


def encoder_tensors(seed=7, **changes):
    tensors = random_tensors(ENCODER | changes, seed)
    positions = len(tensors["vision_model.embeddings.position_embedding.weight"])
    return tensors | {"vision_model.embeddings.position_ids": torch.arange(positions)[None]}


def write_encoder(folder, seed=7, **changes):
    write_json(folder / "config.json", ENCODER | changes)
    save_file(encoder_tensors(seed, **changes), folder / "model.safetensors", {"format": "pt"})
    return folder


def _resampler(features, width, hidden=48, inner=128):
    shapes = {"latents": (1, 16, hidden), "proj_in.weight": (hidden, features)}
    shapes |= {"proj_in.bias": (hidden,), "proj_out.weight": (width, hidden)}
    shapes |= dict.fromkeys(("proj_out.bias", "norm_out.weight", "norm_out.bias"), (width,))
    layer = {
        f"{n}.{p}": (hidden,) for n in ("0.norm1", "0.norm2", "1.0") for p in ("weight", "bias")
    }
    layer |= {"0.to_q.weight": (inner, hidden), "0.to_kv.weight": (2 * inner, hidden)}
    layer |= {"0.to_out.weight": (hidden, inner), "1.1.weight": (4 * hidden, hidden)}
    layer |= {"1.3.weight": (hidden, 4 * hidden)}
    return shapes | {f"layers.{n}.{name}": shape for n in range(4) for name, shape in layer.items()}


def tensors_for(unet, plus=False, seed=1, features=None):
    """`unet` is a config. The layers are numbered as the authors' code numbers them."""
    with torch.device("meta"):
        model = diffusers.UNet2DConditionModel.from_config(unet)
    width = model.config.cross_attention_dim
    features = features or ENCODER["hidden_size" if plus else "projection_dim"]
    plain = {"proj.weight": (4 * width, features), "proj.bias": (4 * width,)}
    plain |= {"norm.weight": (width,), "norm.bias": (width,)}
    projection = _resampler(features, width) if plus else plain
    shapes = {f"image_proj.{name}": shape for name, shape in projection.items()}
    for number, name in enumerate(model.attn_processors):
        if ".attn2." in name:
            shape = model.get_submodule(name.replace("processor", "to_k")).weight.shape
            shapes |= {f"ip_adapter.{number}.to_{kind}_ip.weight": shape for kind in "kv"}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        is_matrix = len(shape) > 1
        values = values / math.sqrt(shape[-1]) if is_matrix else values / 10 + ("weight" in name)
        tensors[name] = values.half()
    return tensors


def save(path, tensors):
    """A pickle has a state dict for each half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    else:
        halves = {"image_proj": {}, "ip_adapter": {}}
        for name, values in tensors.items():
            half, _, inside = name.partition(".")
            halves[half][inside] = values
        torch.save(halves, path)
    return path


def write(folder):
    """Adapters for three small models and for the demo, with their encoder."""
    write_encoder(folder / "image_encoder")
    for model in ("sd15", "deep-sd", "sdxl"):
        unet = SMALL[model][1]["unet"]
        save(folder / f"{model}.bin", tensors_for(unet))
        save(folder / f"{model}-plus.safetensors", tensors_for(unet, plus=True, seed=2))
    save(folder / "demo.bin", tensors_for(read_json(DEMO_SOURCE / "unet" / "config.json")))
    return folder


def pipeline(model, files, scales=1.0):
    pipeline = oracle.load(model)
    names = [file.name for file in files]
    pipeline.load_ip_adapter(str(files[0].parent), subfolder="", weight_name=names)
    pipeline.set_ip_adapter_scale(scales)
    return pipeline
