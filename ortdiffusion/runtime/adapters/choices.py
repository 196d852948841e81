"""The LoRAs and embeddings that a request names, in its arguments or its prompt's tags."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortdiffusion.errors import InputError

T = TypeVar("T", float, None)
File: TypeAlias = str | os.PathLike[str]
LoraChoice: TypeAlias = File | tuple[File, float]  # text may end in `:SCALE`
LoraChoices: TypeAlias = LoraChoice | Sequence[LoraChoice]

MAX_FILES = 64
MAX_SCALE = 100
_SCALE = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*")
_TAG = re.compile(r"<(?:lora|lyco):([^<>]*+)>", re.IGNORECASE)
# The web UI's names for a tag's numbers: the encoders' scale, the denoiser's, and the rank.
TAG_ARGUMENTS = ("te", "unet", "dyn")
_EVERY_BLOCK = "lbw=ALL"  # the block weights that change nothing


class Tag(NamedTuple):
    name: str
    scale: float
    text_scale: float
    rank: int | None = None  # how many of a LoRA's ranks to use
    ignored: tuple[str, ...] = ()  # arguments for the web UI's extensions


def lora_choices(given: Any) -> tuple[tuple[str, float], ...]:
    return scaled_choices(given, "LoRA", 1.0, MAX_FILES)


def scaled_choices(
    given: Any, title: str, default: T, most: int
) -> tuple[tuple[str, float | T], ...]:
    """Return one choice or several as (name, scale) pairs."""
    items = _listed([given] if _is_pair(given) else given, f"{title}s", most)
    return tuple(_scaled(each, title, default) for each in items)


def embedding_choices(given: Any) -> tuple[str, ...]:
    return tuple(_file(each, "An embedding") for each in _listed(given, "embeddings"))


def take_tags(prompt: str) -> tuple[str, list[Tag]]:
    """Return the prompt without its `<lora:name:0.7>` tags, and the tags."""
    tags = list(map(_tag, _TAG.finditer(prompt)))
    return _TAG.sub("", prompt).strip() if tags else prompt, tags


def _checked_scale(scale: Any, title: str = "LoRA") -> float:
    if not abs(scale) <= MAX_SCALE:
        raise InputError(
            f"The {title}'s scale must be from -{MAX_SCALE} to {MAX_SCALE}, not {scale}."
        )
    return float(scale)


def _tag(match: re.Match[str]) -> Tag:
    """Read a tag as the web UI does: each argument is given by its place, or as `name=value`."""
    name, *texts = match[1].split(":")
    placed = [text for text in texts if "=" not in text]
    given = dict(zip(TAG_ARGUMENTS, placed, strict=False))
    pairs = (text.partition("=") for text in texts if "=" in text)
    given |= {key.strip(): value.strip() for key, _, value in pairs}
    for_text, for_denoiser, ranks = map(given.get, TAG_ARGUMENTS)
    try:
        text_scale = 1.0 if for_text is None else float(for_text)
        scale = text_scale if for_denoiser is None else float(for_denoiser)
        rank = None if ranks is None else int(ranks)
        if (rank is not None and rank < 1) or len(placed) > len(TAG_ARGUMENTS):
            raise ValueError
    except ValueError:
        raise InputError(
            f"Can't read {match[0][:80]!r}. Write <lora:NAME> or <lora:NAME:0.7>."
        ) from None
    others = (f"{key}={value}" for key, value in given.items() if key not in TAG_ARGUMENTS)
    ignored = tuple(each for each in others if each != _EVERY_BLOCK)
    return Tag(name.strip(), _checked_scale(scale), _checked_scale(text_scale), rank, ignored)


def _listed(given: Any, what: str, most: int = MAX_FILES) -> Sequence[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) > most:
        raise InputError(f"{len(items)} {what} are too many. Use at most {most}.")
    return items


def _is_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], Real | None)


def _scaled(given: Any, title: str, default: T) -> tuple[str, float | T]:
    what = f"Each {title}"
    if _is_pair(given):
        file, scale = given
        return _file(file, what), default if scale is None else _checked_scale(scale, title)
    if isinstance(given, str):
        file, _, scale = given.rpartition(":")
        if file and len(scale) < 40 and _SCALE.fullmatch(scale):
            return _file(file, what), _checked_scale(float(scale.replace(",", ".")), title)
    return _file(given, what), default


def _file(given: Any, what: str) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{what} must be given as a path, not {type(given).__name__}.")
    return str(os.path.expanduser(given))  # noqa: PTH111 (leaves an unknown ~user alone)
