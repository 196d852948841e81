"""What other programs call a network's parameters: the original code, ComfyUI and llama.cpp."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import gguf

from ortdiffusion.export.sources.checkpoint import StoredTensor
from ortdiffusion.runtime.adapters.keys import Naming
from ortdiffusion.runtime.models.stable_diffusion import original_name


class Alias(NamedTuple):
    """A key under which a file may hold a parameter."""

    key: str
    # Takes the parameter out of the stored tensor, or returns None if the shape rules that out.
    convert: Callable[[StoredTensor], StoredTensor | None] | None = None


AliasesOf: TypeAlias = Callable[[str], list[Alias]]  # from the name in diffusers or transformers

_VAE = {
    "mid_block.resnets.0.": "mid.block_1.",
    "mid_block.resnets.1.": "mid.block_2.",
    "mid_block.attentions.0.": "mid.attn_1.",
    ".to_out.0.": ".proj_out.",
    ".to_": ".",
    ".group_norm.": ".norm.",
    ".down_blocks.": ".down.",
    ".resnets.": ".block.",
    "samplers.0.": "sample.",
    ".conv_shortcut.": ".nin_shortcut.",
    ".conv_norm_out.": ".norm_out.",
}
_OPEN_CLIP = {
    "text_model.": "",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "final_layer_norm.": "ln_final.",
    "encoder.layers.": "resblocks.",
    ".layer_norm": ".ln_",
    ".self_attn.": ".attn.",
    ".fc1.": ".c_fc.",
    ".fc2.": ".c_proj.",
}
_COMFY_Z_IMAGE = {
    "all_x_embedder.2-1.": "x_embedder.",
    "all_final_layer.2-1.": "final_layer.",
    ".to_out.0.": ".out.",
    ".norm_q.": ".q_norm.",
    ".norm_k.": ".k_norm.",
}


def from_naming(naming: Naming, skeleton: Any) -> AliasesOf:
    """Return the names that a family's LoRAs have too."""
    modules, aliases = dict(skeleton.named_modules()), defaultdict(list)
    for other, layers, is_swapped in naming.spellings(modules):
        outputs = [len(modules[layer].weight) for layer in layers]
        for index, layer in enumerate(layers):
            part = methodcaller("part", outputs, index) if layers[1:] else None
            convert = StoredTensor.swapped if is_swapped else part
            aliases[f"{layer}.weight"].append(Alias(f"{other}.weight", convert))
            aliases[f"{layer}.bias"].append(Alias(f"{other}.bias", convert))
            if modules[layer].weight.ndim == 1:  # a norm, whose weight has either name
                aliases[f"{layer}.weight"].append(Alias(f"{other}.scale", convert))
    return aliases.__getitem__


def original_unet(unet: Any, more: Mapping[str, str] | None = None) -> AliasesOf:
    """Return the names in Stability AI's code. `more` has those of layers that a UNet lacks."""
    layers = dict(unet.named_modules())

    def aliases_of(name: str) -> list[Alias]:
        layer, _, attribute = name.rpartition(".")
        original = (more or {}).get(layer) or original_name(layer, layers)
        return [Alias(f"{original}.{attribute}")] if original else []

    return aliases_of


def original_controlnet(model: Any) -> AliasesOf:
    hint = model.controlnet_cond_embedding
    convs = ["conv_in", *(f"blocks.{number}" for number in range(len(hint.blocks))), "conv_out"]
    names = {"controlnet_mid_block": "middle_block_out.0"}
    for number, conv in enumerate(convs):  # the activations between them are numbered too
        names[f"controlnet_cond_embedding.{conv}"] = f"input_hint_block.{2 * number}"
    for number in range(len(model.controlnet_down_blocks)):
        names[f"controlnet_down_blocks.{number}"] = f"zero_convs.{number}.0"
    return original_unet(model, names)


def original_vae(levels: int) -> AliasesOf:
    upwards = {f".up_blocks.{level}.": f".up.{levels - 1 - level}." for level in range(levels)}
    return lambda name: [Alias(replaced(name, _VAE | upwards))]


def open_clip(name: str) -> list[Alias]:
    if name == "text_projection.weight":
        return [Alias("text_projection", StoredTensor.transposed)]
    return [_fused_qkv(replaced(name, _OPEN_CLIP), r"([qkv])_proj\.", "in_proj_")]


def comfy_z_image(name: str) -> list[Alias]:
    return [_fused_qkv(replaced(name, _COMFY_Z_IMAGE), r"to_([qkv])\.", "qkv.")]


def llama_cpp(architecture: gguf.MODEL_ARCH, layers: int, prefix: str = "") -> AliasesOf:
    """Return llama.cpp's names. transformers' whole model has `prefix` before the network's."""
    known = gguf.get_tensor_name_map(architecture, layers)

    def aliases_of(name: str) -> list[Alias]:
        key = known.get_name(prefix + name, try_suffixes=(".weight", ".bias"))
        return [Alias(key)] if key else []

    return aliases_of


def replaced(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name


def _fused_qkv(name: str, pattern: str, fused: str) -> Alias:
    if match := re.search(pattern, name):
        return Alias(name.replace(match[0], fused), methodcaller("third", "qkv".index(match[1])))
    return Alias(name)
