"""Finding the field that an error or a warning is about, from the words of its message."""

import re
from collections.abc import Mapping
from typing import Any

from ortdiffusion.messages import as_flag

# What messages call a field, besides its name.
_NOUNS = {
    "prompt": "LoRAs?|embeddings?|BREAK",
    "width": r"size|\d+x\d+|static",
    "image": "picture",
    "mask": "masked region",
    "count": "images of that size",
    "controlnet": "ControlNets?",
    "control_prep": "control preparation",
    "ip_adapter": "IP-Adapters?",
    "ip_image": "image prompt",
    "reference": "references",
    "seed": "flagged",
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(.{1,400}?)\1(?!\w)""")
_PROMPTS = ("prompt", "negative")


def blamed_field(message: str, given: Mapping[str, Any]) -> str | None:
    """Return the given field whose flag comes first, or else the one that is mentioned first.

    A message that quotes one of the prompts is about that prompt.
    """
    names = [name for name, value in given.items() if value is not None and name.isidentifier()]
    text = _QUOTED.sub("", message)
    flags = {name: as_flag(name) for name in names}
    words = {n: "|".join(filter(None, [n.replace("_", "[_ ]"), _NOUNS.get(n)])) for n in names}
    found = _first(text, flags) or _first(text, words)
    if found in (None, "prompt") or _QUOTED.match(message):
        for _, quoted in _QUOTED.findall(message):
            for name in _PROMPTS:
                if quoted.removesuffix("...").casefold() in str(given.get(name) or "").casefold():
                    return name
    return found


def _first(text: str, patterns: Mapping[str, str]) -> str | None:
    """Of two that start at one place, as `hires` and `hires steps` do, the longer counts."""
    places = [
        (match.start(), -match.end(), name)
        for name, pattern in patterns.items()
        if (match := re.search(rf"(?<![\w-])(?:{pattern})(?![\w-])", text, re.IGNORECASE))
    ]
    return min(places)[2] if places else None
