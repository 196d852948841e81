"""The web UI's `parameters` text: the prompt, the negative prompt, and a line of settings."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.files import file_name
from ortdiffusion.interop.prompts import escape, first_switch
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.translation import SD_CPP, Translation, check_count
from ortdiffusion.options import MAX_HIRES, MAX_STEPS
from ortdiffusion.request import Request, as_request, lora_choices
from ortdiffusion.version import __version__

_LANCZOS, _LATENT = RESIZERS
_STRENGTH, _FIRST_SIZE, _ONLY_MASKED = "Denoising strength", "First pass size", "Only masked"
_IMAGE_STRENGTH = "Image strength"  # ours: the web UI has no hires fix for img2img
_KEYS = (
    *("Hires upscale", "Hires resize", "Hires steps", "Hires upscaler", _FIRST_SIZE),
    *(_STRENGTH, _IMAGE_STRENGTH, "Mask blur", "Inpaint area", "Masked area padding", "Outpaint"),
)
_DEFAULT_STRENGTH, _DEFAULT_PADDING = 0.7, "32"
# Antialiasing changes nothing when enlarging, and "None" falls back on Lanczos.
_RESIZERS = {
    "Latent": _LATENT,
    "Latent (antialiased)": _LATENT,
    "Lanczos": _LANCZOS,
    "None": _LANCZOS,
}
_OLD_AREA, _OLD_MULTIPLE = 512 * 512, 64  # of a first pass whose size is stated as 0x0
_LEAST_CROP = 8


def pass_settings(request: Request) -> dict[str, Any]:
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


def take_pass_settings(result: Translation, settings: dict[str, str]) -> None:
    """Take or list each of them. The size and the steps must have been read."""
    take = partial(_take, result, settings)
    if settings.get("Hires resize") == "0x0":
        del settings["Hires resize"]
    take("Hires upscale", lambda value: {"hires": _scale(value)})
    take("Hires resize", partial(_resize, result))
    take(_FIRST_SIZE, partial(_first_size, result))
    if result.request.hires:
        _take_hires(result, settings)
    take(_IMAGE_STRENGTH if result.request.hires else _STRENGTH, _field("strength", float))
    take("Mask blur", _field("mask_blur", int))
    take("Outpaint", _field("outpaint", str))
    if settings.get("Inpaint area") == _ONLY_MASKED:
        del settings["Inpaint area"]
        settings.setdefault("Masked area padding", _DEFAULT_PADDING)
        take("Masked area padding", _field("mask_padding", int))
    elif settings.get("Inpaint area") == "Whole picture":
        del settings["Inpaint area"]
        settings.pop("Masked area padding", None)
    for key, value in settings.items():
        result.cannot_honour(key, value)


def rename_sd_cpp_hires(settings: dict[str, str]) -> None:
    """Give stable-diffusion.cpp's hires settings the web UI's keys and meanings."""
    if (scale := settings.pop("Hires scale", None)) is None:
        return
    name, size = settings.pop("Hires upscale", "Latent"), settings.pop("Hires resize", "0x0")
    if name == "None":  # with which it makes no second pass
        settings.pop("Hires steps", None)
        settings.pop(_STRENGTH, None)
        return
    settings["Hires upscaler"] = name
    if sides := [side for side in size.split("x") if side != "0"]:  # one side asks for a square
        settings["Hires resize"] = f"{sides[0]}x{sides[-1]}"
    else:
        settings["Hires upscale"] = scale


def split_pass_settings(settings: dict[str, str]) -> dict[str, str]:
    """Remove those that are read here, and return them.

    Forge also states settings of the second pass that equal the first's. Those are dropped.
    """
    own = {key: settings.pop(key) for key in _KEYS if key in settings}
    stated = {f"hires {key.lower()}": value for key, value in settings.items()}
    for key, value in list(settings.items()):
        if stated.get(key.lower()) == value or re.match(r"Hires .*: Use same", f"{key}: {value}"):
            del settings[key]
    return own


def _take_hires(result: Translation, settings: dict[str, str]) -> None:
    name = settings.pop("Hires upscaler", "Latent")
    upscaler = _RESIZERS.get(name)
    if not upscaler and re.fullmatch(r"Latent \(.*\)|Nearest", name):
        upscaler = _LANCZOS if name == "Nearest" else _LATENT
        result.cannot_honour("Hires upscaler", f"{name[:30]}, replaced by {upscaler}")
    elif not upscaler:
        result.upscaler = file_name(name)
    defaults = {"upscaler": upscaler, "hires_strength": _DEFAULT_STRENGTH}
    result.request = as_request(result.request, defaults)
    _take(result, settings, _STRENGTH, _field("hires_strength", _above_zero))
    if result.request.steps and settings.get("Hires steps", "0") == "0":
        settings["Hires steps"] = str(result.request.steps)
    _take(result, settings, "Hires steps", partial(_steps, result))
    # Its second pass goes on with the last wording, where ours begins again.
    for prompt in (result.request.prompt, result.request.negative or ""):
        if result.request.weighting and (part := first_switch(prompt)):
            result.cannot_honour("Switching only in the first pass", part)


def _steps(result: Translation, value: str) -> dict[str, Any]:
    """The web UI counts the steps that run. Ours are a whole schedule's, of which a share runs."""
    run, strength = int(value), result.request.hires_strength or 1
    steps = next((n for n in range(1, MAX_STEPS + 1) if int(n * strength) >= run), None)
    if steps is None:
        result.cannot_honour("Hires steps", f"{run}, lowered to {int(MAX_STEPS * strength)}")
    return {"hires_steps": (steps or MAX_STEPS) if run > 0 else run}


