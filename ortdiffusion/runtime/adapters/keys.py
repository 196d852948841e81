"""The names that trainers give to a model's layers. They are compared with `_` in place of `.`."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

# How a LoRA's keys start, for each text encoder. Any other key is the denoiser's.
_ENCODER_PREFIXES = {
    "text_encoder_2": "(?:lora_)?te2|text_encoder_2|text_encoders_clip_g",
    "text_encoder": "(?:lora_)?te1?|text_encoder|text_encoders_(?:clip_[lh]|qwen3_4b)",
}
_DENOISER_PREFIXES = "lora_unet|lora_transformer|lycoris|unet|transformer|diffusion_model|pipe_dit"
# In an embedding's file, these keys name an encoder, or none. Any other key is itself the word.
EMBEDDING_KEYS = {"emb_params": None, "clip_l": "text_encoder", "clip_g": "text_encoder_2"}
# The web UI's names for a tag's numbers: the encoders' scale, the denoiser's, and the rank.
TAG_ARGUMENTS = ("te", "unet", "dyn")
BUNDLED = "bundle_emb."  # before the keys of an embedding in a LoRA's file
_ADAPTER = r"(?:\.(?!weight|bias)\w+)?"  # PEFT may leave its name for the adapter in the keys
_TENSORS = {
    "down": rf"(?:lora_down|lora_A{_ADAPTER}|lora\.down|lora_linear_layer\.down|down)\.weight",
    "up": rf"(?:lora_up|lora_B{_ADAPTER}|lora\.up|lora_linear_layer\.up|up)\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "mid": r"lora_mid\.weight",
    "magnitude": rf"lora_magnitude_vector{_ADAPTER}(?:\.weight)?|magnitude",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
    **{name: name for name in ("alpha", "scale", "dora_scale")},
    **{
        f"{kind}_{end}": f"{kind}_{end}{_ADAPTER}"
        for kind, own in (("hada", ["t1"]), ("lokr", ["w1", "w2"]))
        for end in ("w1_a", "w1_b", "w2_a", "w2_b", "t2", *own)
    },
}
_KEY = re.compile(rf"(?P<owner>.+?)\.(?:{'|'.join(f'(?P<{n}>{p})' for n, p in _TENSORS.items())})")
_MAX_KEY_LENGTH = 400
_PREFIX = re.compile(
    r"(?:module_|base_model_model_)*(?:"
    + "|".join(f"(?P<{part}>{prefixes})_" for part, prefixes in _ENCODER_PREFIXES.items())
    + rf"|(?:model_)?(?:{_DENOISER_PREFIXES})_+(?!blocks_))?"
    r"(?:(?:transformer_)?(?:text_)?model_)?"
)
_IN_ENCODER = re.compile(r"encoder_layers_|layers_\d+_(self_attn|mlp)_")
UNSUPPORTED_KINDS = {
    "an OFT": r"\.(oft_blocks|oft_diag|oft_R|boft_R)\b",
    "an IA3": r"\.(on_input|ia3_l)\b",
    "a GLoRA": r"\.a1\.weight$",
}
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
# Z-Image as ComfyUI has it, and without the number of its one output layer.
_OTHER_Z_IMAGE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\.attention\.to_out\.0$", ".attention.out"),
        (r"\.attention\.to_out\.0$", ".attention.to_out"),
        (r"\.attention\.norm_([qk])$", r".attention.\1_norm"),
        (r"^all_(x_embedder|final_layer)\.2-1", r"\1"),
        (r"^(all_\w+)\.2-1", r"\1.2_1"),
    )
]
_IN_BLOCK = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


class Key(NamedTuple):
    part: str | None  # None for the denoiser
    layer: str
    tensor: str  # one of `_TENSORS`
    owner: str  # the key without its tensor's name


class Target(NamedTuple):
    part: str
    layers: list[str]  # a fused layer has several
    is_own_name: bool


def parse_key(key: str, encoder: str | None = None) -> Key | None:
    """Split a key. `encoder` takes a text encoder's keys that don't say which one they are for."""
    match = _KEY.fullmatch(key) if len(key) <= _MAX_KEY_LENGTH else None
    if match is None or match.lastgroup is None:
        return None
    flat = match["owner"].replace("_orig_mod.", "").replace(".", "_")  # as torch.compile leaves it
    prefix = _PREFIX.match(flat)
    assert prefix is not None
    layer = flat[prefix.end() :]
    part = prefix.lastgroup or (encoder if _IN_ENCODER.match(layer) else None)
    return Key(part, layer, match.lastgroup, match["owner"])


def scales_of(key: str) -> set[str]:
    """Return the keys that may hold the scale of an fp8 tensor."""
    return {f"{key}_scale", f"{key.removesuffix('.weight')}.scale_weight"}


def spellings(
    layers: Mapping[str, Collection[str]], text_encoders: Collection[str]
) -> dict[tuple[str | None, str], Target]:
    """Map a key's part and layer to the model's."""
    return {
        (part if part in text_encoders else None, name.replace(".", "_")): Target(
            part, targets, is_own_name=place == 0
        )
        for part, names in layers.items()
        for layer in names
        for place, (name, targets) in enumerate(_spellings(layer, names))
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
    if name.endswith(".attention.to_q"):
        for fused in ("qkv", "to_qkv"):
            yield name.removesuffix("to_q") + fused, [layer[:-1] + each for each in "qkv"]
    for pattern, replacement in _OTHER_Z_IMAGE:
        if pattern.search(name):
            yield pattern.sub(replacement, name), [layer]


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
