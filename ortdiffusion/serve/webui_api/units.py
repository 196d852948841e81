"""The ControlNet extension's units, as ControlNets and IP-Adapters."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import pydantic

from ortdiffusion import list_add_ons
from ortdiffusion.aliases import CANNY_THRESHOLDS
from ortdiffusion.errors import InputError, suggestion
from ortdiffusion.options import ADD_ON_FIELDS
from ortdiffusion.serve.webui_api.options import plain_name
from ortdiffusion.serve.webui_api.payloads import Neutral, Payload, is_empty
from ortdiffusion.serve.webui_api.pictures import CROP, PAD, STRETCH, as_data_url

MODULES = ("none", "canny", "invert", "ip-adapter-auto")
_MOST_UNITS = 16
_RESIZE_MODES: dict[object, int] = {
    **dict.fromkeys((0, "Just Resize"), STRETCH),
    **dict.fromkeys((1, "Crop and Resize", "Scale to Fit (Inner Fit)"), CROP),
    **dict.fromkeys((2, "Resize and Fill", "Envelope (Outer Fit)"), PAD),
}
_UNION_TYPES = {"hard edge": "canny", "normal map": "normal", "unknown": "none", "all": "none"}
_IMAGE_ENCODERS = ("ip-adapter", "ip_adapter", "clip-vit")  # how those modules' names start


class Unit(Payload):
    enabled: bool = True
    model: str = "None"
    module: str = "none"
    weight: float = 1
    image: str | dict[str, str | None] = ""
    input_image: str | dict[str, str | None] = ""  # the older name
    resize_mode: int | str = 1
    processor_res: int = -1
    pixel_perfect: bool = False
    threshold_a: float = pydantic.Field(-1, allow_inf_nan=False)
    threshold_b: float = pydantic.Field(-1, allow_inf_nan=False)
    guidance_start: float = 0
    guidance_end: float = 1
    union_control_type: str = "Unknown"

    NEUTRAL: ClassVar[Neutral] = {
        "control_mode": ("Balanced",),
        "hr_option": ("Both",),
        **dict.fromkeys(("guessmode", "guess_mode", "mask", "mask_image", "batch_images"), ()),
        **dict.fromkeys(("effective_region_mask", "advanced_weighting", "ipadapter_input"), ()),
    }
    NO_EFFECT: ClassVar[Collection[str]] = (
        *("low_vram", "lowvram", "save_detected_map", "is_ui", "input_mode", "output_dir"),
        *("loopback", "inpaint_crop_input_image", "pulid_mode"),
    )


class Preparation(NamedTuple):
    """What a control image still needs, once it is read and the size is known."""

    resize_mode: int
    inverts: bool
    resolution: int | None  # that its edges are to be found at


class Units(NamedTuple):
    options: dict[str, Any]  # for `Request`, with data: URLs for its pictures
    preparations: list[Preparation]
    warnings: list[str]


def read_scripts(scripts: Mapping[str, Mapping[str, Any]], start: str | None) -> Units:
    """Read `alwayson_scripts`. A unit without a picture takes `start`, that of img2img."""
    result = Units(defaultdict(list), [], [])
    for name, script in scripts.items():
        arguments = script.get("args") or []
        if not isinstance(arguments, list) or len(arguments) > 100:
            raise InputError(f"The script {name[:80]!r} needs a short list as its args. Give one.")
        if name.lower() != "controlnet":
            if arguments and not _is_off(arguments[0]):
                raise InputError(
                    f"The script {name[:80]!r} would change the picture, and this server has only "
                    "ControlNet. Turn it off."
                )
        elif len(used := [each for each in arguments if not _is_off(each)]) > _MOST_UNITS:
            raise InputError(f"There are over {_MOST_UNITS} ControlNet units. Use fewer.")
        else:
            for fields in used:
                if not isinstance(fields, dict):
                    raise InputError("Each of ControlNet's args must be an object. Send units.")
                _add(Unit.read(fields), start, result)
    return result


def _is_off(first: object) -> bool:
    return is_empty(first) or (isinstance(first, dict) and first.get("enabled") is False)


def _add(unit: Unit, start: str | None, result: Units) -> None:
    picture = unit.image or unit.input_image
    if isinstance(picture, dict):
        if picture.get("mask"):
            raise InputError("This server can't honour a ControlNet unit's mask. Leave it out.")
        picture = picture.get("image") or ""
    if unit.model == "None" and unit.module.lower() == "none" and not picture:
        return  # a slot that was left as it is
    name, kind = _add_on(unit.model)
    if not (picture := picture or start or ""):
        raise InputError(f"The ControlNet unit for {name} has no picture. Give it an image.")
    options, module = result.options, unit.module.lower().partition(" (")[0]
    result.warnings.extend(unit.warnings())
    if kind == ADD_ON_FIELDS["ip_adapter"]:
        _check_ip_adapter(unit, module)
        options["ip_adapter"].append((name, unit.weight))
        options["ip_image"].append(as_data_url(picture))
        return
    if module not in MODULES[:3]:
        raise InputError(
            f"This server lacks the ControlNet module {unit.module[:80]!r}. Prepare the picture "
            "yourself and set module to 'none', or use canny or invert."
        )
    if unit.resize_mode not in _RESIZE_MODES:
        raise InputError("A ControlNet unit's resize_mode must be 0, 1 or 2, or their names.")
    stated = zip((unit.threshold_a, unit.threshold_b), CANNY_THRESHOLDS, strict=True)
    low, high = (int(given) if given >= 1 else usual for given, usual in stated)
    canny = "canny" if (low, high) == CANNY_THRESHOLDS else f"canny:{low}:{high}"
    mode = unit.union_control_type.lower()
    options["controlnet"].append((name, unit.weight))
    options["control_image"].append(as_data_url(picture))
    options["control_prep"].append(canny if module == "canny" else "none")
    options["control_mode"].append(_UNION_TYPES.get(mode, mode))
    options["control_start"].append(unit.guidance_start)
    options["control_end"].append(unit.guidance_end)
    is_stated = module == "canny" and not unit.pixel_perfect and unit.processor_res > 0
    resolution = unit.processor_res if is_stated else None
    result.preparations.append(
        Preparation(_RESIZE_MODES[unit.resize_mode], module == "invert", resolution)
    )


def unit_models() -> dict[str, str]:
    """Return the kind of each add-on that a unit can name."""
    return {
        each.name: each.kind for each in list_add_ons() if each.kind != ADD_ON_FIELDS["upscaler"]
    }


def _add_on(title: str) -> tuple[str, str]:
    kinds = unit_models()
    if (name := title if title in kinds else plain_name(title)) not in kinds:
        raise InputError(
            f"This server has no ControlNet or IP-Adapter named {name[:80]!r}. "
            f"{suggestion(name[:80], kinds)}"
        )
    return name, kinds[name]


def _check_ip_adapter(unit: Unit, module: str) -> None:
    if module != "none" and (not module.startswith(_IMAGE_ENCODERS) or "face_id" in module):
        raise InputError(
            f"An IP-Adapter can't use the module {unit.module[:80]!r}. Set it to 'ip-adapter-auto'."
        )
    if (unit.guidance_start, unit.guidance_end) != (0, 1):
        raise InputError(
            "Here an IP-Adapter acts at every step. Set its unit's guidance_start to 0, and "
            "guidance_end to 1."
        )
