"""The web UI's settings: translated from their fields, and read and written as its text.

That text, `parameters`, has the prompt, the negative prompt, and a line of settings.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.files import file_name
from ortdiffusion.interop.prompts import escape, first_change
from ortdiffusion.interop.records import SD_CPP, Record, Translation, check_count
from ortdiffusion.options import MAX_HIRES, MAX_STEPS
from ortdiffusion.request import Request, lora_choices
from ortdiffusion.version import __version__

# What its API calls our options, where that differs. The last rows are a ControlNet unit's.
API_NAMES = {
    "model": "sd_model_checkpoint",
    "negative": "negative_prompt",
    "guidance": "cfg_scale",
    "count": "batch_size",
    "sampler": "sampler_name",
    "schedule": "scheduler",
    "rng": "randn_source",
    "image": "init_images",
    **dict.fromkeys(("strength", "hires_strength"), "denoising_strength"),
    "mask_padding": "inpaint_full_res_padding",
    "hires": "hr_scale",
    "hires_steps": "hr_second_pass_steps",
    "upscaler": "hr_upscaler",
    "refiner_start": "refiner_switch_at",
    **dict.fromkeys(("control_image", "ip_image"), "image"),
    "control_prep": "module",
    "control_mode": "union_control_type",
    "control_start": "guidance_start",
    "control_end": "guidance_end",
}
_LANCZOS, _LATENT = RESIZERS
# Antialiasing changes nothing when enlarging, and "None" falls back on Lanczos.
RESIZER_TITLES = {
    **dict.fromkeys(("Latent", "Latent (antialiased)"), _LATENT),
    **dict.fromkeys(("Lanczos", "None"), _LANCZOS),
}
_PROGRAM = "the web UI"
_STRENGTH, _FIRST_SIZE, _ONLY_MASKED = "Denoising strength", "First pass size", "Only masked"
_IMAGE_STRENGTH = "Image strength"  # ours: the web UI has no hires fix for img2img
_PASS_KEYS = (
    *("Hires upscale", "Hires resize", "Hires steps", "Hires upscaler", _FIRST_SIZE),
    *(_STRENGTH, _IMAGE_STRENGTH, "Mask blur", "Inpaint area", "Masked area padding", "Outpaint"),
)
# The API's fields for the settings that it counts in its own way. Causes come before effects.
_API_GUIDANCE = {"CFG scale": ["cfg_scale"], "Distilled CFG Scale": ["distilled_cfg_scale"]}
_API_HIRES = {
    "Hires upscale": ["hr_scale"],
    "Hires resize": ["hr_resize_x", "hr_resize_y"],
    "Hires steps": ["hr_second_pass_steps"],
    _STRENGTH: ["denoising_strength"],
}
API_FIELDS = _API_GUIDANCE | _API_HIRES | {"Hires crop": _API_HIRES["Hires resize"]}
_DEFAULT_STRENGTH, _DEFAULT_PADDING = 0.7, 32
_OLD_AREA, _OLD_MULTIPLE = 512 * 512, 64  # of a first pass whose size is given as 0x0
_LEAST_CROP = 8
_NEGATIVE = "Negative prompt:"
_SETTING = re.compile(r'\s*+(?:(\w[\w /-]{0,63}+):\s*+("(?:\\.|[^\\"])*+"|[^,]*+))?[^,]*+,?')
_LEAST_SETTINGS = 3  # with fewer, the web UI takes the last line for part of the prompt
_STEPS = re.compile(r"(^|, )Steps: ")
_TEMPLATE = ("Template:", "Negative Template:")  # lines that Dynamic Prompts adds
_NO_EFFECT = (
    *("Model hash", "Hashes", "Lora hashes", "Version", "User", "Template", "Negative Template"),
    *("Batch size", "Batch pos"),
)
_SD_CPP_NO_EFFECT = ("TE", "VAE")  # it gives these for every model


def read_api_fields(fields: Mapping[str, Any]) -> Record:
    """Return the record for an API payload's guidance and hires, at its steps and size.

    What can't be honoured is listed under the keys of `API_FIELDS`.
    """
    keys = _API_GUIDANCE | (_API_HIRES if fields.get("enable_hr") else {})
    settings = {name: fields[name] for name in ("steps", "width", "height")}
    settings |= {key: itemgetter(*names)(fields) for key, names in keys.items()}
    if any(settings.get("Hires resize", ())):
        del settings["Hires upscale"]
    given = {key: value for key, value in settings.items() if value is not None}
    return _translated(Translation(_PROGRAM, "", None), given).record()


def read_parameters(text: str) -> Record:
    """Return the record in this text. Raise only for a prompt that no request can hold."""
    if f"Version: {SD_CPP}" in text:
        with contextlib.suppress(UnicodeError):  # it puts UTF-8 where PNG prescribes Latin-1
            text = text.encode("latin-1").decode()
    prompt, negative, settings, after = _split(text)
    version = settings.get("Version", "")
    known = (name for name in (SD_CPP, "Fooocus", "ortdiffusion") if version.startswith(name))
    program = next(known, _PROGRAM)
    if program == SD_CPP:
        settings = _from_sd_cpp(settings)
    rng = "cpu" if program == "Fooocus" else "cuda"
    result = _translated(Translation(program, prompt, negative, rng), settings)
    if after and not after[0].startswith(_TEMPLATE):
        result.cannot_honour("The text after the settings", after[0])
    return result.record()


def write_parameters(record: Record) -> str:
    request = record.request
    loras = lora_choices(request.lora or ())
    tags = "".join(f" <lora:{file_name(path)}:{scale:g}>" for path, scale in loras)
    lines = [_prompt_text(request.prompt, request.weighting) + _prompt_text(tags, True)]
    if request.negative:
        lines.append(f"{_NEGATIVE} {_prompt_text(request.negative, request.weighting)}")
    settings = {
        "Steps": request.steps,
        "Sampler": request.sampler and aliases.SAMPLERS[request.sampler][0],
        "Schedule type": request.schedule and aliases.SCHEDULES[request.schedule][0],
        "CFG scale": request.guidance,
        "Seed": request.seed,
        "Size": f"{request.width}x{request.height}",
        "Model": record.model,
        **_pass_settings(request),
        "Clip skip": request.clip_skip,
        "RNG": "CPU" if request.rng == "cpu" else "NV",
        "Refiner": record.refiner,
        "Refiner switch at": request.refiner_start,
        "Guidance end": request.guidance_end if request.guidance_end != 1 else None,
        "Guidance rescale": request.guidance_rescale,
        "Fast": request.fast or None,
        "Version": f"ortdiffusion {__version__}",
    }
    pairs = (f"{key}: {_quoted(str(v))}" for key, v in settings.items() if v is not None)
    return "\n".join([*lines, ", ".join(pairs)])


def has_settings(text: str) -> bool:
    return "Steps" in _split(text)[2]


def stated_in(text: str) -> dict[str, str]:
    """Return the prompts and the settings, as the text has them."""
    prompt, negative, settings, _ = _split(text)
    return {"Prompt": prompt, "Negative prompt": negative} | settings


def _translated(result: Translation, settings: dict[str, Any]) -> Translation:
    """Take or list each setting. Its value is typed as in the API, or is still text."""
    of_passes = {key: settings.pop(key) for key in _PASS_KEYS if key in settings}
    # Forge also gives the settings of the second pass that equal the first's.
    repeats = {f"hires {key.lower()}": value for key, value in settings.items()}
    for key, value in settings.items():
        if repeats.get(key.lower()) == value or re.match(r"Hires .*: Use same", f"{key}: {value}"):
            continue
        if key == "Model":
            result.model = value
        elif key == ("Guidance" if result.program == SD_CPP else "Distilled CFG Scale"):
            result.take_embedded_guidance(key, value)
        elif key == "TI hashes":
            result.embeddings += [pair.rpartition(":")[0].strip() for pair in value.split(",")]
        elif key == "Emphasis" and value in ("Original", "None"):
            result.set(weighting=value == "Original")
        elif key not in _NO_EFFECT:
            result.take(key, value)
    _take_passes(result, of_passes)
    return result


def _take_passes(result: Translation, settings: dict[str, Any]) -> None:
    """Take the settings of hires and inpainting. The size and the steps must have been read."""
    if settings.get("Hires resize") in ("0x0", (0, 0)):
        del settings["Hires resize"]
    _take(result, settings, "Hires upscale", lambda value: {"hires": _scale(value)})
    _take(result, settings, "Hires resize", lambda value: _resize(result, _sides(value)))
    _take(result, settings, _FIRST_SIZE, partial(_first_size, result))
    if result.request.hires:
        _take_hires(result, settings)
    strength = _IMAGE_STRENGTH if result.request.hires else _STRENGTH
    for key, name in ((strength, "strength"), ("Mask blur", "mask_blur"), ("Outpaint", "outpaint")):
        result.take(key, settings.pop(key, None), name)
    if settings.get("Inpaint area") in (_ONLY_MASKED, "Whole picture"):
        padding = settings.pop("Masked area padding", _DEFAULT_PADDING)
        if settings.pop("Inpaint area") == _ONLY_MASKED:
            result.take("Masked area padding", padding, "mask_padding")
    for key, value in settings.items():
        result.cannot_honour(key, value)


def _take_hires(result: Translation, settings: dict[str, Any]) -> None:
    name = settings.pop("Hires upscaler", "Latent")
    upscaler = RESIZER_TITLES.get(name)
    if not upscaler and re.fullmatch(r"Latent \(.*\)|Nearest", name):
        upscaler = _LANCZOS if name == "Nearest" else _LATENT
        result.cannot_honour("Hires upscaler", f"{name[:30]}, replaced by {upscaler}")
    elif not upscaler:
        result.upscaler = file_name(name)
    result.set(upscaler=upscaler, hires_strength=_DEFAULT_STRENGTH)
    _take(result, settings, _STRENGTH, _hires_strength)
    if result.request.steps and settings.get("Hires steps", 0) in ("0", 0):
        settings["Hires steps"] = result.request.steps
    _take(result, settings, "Hires steps", partial(_steps, result))
    # Its second pass goes on with the last wording, where ours begins again.
    for prompt in (result.request.prompt, result.request.negative or ""):
        if result.request.weighting and (part := first_change(prompt, alternating=False)):
            result.cannot_honour("Switching only in the first pass", part)


def _steps(result: Translation, value: str | int) -> dict[str, Any]:
    """Convert the number of steps that run to a whole schedule's: run = steps * strength."""
    run, strength = int(value), result.request.hires_strength or 1
    steps = next((n for n in range(1, MAX_STEPS + 1) if int(n * strength) >= run), None)
    if steps is None:
        result.cannot_honour("Hires steps", f"{run}, lowered to {int(MAX_STEPS * strength)}")
    return {"hires_steps": (steps or MAX_STEPS) if run > 0 else run}