def _resize(result: Translation, value: str) -> dict[str, Any]:
    """Either side may be 0. With both, the web UI enlarges to cover them, and then crops."""
    first, target = (result.request.width or 0, result.request.height or 0), _sides(value)
    scale = _scale(max(side / own for side, own in zip(target, first, strict=True)))
    sides = [round(own * scale) for own in first]
    if any(0 < side <= ours - _LEAST_CROP for side, ours in zip(target, sides, strict=True)):
        result.cannot_honour("Hires crop", f"{value}, drawn whole at {sides[0]}x{sides[1]}")
    return {"hires": scale}


def _first_size(result: Translation, value: str) -> dict[str, Any]:
    """Before 2023, `Size` was the finished image's."""
    target, first = (result.request.width or 0, result.request.height or 0), _sides(value)
    if not all(first):
        scale = math.sqrt(_OLD_AREA / math.prod(target))
        first = [math.ceil(side * scale / _OLD_MULTIPLE) * _OLD_MULTIPLE for side in target]
    result.request = as_request(result.request, {"width": first[0], "height": first[1]})
    return _resize(result, f"{target[0]}x{target[1]}")


def _take(
    result: Translation, settings: dict[str, str], key: str, read: Callable[[str], dict[str, Any]]
) -> None:
    if (value := settings.pop(key, None)) is not None:
        before = result.request
        try:
            options = read(value)
            result.request = as_request(result.request, options)
        except (ValueError, ArithmeticError):
            result.request = before
            result.cannot_honour(key, value)


def _field(name: str, kind: Callable[[str], Any]) -> Callable[[str], dict[str, Any]]:
    return lambda value: {name: kind(value)}


def _sides(value: str) -> list[int]:
    width, height = map(int, value.split("x"))
    return [width, height]


def _scale(value: str | float) -> float:
    if not 1 <= float(value) <= MAX_HIRES:
        raise ValueError(value)
    return float(value)


def _above_zero(value: str) -> float:
    if not float(value) > 0:
        raise ValueError(value)
    return float(value)


