"""The ControlNets, IP-Adapters and upscalers that a request names, and their settings."""

import os
import re
from numbers import Real
from typing import Any, TypeAlias

from ortdiffusion.aliases import CANNY_THRESHOLDS, RESIZERS
from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.runtime.adapters.choices import File, scaled_choices

# Text may end in `:SCALE`. A scale of None is the add-on's own.
AddOnChoice: TypeAlias = File | tuple[File, float | None]

MAX_ADD_ONS = 8  # of one kind
NONE = "none"  # holds the place of a ControlNet that needs no mode or preparation
PREPARATIONS = ("canny", NONE)
# The modes of a union ControlNet, in its own order. It takes one signal for some pairs of names.
MODES = ("pose", "depth", "soft-edge", "canny", "normal", "segment", "tile", "repaint")
_MODE_ALIASES = {
    **dict.fromkeys(("openpose",), "pose"),
    **dict.fromkeys(("softedge", "hed", "pidi", "scribble", "ted"), "soft-edge"),
    **dict.fromkeys(("line-art", "lineart", "anime-lineart", "mlsd"), "canny"),
    **dict.fromkeys(("segmentation", "seg"), "segment"),
    **dict.fromkeys(("inpaint",), "repaint"),
}


def controlnet_choices(given: Any) -> tuple[tuple[str, float | None], ...]:
    return scaled_choices(given, "ControlNet", None, MAX_ADD_ONS)


def ip_adapter_choices(given: Any) -> tuple[tuple[str, float | None], ...]:
    return scaled_choices(given, "IP-Adapter", None, MAX_ADD_ONS)


def upscaler_choice(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"The upscaler must be a model, or {' or '.join(RESIZERS)}. Give one.")
    name = os.fspath(given)
    return name.lower() if isinstance(given, str) and name.lower() in RESIZERS else name


def control_modes(name: str, given: Any) -> tuple[str, ...]:
    words = (_word(each) for each in _each(name, given))
    modes = tuple(_MODE_ALIASES.get(word, word) for word in words)
    for mode in modes:
        check_choice("control mode", mode, (*MODES, NONE))
    return modes


def control_preparations(name: str, given: Any) -> tuple[str, ...]:
    preparations = tuple(map(_word, _each(name, given)))
    for preparation in preparations:
        check_choice("control preparation", preparation.partition(":")[0], PREPARATIONS)
        canny_thresholds(preparation)
    return preparations


def canny_thresholds(preparation: str | None) -> tuple[int, int] | None:
    """Return the low and the high one, or None if the picture is taken as it is."""
    if preparation in (None, NONE):
        return None
    if not (stated := re.fullmatch(r"canny(?::([0-9]{1,4}):([0-9]{1,4}))?", preparation)):
        raise InputError(
            f"Can't read the control preparation {preparation!r}. Write canny, or give its two "
            "thresholds as in canny:100:200."
        )
    return (int(stated[1]), int(stated[2])) if stated[1] else CANNY_THRESHOLDS


def shares(name: str, given: Any) -> tuple[float, ...]:
    values = _each(name, given)
    for value in values:
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return tuple(map(float, values))


def _each(name: str, given: Any) -> tuple[Any, ...]:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if len(values) > MAX_ADD_ONS:
        raise InputError(f"{name} has {len(values)} values. Give at most {MAX_ADD_ONS}.")
    return values


def _word(given: Any) -> str:
    return NONE if given is None else "-".join(str(given)[:40].lower().replace("_", " ").split())
