"""The record of how an image was made: our JSON, or translated from others' settings."""

import json
import re
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name
from ortdiffusion.options import FIELDS, FILE_FIELDS, MAX_FILES, OPTIONS, option_name
from ortdiffusion.request import Request, as_request, checked_field, plain_fields
from ortdiffusion.version import __version__

RECORD_FORMAT = 1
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


@dataclass(frozen=True)
class Record:
    request: Request
    # Names, never paths: a record may come from anyone.
    model: str | None = None
    refiner: str | None = None
    is_exact: bool = True  # False if it was read from another program's settings
    files: dict[str, Any] = field(default_factory=dict)  # the request's files by name, once read
    unhonoured: dict[str, str] = field(default_factory=dict)  # settings that can't be repeated
    program: str = "ortdiffusion"
    words: tuple[str, ...] = ()  # of the embeddings that took part, wherever they came from
    # What another program fed to FLUX's guidance input. Its request's guidance is the usual kind.
    embedded_guidance: float | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its models and add-ons, by name

    def to_json(self) -> str:
        names = {"model": self.model, "refiner": self.refiner, "fingerprints": self.fingerprints}
        head = {"ortdiffusion": __version__, "format_version": RECORD_FORMAT}
        request = plain_fields(self.request) | self.unhonoured
        words = {"embeddings": self.words} if self.words else {}
        return json.dumps({**head, **names, "request": request, **words})

    @classmethod
    def from_json(cls, text: str) -> "Record":
        try:
            content = json.loads(text)
            version, fields = int(content["format_version"]), dict(content["request"])
            words = tuple(map(str, content.get("embeddings", ())))
            fingerprints = {n: str(v) for n, v in content.get("fingerprints", {}).items()}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise InputError("Its record is damaged.") from None
        if version > RECORD_FORMAT:
            raise InputError(f"Its record has the newer format {version}. Upgrade ortdiffusion.")
        files = {
            name: checked_field(name, value) if row.is_list else str(value)
            for name, row in FILE_FIELDS.items()
            if (value := fields.pop(name, None))
        }
        known = FIELDS.keys() - {"count"}
        given: dict[str, Any] = {"prompt": None} | {n: fields[n] for n in known & fields.keys()}
        # A later version's field that is null asks for nothing.
        unknown = fields.keys() - {*known, "count"}
        others = {n: str(v) for n, v in fields.items() if n in unknown and v is not None}
        model, refiner = (content.get(key) and str(content[key]) for key in ("model", "refiner"))
        return cls(
            Request(**given),
            model=model or None,
            refiner=refiner or None,
            files=files,
            unhonoured=others,
            words=words,
            fingerprints=fingerprints,
        )

    def replaced_exports(self, fingerprints: Mapping[str, str]) -> list[str]:
        """Return a message for each of these exports that has only the name of a recorded one."""
        return [
            f"It was made with another export named {name[:80]!r}, so the image may differ."
            for name, fingerprint in fingerprints.items()
            if self.fingerprints.get(name, fingerprint) != fingerprint
        ]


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

    def set(self, **options: Any) -> None:
        self.request = as_request(self.request, options)

    def take(self, key: str, value: Any, option: str | None = None) -> None:
        """Set this option, by default the one that `key` names, or else list the setting."""
        option = option or self._option_for(key, value)
        if value is None or (option == "schedule" and aliases.schedule_name(str(value)) is None):
            return
        try:
            if option:
                self.set(**{option: OPTIONS[option].kind(str(value))})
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
            self.set(prompt=f"{self.request.prompt} <lora:{tag}>")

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
        if self.request.schedule is None and self.request.sampler not in _WITH_OWN_TIMESTEPS:
            self.set(schedule="linspace")  # their default
        named = {"embedding": dict.fromkeys(self.embeddings), "reference": self.references}
        files: dict[str, Any] = {n: tuple(names)[:MAX_FILES] for n, names in named.items() if names}
        if self.upscaler:
            files["upscaler"] = self.upscaler
        return Record(
            self.request,
            self.model,
            is_exact=False,
            files=files,
            unhonoured=self._unhonoured,
            program=self.program,
            embedded_guidance=self._embedded_guidance,
        )

    def _rewrite_prompts(self, pattern: str, replacement: Callable[[re.Match[str]], str]) -> None:
        texts = {"prompt": self.request.prompt, "negative": self.request.negative}
        self.set(**{n: re.sub(pattern, replacement, text) for n, text in texts.items() if text})

    def _option_for(self, key: str, value: Any) -> str | None:
        if (option := option_name(key)) == "scheduler":
            is_sampler = aliases.sampler_and_schedule(str(value))[0] in aliases.SAMPLERS
            return "sampler" if is_sampler and not self.request.sampler else "schedule"
        return option if option in _ALIKE else None

    def _take_nearest_sampler(self, key: str, name: str) -> None:
        """Keep the schedule that an unknown sampler's name ends in."""
        nearest = next(n for n, sign in _NEAREST.items() if re.search(sign, name, re.IGNORECASE))
        self.set(sampler=nearest, schedule=aliases.schedule_in(name) or self.request.schedule)
        self.cannot_honour(key, f"{name[:30]}, replaced by {nearest}")


def check_count(settings: Sized) -> None:
    if len(settings) > MAX_SETTINGS:
        raise InputError(f"It has over {MAX_SETTINGS:,} settings. Type the ones that you need.")