_NEGATIVE = "Negative prompt:"
_SETTING = re.compile(r'\s*+(?:(\w[\w /-]{0,63}+):\s*+("(?:\\.|[^\\"])*+"|[^,]*+))?[^,]*+,?')
_LEAST_SETTINGS = 3  # with fewer, the web UI takes the last line for part of the prompt
_STEPS = re.compile(r"(^|, )Steps: ")
_TEMPLATE = ("Template:", "Negative Template:")  # lines that Dynamic Prompts adds
_NO_EFFECT = (
    *("Model hash", "Hashes", "Lora hashes", "Version", "User", "Template", "Negative Template"),
    *("Batch size", "Batch pos"),
)
_SD_CPP_NO_EFFECT = ("TE", "VAE")  # it states these for every model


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
        **pass_settings(request),
        "Clip skip": request.clip_skip,
        "RNG": "CPU" if request.rng == "cpu" else "NV",
        "Refiner": record.refiner,
        "Refiner switch at": request.refiner_start,
        "Guidance end": request.guidance_end if request.guidance_end != 1 else None,
        "Guidance rescale": request.guidance_rescale,
        "Fast": request.fast or None,
        "Version": f"ortdiffusion {__version__}",
    }
    stated = (
        f"{key}: {_quoted(str(value))}" for key, value in settings.items() if value is not None
    )
    return "\n".join([*lines, ", ".join(stated)])


def has_settings(text: str) -> bool:
    return "Steps" in _split(text)[1]


def stated_in(text: str) -> dict[str, str]:
    """Return the prompts and the settings, as the text has them."""
    lines, settings, _ = _split(text)
    return dict(zip(("Prompt", "Negative prompt"), _prompts(lines), strict=True)) | settings


def read_parameters(text: str) -> Record:
    """Return the record in this text. Raise only for a prompt that no request can hold."""
    if f"Version: {SD_CPP}" in text:
        with contextlib.suppress(UnicodeError):  # it puts UTF-8 where PNG prescribes Latin-1
            text = text.encode("latin-1").decode()
    lines, settings, after = _split(text)
    version = settings.get("Version", "")
    known = (name for name in (SD_CPP, "Fooocus", "ortdiffusion") if version.startswith(name))
    program = next(known, "the web UI")
    rng = "cpu" if program == "Fooocus" else "cuda"
    result = Translation(program, *_prompts(lines), rng)
    if program == SD_CPP:
        rename_sd_cpp_hires(settings)
    of_passes = split_pass_settings(settings)
    for key, value in settings.items():
        if key == "Model":
            result.model = file_name(value) if program == SD_CPP else value
        elif key == "Unet" and program == SD_CPP:
            result.model = file_name(value)
        elif key == ("Guidance" if program == SD_CPP else "Distilled CFG Scale"):
            result.take_embedded_guidance(key, value)
        elif key == "TI hashes":
            result.embeddings += [each.rpartition(":")[0].strip() for each in value.split(",")]
        elif key == "Emphasis" and value in ("Original", "None"):
            result.request = dataclasses.replace(result.request, weighting=value == "Original")
        elif program == SD_CPP and (key in _SD_CPP_NO_EFFECT or _is_default_eta(key, value)):
            continue
        elif key not in _NO_EFFECT:
            result.take(key, value)
    take_pass_settings(result, of_passes)
    if after and not after[0].startswith(_TEMPLATE):
        result.cannot_honour("The text after the settings", after[0])
    return result.record()


def _split(text: str) -> tuple[list[str], dict[str, str], list[str]]:
    """Return the prompts' lines, the settings, and the lines that extensions added after those."""
    lines = [line.strip() for line in text.strip().split("\n")]
    place = max((n for n, line in enumerate(lines) if _STEPS.search(line)), default=len(lines) - 1)
    if not lines[place].startswith(("{", '"')):  # or it is inside JSON
        line = lines[place].partition(", SDCPP: {")[0]  # a second copy of them
        settings = {m[1]: _unquoted(m[2].strip()) for m in _SETTING.finditer(line) if m[1]}
        check_count(settings)
        if len(settings) >= _LEAST_SETTINGS:
            return lines[:place], settings, list(filter(None, lines[place + 1 :]))
    return lines, {}, []


def _prompts(lines: list[str]) -> tuple[str, str]:
    start = next((n for n, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
    return "\n".join(lines[:start]), "\n".join(lines[start:]).removeprefix(_NEGATIVE).strip()


def _is_default_eta(key: str, value: str) -> bool:
    return key == "Eta" and value in ("0.000000", "inf")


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
