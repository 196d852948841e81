"""What export format 1 leaves unsaid. Its runtime told these things from a part's name."""

from typing import Any

_ROLES = {
    "text_encoder": "prompt",
    "text_encoder_2": "prompt",
    "unet": "step",
    "transformer": "step",
    "vae_decoder": "vae",
    "vae_encoder": "vae",
}
PARTS = tuple(_ROLES)


def implied_fields(name: str, target: object) -> dict[str, Any]:
    """Return the fields of `manifest.Part` that this name stands for: none, if it is unknown."""
    if name not in _ROLES:
        return {}
    is_z_image = name == "transformer"
    has_cpu_int8 = name in ("unet", "vae_decoder") or (is_z_image and target != "cuda")
    return {
        "role": _ROLES[name],
        "providers": {"int8": ["cpu"]} if has_cpu_int8 else {},
        "is_convolutional": name == "unet" or _ROLES[name] == "vae",
        "has_attention_bias": is_z_image,
    }


def upgrade(content: dict[str, Any]) -> None:
    """Add those fields to a manifest's JSON. What is malformed is left for the parser to refuse."""
    parts = content.get("parts")
    for name, part in parts.items() if isinstance(parts, dict) else ():
        if isinstance(part, dict):
            part |= implied_fields(name, part.get("target"))
