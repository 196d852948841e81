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
from ortdiffusion.options import MAX_FILES, option_name
from ortdiffusion.request import Request, as_request

MAX_SETTINGS = 1000
SD_CPP, UNKNOWN_PROGRAM = "stable-diffusion.cpp", "an unknown program"
_KINDS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("steps", "seed", "width", "height", "clip_skip"), int),
    **dict.fromkeys(("guidance", "guidance_end", "guidance_rescale"), float),
    **dict.fromkeys(("size", "sampler", "schedule", "rng"), str),
}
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
        """Set the option that `key` names, or else list the setting."""
        option = option or option_name(key)
        if option == "scheduler":
            is_sampler = aliases.sampler_and_schedule(str(value))[0] in aliases.SAMPLERS
            option = "sampler" if is_sampler and not self.request.sampler else "schedule"
        if value is None or (option == "schedule" and aliases.schedule_name(str(value)) is None):
            return
        try:
            self.request = as_request(self.request, {str(option): _KINDS[str(option)](str(value))})
        except (KeyError, ValueError):
            if option == "sampler":
                self._take_nearest_sampler(key, str(value))
            elif option in _KINDS or value not in _UNUSED:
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
            scales = [float(each) for each in (text_scale, scale) if each is not None]
        except (TypeError, ValueError, OverflowError):
            scales = []
        if not scales or re.search("[<>:]", name):
            self.cannot_honour(f"LoRA {name}", scale)
        else:
            tag = ":".join([name, *(f"{each:g}" for each in dict.fromkeys(scales))])
            self.request = as_request(
                self.request, {"prompt": f"{self.request.prompt} <lora:{tag}>"}
            )

    def rewrite_prompts(self, pattern: str, replacement: Callable[[re.Match[str]], str]) -> None:
        texts = {"prompt": self.request.prompt, "negative": self.request.negative}
        changes = {n: re.sub(pattern, replacement, text) for n, text in texts.items() if text}
        self.request = as_request(self.request, changes)

    def take_embeddings(self, pattern: str) -> None:
        """Turn the program's way of calling an embedding, whose path is group 1, into its name."""

        def named(match: re.Match[str]) -> str:
            self.embeddings.append(file_name(match[1]))
            return self.embeddings[-1]

        self.rewrite_prompts(pattern, named)

    def escape_square_brackets(self) -> None:
        """Keep them as the plain text that they are in a program other than the web UI."""
        self.rewrite_prompts(r"(?<!\\)[][]", lambda match: f"\\{match[0]}")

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
        facts = (request, self.model, None, False, files, self._unhonoured, self.program)
        return Record(*facts, embedded_guidance=self._embedded_guidance)

    def _take_nearest_sampler(self, key: str, name: str) -> None:
        """Keep the schedule that an unknown sampler's name ends in."""
        nearest = next(n for n, sign in _NEAREST.items() if re.search(sign, name, re.IGNORECASE))
        options = {
            "sampler": nearest,
            "schedule": aliases.schedule_in(name) or self.request.schedule,
        }
        self.request = as_request(self.request, options)
        self.cannot_honour(key, f"{name[:30]}, replaced by {nearest}")