def _resize(result: Translation, target: Sequence[int]) -> dict[str, Any]:
    """Return the scale that covers a size, whose sides may be 0. The web UI then crops to it."""
    first = (result.request.width or 0, result.request.height or 0)
    scale = _scale(max(side / own for side, own in zip(target, first, strict=True)))
    sides = [round(own * scale) for own in first]
    if any(0 < side <= ours - _LEAST_CROP for side, ours in zip(target, sides, strict=True)):
        crop = f"{target[0]}x{target[1]}, generated whole at {sides[0]}x{sides[1]}"
        result.cannot_honour("Hires crop", crop)
    return {"hires": scale}


def _first_size(result: Translation, value: str) -> dict[str, Any]:
    """Take the first pass's size. Before 2023, `Size` was the finished image's."""
    target, first = (result.request.width or 0, result.request.height or 0), _sides(value)
    if not all(first):
        scale = math.sqrt(_OLD_AREA / math.prod(target))
        first = [math.ceil(side * scale / _OLD_MULTIPLE) * _OLD_MULTIPLE for side in target]
    result.set(width=first[0], height=first[1])
    return _resize(result, target)


def _take(
    result: Translation, settings: dict[str, Any], key: str, read: Callable[[Any], dict[str, Any]]
) -> None:
    if (value := settings.pop(key, None)) is not None:
        before = result.request
        try:
            result.set(**read(value))
        except (ValueError, ArithmeticError):
            result.request = before
            result.cannot_honour(key, value)


