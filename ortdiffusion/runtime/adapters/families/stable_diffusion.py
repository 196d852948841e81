"""A UNet's layers in Stability AI's code."""

import re
from collections.abc import Collection, Iterator

from ortdiffusion.runtime.adapters.families.naming import Naming, Spelling

_ORIGINAL_UNET = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_ORIGINAL_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_BLOCK = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


def original_name(layer: str, layers: Collection[str]) -> str | None:
    """Return a UNet layer's name in Stability AI's code, and so in a single-file checkpoint."""
    if (match := _IN_BLOCK.fullmatch(layer)) is None:
        return _ORIGINAL_UNET.get(layer)
    side, block, group, index, rest = match.groups()
    is_attention = group == "attentions"
    if group == "resnets":
        rest = _ORIGINAL_RESNET.get(rest, rest)
    if side is None:
        return f"middle_block.{2 * int(index) + is_attention}.{rest}"
    units = 1
    while f"up_blocks.0.resnets.{units}.conv1" in layers:
        units += 1
    first = int(block) * units
    if group == "downsamplers":
        return f"input_blocks.{first + units}.0.op"
    if group == "upsamplers":
        place = 1 + (f"up_blocks.{block}.attentions.0.proj_in" in layers)
        return f"output_blocks.{first + units - 1}.{place}.conv"
    number = first + int(index) + (side == "down")
    return f"{'input' if side == 'down' else 'output'}_blocks.{number}.{int(is_attention)}.{rest}"


def _spellings(layers: Collection[str]) -> Iterator[Spelling]:
    return (Spelling(name, [layer]) for layer in layers if (name := original_name(layer, layers)))


STABLE_DIFFUSION = Naming(
    title="Stable Diffusion",
    mark=r"(down|up|input|output)_blocks|mid(dle)?_block",
    spellings=_spellings,
    by_prompt_width={768: "SD 1.x", 1024: "SD 2", 2048: "SDXL", 1280: "SDXL's refiner"},
)
