"""`<lora:name:0.7>` in a prompt. As in the web UI, a second number is the denoiser's own."""

import re
from typing import NamedTuple

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.choices import checked_scale

_TAG = re.compile(r"<(?:lora|lyco):([^<>]*+)>", re.IGNORECASE)


class Tag(NamedTuple):
    name: str
    scale: float
    text_scale: float


def take_tags(prompt: str) -> tuple[str, list[Tag]]:
    """The prompt without them, and what they ask for."""
    tags = list(map(_parsed, _TAG.finditer(prompt)))
    return _TAG.sub("", prompt).strip() if tags else prompt, tags


def _parsed(match: re.Match[str]) -> Tag:
    name, *texts = match[1].split(":")
    try:
        scales = [checked_scale(float(text)) for text in texts] or [1.0]
        if len(scales) > 2:
            raise ValueError
    except ValueError:
        raise InputError(
            f"Can't read {match[0][:80]!r}. Write <lora:NAME> or <lora:NAME:0.7>."
        ) from None
    return Tag(name.strip(), scales[-1], scales[0])