def _sides(value: str | Sequence[int]) -> list[int]:
    width, height = map(int, value.split("x")) if isinstance(value, str) else value
    return [width, height]


def _scale(value: str | float) -> float:
    if not 1 <= float(value) <= MAX_HIRES:
        raise ValueError(value)
    return float(value)


def _hires_strength(value: str | float) -> dict[str, float]:
    if not float(value) > 0:
        raise ValueError(value)
    return {"hires_strength": float(value)}


def _from_sd_cpp(given: Mapping[str, str]) -> dict[str, str]:
    """Return stable-diffusion.cpp's settings with the web UI's keys and meanings."""
    settings = {key: value for key, value in given.items() if key not in _SD_CPP_NO_EFFECT}
    if settings.get("Eta") in ("0.000000", "inf"):  # its defaults
        del settings["Eta"]
    if model := settings.pop("Unet", None) or settings.get("Model"):
        settings["Model"] = file_name(model)
    if (scale := settings.pop("Hires scale", None)) is None:
        return settings
    name, size = settings.pop("Hires upscale", "Latent"), settings.pop("Hires resize", "0x0")
    if name == "None":  # with which it makes no second pass
        return {
            key: value for key, value in settings.items() if key not in ("Hires steps", _STRENGTH)
        }
    if sides := [side for side in size.split("x") if side != "0"]:  # one side asks for a square
        return settings | {"Hires upscaler": name, "Hires resize": f"{sides[0]}x{sides[-1]}"}
    return settings | {"Hires upscaler": name, "Hires upscale": scale}


