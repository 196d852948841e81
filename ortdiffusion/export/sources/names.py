"""What other programs call a network's parameters: the original code, ComfyUI and llama.cpp."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import gguf

from ortdiffusion.export.sources.checkpoint import StoredTensor
from ortdiffusion.runtime.adapters.keys import Naming


class Alias(NamedTuple):
    key: str
    # Takes the parameter out of the stored tensor, or returns None if the shape rules that out.
    convert: Callable[[StoredTensor], StoredTensor | None] | None = None


AliasesOf: TypeAlias = Callable[[str], list[Alias]]  # from the name in diffusers or transformers

_UNET_ENDS = {
    "add_embedding.linear_1.": "label_emb.0.0.",
    "add_embedding.linear_2.": "label_emb.0.2.",
    "conv_in.": "input_blocks.0.0.",
    "conv_norm_out.": "out.0.",
    "conv_out.": "out.2.",
    "mid_block.attentions.0.": "middle_block.1.",
    "mid_block.resnets.0.": "middle_block.0.",
    "mid_block.resnets.1.": "middle_block.2.",
    "time_embedding.cond_proj.": "time_embed.cond_proj.",
    "time_embedding.linear_1.": "time_embed.0.",
    "time_embedding.linear_2.": "time_embed.2.",
}
_UNET_RESNET = {
    ".norm1.": ".in_layers.0.",
    ".conv1.": ".in_layers.2.",
    ".time_emb_proj.": ".emb_layers.1.",
    ".norm2.": ".out_layers.0.",
    ".conv2.": ".out_layers.3.",
    ".conv_shortcut.": ".skip_connection.",
}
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


def original_unet(unet: Any) -> AliasesOf:
    return _by_prefix(_UNET_ENDS | dict(_numbered_blocks(unet)))


def original_controlnet(model: Any) -> AliasesOf:
    hint = model.controlnet_cond_embedding
    convs = ["conv_in", *(f"blocks.{number}" for number in range(len(hint.blocks))), "conv_out"]
    starts = {"controlnet_mid_block.": "middle_block_out.0."}
    for number, conv in enumerate(convs):  # the activations between them are numbered too
        starts[f"controlnet_cond_embedding.{conv}."] = f"input_hint_block.{2 * number}."
    for number in range(len(model.controlnet_down_blocks)):
        starts[f"controlnet_down_blocks.{number}."] = f"zero_convs.{number}.0."
    return _by_prefix(_UNET_ENDS | dict(_numbered_blocks(model)) | starts)


def _by_prefix(starts: Mapping[str, str]) -> AliasesOf:
    def aliases_of(name: str) -> list[Alias]:
        inner = replaced(name, _UNET_RESNET) if ".resnets." in name else name
        found = ((old, new) for old, new in starts.items() if name.startswith(old))
        return [Alias(new + inner.removeprefix(old)) for old, new in found]

    return aliases_of


def _numbered_blocks(unet: Any) -> Iterator[tuple[str, str]]:
    """Yield each block's two prefixes. The original numbers them straight through on each side."""
    for side, original, first in (("down", "input", 1), ("up", "output", 0)):
        places = (f"{original}_blocks.{number}" for number in itertools.count(first))
        for index, block in enumerate(getattr(unet, f"{side}_blocks", ())):
            start = f"{side}_blocks.{index}"
            for layer in range(len(block.resnets)):
                place = next(places)
                yield f"{start}.resnets.{layer}.", f"{place}.0."
                yield f"{start}.attentions.{layer}.", f"{place}.1."
            if side == "up":
                yield f"{start}.upsamplers.0.", f"{place}.{1 + hasattr(block, 'attentions')}."
            else:
                yield f"{start}.downsamplers.0.conv.", f"{next(places)}.0.op."


def original_vae(levels: int) -> AliasesOf:
    upwards = {f".up_blocks.{level}.": f".up.{levels - 1 - level}." for level in range(levels)}
    return lambda name: [Alias(replaced(name, _VAE | upwards))]


def open_clip(name: str) -> list[Alias]:
    if name == "text_projection.weight":
        return [Alias("text_projection", StoredTensor.transposed)]
    return [fused_qkv(replaced(name, _OPEN_CLIP), r"([qkv])_proj\.", "in_proj_")]


def comfy_z_image(name: str) -> list[Alias]:
    return [fused_qkv(replaced(name, _COMFY_Z_IMAGE), r"to_([qkv])\.", "qkv.")]


def llama_cpp(architecture: gguf.MODEL_ARCH, layers: int, prefix: str = "") -> AliasesOf:
    """`prefix` is what transformers' whole model puts before the network's own names."""
    known = gguf.get_tensor_name_map(architecture, layers)

    def aliases_of(name: str) -> list[Alias]:
        key = known.get_name(prefix + name, try_suffixes=(".weight", ".bias"))
        return [Alias(key)] if key else []

    return aliases_of


def fused_qkv(name: str, pattern: str, fused: str) -> Alias:
    if match := re.search(pattern, name):
        return Alias(name.replace(match[0], fused), methodcaller("third", "qkv".index(match[1])))
    return Alias(name)


def replaced(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name
