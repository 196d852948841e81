"""Qwen-Image 2.1's layers as ComfyUI has them: diffusers' names, with two layers fused."""

from ortdiffusion.runtime.adapters.families.naming import Naming, from_table, in_blocks

_STACK = "transformer_blocks"
_FUSED = {"img_mlp.gate_up": "img_mlp.gate_layer img_mlp.proj"}

QWEN_IMAGE = Naming(
    title="Qwen-Image 2.1",
    mark=r"transformer_blocks_\d+_img_mlp_(gate_|proj$|out$)|txt_in_(in|out)_layer",
    spellings=from_table(in_blocks(_STACK, _STACK, _FUSED)),
)
# It isn't supported, but its LoRAs are easily taken for 2.1's.
OLDER_QWEN_IMAGE = Naming(
    title="a Qwen-Image before 2.1", mark=r"transformer_blocks_\d+_(img|txt)_(mlp_net|mod)_"
)
