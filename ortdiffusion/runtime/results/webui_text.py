"""The web UI's `parameters` text: the prompt, the negative prompt, and a line of settings."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.runtime.adapters.choices import lora_choices
from ortdiffusion.runtime.request.request import Request, as_request
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.runtime.text.weighting import escape
from ortdiffusion.version import __version__

_NEGATIVE = "Negative prompt:"
_SETTING = re.compile(r'\s*+(?:(\w[\w /-]{0,63}+):\s*+("(?:\\.|[^\\"])*+"|[^,]*+))?[^,]*+,?')
_LEAST_SETTINGS = 3  # with fewer, the web UI takes the last line for part of the prompt
_READERS: dict[str, Callable[[str], dict[str, Any]]] = {
    "Steps": lambda text: {"steps": int(text)},
    "Sampler": lambda text: {"sampler": text},
    "Schedule type": lambda text: {} if text == "Automatic" else {"schedule": text},
    "CFG scale": lambda text: {"guidance": float(text)},
    "Seed": lambda text: {"seed": int(text)},
    "Size": lambda text: dict(zip(("width", "height"), map(int, text.split("x")), strict=True)),
    "Clip skip": lambda text: {"clip_skip": int(text)},
    "RNG": lambda text: {"rng": {"CPU": "cpu", "GPU": "cuda", "NV": "cuda"}[text]},
    "Emphasis": lambda text: {"weighting": {"Original": True, "None": False}[text]},
}
_NO_EFFECT = (
    "Model",
    "Model hash",
    "Hashes",
    "Lora hashes",
    "Version",
    "User",
    "Template",
    "Negative Template",
)


def write_parameters(record: Record) -> str:
    request = record.request
    loras = lora_choices(request.lora or ())
    tags = "".join(f" <lora:{PurePath(path).stem}:{scale:g}>" for path, scale in loras)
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
        "Denoising strength": request.strength,
        "Clip skip": request.clip_skip,
        "RNG": "CPU" if request.rng == "cpu" else "NV",
        "Refiner": record.refiner,
        "Refiner switch at": request.refiner_start,
        "Guidance end": request.guidance_end if request.guidance_end != 1 else None,
        "Fast": request.fast or None,
        "Version": f"ortdiffusion {__version__}",
    }
    stated = (
        f"{key}: {_quoted(str(value))}" for key, value in settings.items() if value is not None
    )
    return "\n".join([*lines, ", ".join(stated)])


def read_parameters(text: str) -> Record:
    """Return the record in this text. Raise only for a prompt that no request can hold."""
    *lines, last = (line.strip() for line in text.strip().split("\n"))
    settings = {key: _unquoted(value.strip()) for key, value in _SETTING.findall(last) if key}
    if len(settings) < _LEAST_SETTINGS:
        lines, settings = [*lines, last], {}
    start = next((n for n, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
    negative = "\n".join(lines[start:]).removeprefix(_NEGATIVE).strip()
    # What the web UI does unless it says otherwise.
    prompt = "\n".join(lines[:start])
    request = Request(prompt, negative=negative or None, rng="cuda", schedule="linspace")
    unhonoured = {}
    for key, value in settings.items():
        try:
            request = as_request(request, _READERS[key](value))
        except (KeyError, ValueError):
            if key not in _NO_EFFECT:
                unhonoured[key] = value
    if request.sampler in ("ddim", "pndm", "unipc", "lcm") and request.schedule == "linspace":
        request = dataclasses.replace(request, schedule=None)  # these have their own timesteps
    return Record(request, settings.get("Model"), is_exact=False, unhonoured=unhonoured)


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
