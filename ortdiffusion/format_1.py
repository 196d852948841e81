"""Export format 1: what it implies by a part's name, and which manifests it can hold."""

import dataclasses
from collections.abc import Container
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


def implied_fields(
    name: str, target: object, precision: object = None, files: Container[str] = ()
) -> dict[str, Any]:
    """Return the fields of `manifest.Part` that this name stands for: none, if it is unknown."""
    if name not in _ROLES:
        return {}
    is_z_image = name == "transformer"
    has_cpu_int8 = name in ("unet", "vae_decoder") or (is_z_image and target != "cuda")
    # A calibrated graph's unfused variant is in standard operators. Older exports have none.
    is_calibrated = precision == "int8" and not is_z_image
    others = ["openvino"] if is_calibrated and f"{name}/model.unfused.onnx" in files else []
    return {
        "role": _ROLES[name],
        "providers": {"int8": ["cpu", *others]} if has_cpu_int8 and target != "portable" else {},
        "is_convolutional": name == "unet" or _ROLES[name] == "vae",
        "has_attention_bias": is_z_image,
    }


def upgrade(content: dict[str, Any]) -> None:
    """Add those fields to a manifest's JSON. What is malformed is left for the parser to refuse."""
    parts, files = content.get("parts"), content.get("files")
    files = files if isinstance(files, dict) else {}
    for name, part in parts.items() if isinstance(parts, dict) else ():
        if isinstance(part, dict):
            part |= implied_fields(name, part.get("target"), part.get("precision"), files)


def can_hold(manifest: Any) -> bool:
    """Tell whether a reader of format 1, which ignores later keys, would draw the same pictures."""
    for name, part in manifest.parts.items():
        implied = implied_fields(name, part.target, part.precision, manifest.files)
        if not implied or part != dataclasses.replace(part, **implied):
            return False
    return not _uses_later_field(manifest)


def _uses_later_field(value: Any) -> bool:
    """Tell whether a field that is marked with a later format has anything but its default."""
    if isinstance(value, dict):
        return any(map(_uses_later_field, value.values()))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    given = [(each, v) for each in fields if (v := getattr(value, each.name)) != each.default]
    return any("format" in each.metadata or _uses_later_field(v) for each, v in given)
