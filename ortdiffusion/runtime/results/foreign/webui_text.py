"""The web UI's `parameters` text: the prompt, the negative prompt, and a line of settings."""

import contextlib
import dataclasses
import json
import re

from ortdiffusion import aliases
from ortdiffusion.files import file_name
from ortdiffusion.runtime.adapters.choices import lora_choices
from ortdiffusion.runtime.results.foreign.translation import (
    SD_CPP,
    Translation,
    check_count,
)
from ortdiffusion.runtime.results.foreign.webui_passes import (
    pass_settings,
    rename_sd_cpp_hires,
    split_pass_settings,
    take_pass_settings,
)
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.runtime.text.weighting import escape
from ortdiffusion.version import __version__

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
