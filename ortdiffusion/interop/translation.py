"""Building a record from another program's settings, and listing those that it can't hold."""

import dataclasses
import json
import re
from collections.abc import Callable, Sized
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name
from ortdiffusion.interop.records import Record
from ortdiffusion.options import MAX_FILES, OPTIONS, option_name
from ortdiffusion.request import Request, as_request

MAX_SETTINGS = 1000
SD_CPP, UNKNOWN_PROGRAM = "stable-diffusion.cpp", "an unknown program"
# The options that mean the same under any of their aliases.
_ALIKE = (
    *("steps", "seed", "size", "width", "height", "clip_skip", "sampler", "schedule", "rng"),
    *("guidance", "guidance_end", "guidance_rescale"),
)
_WITH_OWN_TIMESTEPS = ("ddim", "pndm", "unipc", "deis", "lcm", "tcd")
_UNUSED: tuple[object, ...] = (None, False, "", "None", "[]", [], {})
# For a sampler that we lack: the first whose pattern is in its name.
_NEAREST = {
    "dpmpp-2m-sde": r"sde",
    "euler-a": r"ancestral|ddpm|[ _]a\b",
    "euler": r"euler",
    "heun": r"heun|dpm_?2|restart",
    "dpmpp-2m": r"",
}


def check_count(settings: Sized) -> None:
    if len(settings) > MAX_SETTINGS:
        raise InputError(f"It has over {MAX_SETTINGS:,} settings. Type the ones that you need.")


def parse_json(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text.strip("\0"))
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError("They are JSON that is damaged or of an unknown kind. Type the prompt.")
    return content


class Translation:
    """Another program's settings on their way to a `Record`."""

    def __init__(self, program: str, prompt: Any, negative: Any, rng: str = "cpu") -> None:
        if not isinstance(prompt, str):
            raise InputError(f"It is from {program}, and states no prompt. Type the prompt.")
        self.program = program
        self.request = Request(prompt, negative=negative or None, rng=rng)
        self.model: str | None = None
        self.upscaler: str | None = None
        self.embeddings: list[str] = []
        self.references: list[str] = []
        self._embedded_guidance: float | None = None
        self._unhonoured: dict[str, str] = {}

    def take(self, key: str, value: Any, option: str | None = None) -> None:
        """Set this option, by default the one that `key` names, or else list the setting."""
        option = option or self._option_for(key, value)
        if value is None or (option == "schedule" and aliases.schedule_name(str(value)) is None):
            return
        try:
            if option:
                self.request = as_request(self.request, {option: OPTIONS[option].kind(str(value))})
            elif value not in _UNUSED:
                self.cannot_honour(key, value)
        except ValueError:
            if option == "sampler":
                self._take_nearest_sampler(key, str(value))
            else:
                self.cannot_honour(key, value)

    def take_embedded_guidance(self, key: str, value: Any) -> None:
        try:
            self._embedded_guidance = Request("", guidance=float(str(value))).guidance
        except ValueError:
            self.cannot_honour(key, value)

    def add_lora(self, path: object, scale: Any, text_scale: Any = None) -> None:
        """Ask for a LoRA by a tag, which is how a request names a file without a path."""
        name = file_name(path)
        try:
            scales = [float(given) for given in (text_scale, scale) if given is not None]
        except (TypeError, ValueError, OverflowError):
            scales = []
        if not scales or re.search("[<>:]", name):
            self.cannot_honour(f"LoRA {name}", scale)
        else:
            tag = ":".join([name, *(f"{number:g}" for number in dict.fromkeys(scales))])
            prompt = f"{self.request.prompt} <lora:{tag}>"
            self.request = as_request(self.request, {"prompt": prompt})

    def take_embeddings(self, pattern: str) -> None:
        """Turn the program's way of calling an embedding, whose path is group 1, into its name."""

        def named(match: re.Match[str]) -> str:
            self.embeddings.append(file_name(match[1]))
            return self.embeddings[-1]

        self._rewrite_prompts(pattern, named)

    def escape_square_brackets(self) -> None:
        """Keep square brackets as the plain text that they are outside the web UI."""
        self._rewrite_prompts(r"(?<!\\)[][]", lambda match: f"\\{match[0]}")

    def cannot_honour(self, key: str, value: object) -> None:
        self._unhonoured[key[:80]] = str(value)

    def record(self) -> Record:
        request = self.request
        if request.schedule is None and request.sampler not in _WITH_OWN_TIMESTEPS:
            request = dataclasses.replace(request, schedule="linspace")  # their default
        named = {"embedding": dict.fromkeys(self.embeddings), "reference": self.references}
        files: dict[str, Any] = {n: tuple(names)[:MAX_FILES] for n, names in named.items() if names}
        if self.upscaler:
            files["upscaler"] = self.upscaler
        return Record(
            request,
            self.model,
            is_exact=False,
            files=files,
            unhonoured=self._unhonoured,
            program=self.program,
            embedded_guidance=self._embedded_guidance,
        )

    def _rewrite_prompts(self, pattern: str, replacement: Callable[[re.Match[str]], str]) -> None:
        texts = {"prompt": self.request.prompt, "negative": self.request.negative}
        changes = {n: re.sub(pattern, replacement, text) for n, text in texts.items() if text}
        self.request = as_request(self.request, changes)

    def _option_for(self, key: str, value: Any) -> str | None:
        if (option := option_name(key)) == "scheduler":
            is_sampler = aliases.sampler_and_schedule(str(value))[0] in aliases.SAMPLERS
            return "sampler" if is_sampler and not self.request.sampler else "schedule"
        return option if option in _ALIKE else None

    def _take_nearest_sampler(self, key: str, name: str) -> None:
        """Keep the schedule that an unknown sampler's name ends in."""
        nearest = next(n for n, sign in _NEAREST.items() if re.search(sign, name, re.IGNORECASE))
        schedule = aliases.schedule_in(name) or self.request.schedule
        self.request = as_request(self.request, {"sampler": nearest, "schedule": schedule})
        self.cannot_honour(key, f"{name[:30]}, replaced by {nearest}")