def _pass_settings(request: Request) -> dict[str, Any]:
    """Return the request's settings in the web UI's words. Those that it lacks are None."""
    settings: dict[str, Any] = {
        _STRENGTH: request.strength,
        "Mask blur": request.mask_blur or None,
        "Inpaint area": None if request.mask_padding is None else _ONLY_MASKED,
        "Masked area padding": request.mask_padding,
        "Outpaint": request.outpaint and " ".join(map(str, request.outpaint)),
    }
    if not request.hires:
        return settings
    upscaler, strength = str(request.upscaler or _LANCZOS), request.hires_strength
    steps = request.hires_steps or request.steps
    return settings | {
        _STRENGTH: strength,
        _IMAGE_STRENGTH: request.strength,
        "Hires upscale": request.hires,
        "Hires steps": max(int(steps * strength), 1) if steps and strength else None,
        "Hires upscaler": upscaler.title() if upscaler in RESIZERS else file_name(upscaler),
    }


def _split(text: str) -> tuple[str, str, dict[str, str], list[str]]:
    """Return both prompts, the settings, and the lines that extensions added after those."""
    lines = [line.strip() for line in text.strip().split("\n")]
    place = max((n for n, line in enumerate(lines) if _STEPS.search(line)), default=len(lines) - 1)
    if not lines[place].startswith(("{", '"')):  # or it is inside JSON
        line = lines[place].partition(", SDCPP: {")[0]  # a second copy of them
        settings = {m[1]: _unquoted(m[2].strip()) for m in _SETTING.finditer(line) if m[1]}
        check_count(settings)
        if len(settings) >= _LEAST_SETTINGS:
            return *_prompts(lines[:place]), settings, list(filter(None, lines[place + 1 :]))
    return *_prompts(lines), {}, []


def _prompts(lines: list[str]) -> tuple[str, str]:
    start = next((n for n, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
    return "\n".join(lines[:start]), "\n".join(lines[start:]).removeprefix(_NEGATIVE).strip()


def _prompt_text(prompt: str, is_weighted: bool) -> str:
    # CLIP ignores letter case, and in lower case the label can't pass for the real one.
    prompt = prompt.replace(_NEGATIVE, _NEGATIVE.lower()).replace("\0", " ")
    return prompt if is_weighted else escape(prompt)


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"\w[\w .+-]*(?<! )", value, re.ASCII) else json.dumps(value)


def _unquoted(value: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(value)) if value.startswith('"') else value
    return value
