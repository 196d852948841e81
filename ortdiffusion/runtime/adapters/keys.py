"""The names that trainers give to a model's layers. They are compared with `_` in place of `.`."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

# How a LoRA's keys start, for each text encoder. Any other key is the denoiser's.
_ENCODER_PREFIXES = {
    "text_encoder_2": "lora_te2|text_encoder_2|text_encoders_clip_g",
    "text_encoder": "lora_te1?|text_encoder|text_encoders_clip_l",
}
# In an embedding's file, these keys name an encoder, or none. Any other key is itself the word.
EMBEDDING_KEYS = {"emb_params": None, "clip_l": "text_encoder", "clip_g": "text_encoder_2"}
_TENSORS = {
    "down": r"(?:lora_down|lora_A(?:\.\w+)?|lora\.down|lora_linear_layer\.down|down)\.weight",
    "up": r"(?:lora_up|lora_B(?:\.\w+)?|lora\.up|lora_linear_layer\.up|up)\.weight",
    "alpha": r"alpha",
}
_KEY = re.compile(rf"(?P<layer>.+?)\.(?:{'|'.join(f'(?P<{n}>{p})' for n, p in _TENSORS.items())})")
_MAX_KEY_LENGTH = 400
_PREFIX = re.compile(
    r"(?:base_model_model_)?(?:"
    + "|".join(f"(?P<{part}>{prefixes})_" for part, prefixes in _ENCODER_PREFIXES.items())
    + r"|(?:lora_unet|lora_transformer|lycoris|unet|transformer|(?:model_)?diffusion_model)_)?"
    r"(?:(?:transformer_)?text_model_|model_)?"
)
UNSUPPORTED_KINDS = {
    "DoRA": r"dora_scale|lora_magnitude_vector",
    "LoHa": r"\.hada_w1",
    "LoKr": r"\.lokr_w",
    "Tucker-decomposed LoCon": r"\.lora_mid\.",
    "LyCORIS file of another kind": r"\.(oft_blocks|oft_diag|on_input|a1\.weight|diff|diff_b)$",
}
_ORIGINAL_UNET = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_ORIGINAL_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_BLOCK = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


class Key(NamedTuple):
    part: str | None  # None for the denoiser
    layer: str
    tensor: str  # down, up or alpha


def parse_key(key: str) -> Key | None:
    match = _KEY.fullmatch(key) if len(key) <= _MAX_KEY_LENGTH else None
    if match is None or match.lastgroup is None:
        return None
    flat = match["layer"].replace(".", "_")
    prefix = _PREFIX.match(flat)
    assert prefix is not None
    return Key(prefix.lastgroup, flat[prefix.end() :], match.lastgroup)


def spellings(
    layers: Mapping[str, Collection[str]], text_encoders: Collection[str]
) -> dict[tuple[str | None, str], tuple[str, list[str]]]:
    """Map a key's part and layer to the model's part and layers. A fused layer has several."""
    return {
        (part if part in text_encoders else None, name.replace(".", "_")): (part, targets)
        for part, names in layers.items()
        for layer in names
        for name, targets in _spellings(layer, names)
    }


def _spellings(layer: str, layers: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    name = layer.removeprefix("text_model.")
    yield name, [layer]
    if original := original_name(layer, layers):
        yield original, [layer]
    # Attention processors, as diffusers saved them before PEFT.
    if match := re.fullmatch(r"(.+)\.(?:to_(q|k|v|out)(?:\.0)?|(q|k|v|out)_proj)", name):
        yield (
            f"{match[1]}.{'processor.' if match[2] else ''}to_{match[2] or match[3]}_lora",
            [layer],
        )
    # Z-Image as ComfyUI has it.
    if name.endswith(".attention.to_q"):
        yield f"{name[:-4]}qkv", [layer[:-1] + each for each in "qkv"]
    elif name.endswith(".attention.to_out.0"):
        yield name.replace("to_out.0", "out"), [layer]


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
