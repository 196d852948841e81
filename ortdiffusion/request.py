"""`Request`: everything that decides an image, apart from the model."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any, TypeAlias, TypeVar

from PIL import Image

from ortdiffusion import aliases
from ortdiffusion.errors import InputError, about, check_choice, check_whole
from ortdiffusion.files import map_files
from ortdiffusion.imaging import ImageLike
from ortdiffusion.messages import option
from ortdiffusion.options import (
    FIELDS,
    FILE_FIELDS,
    MAX_ADD_ONS,
    MAX_FILES,
    MAX_SCALE,
    MAX_SIDE,
    NONE,
    PREPARATIONS,
    request_fields,
)

T = TypeVar("T", float, None)
File: TypeAlias = str | os.PathLike[str]
LoraChoice: TypeAlias = File | tuple[File, float]  # text may end in `:SCALE`
LoraChoices: TypeAlias = LoraChoice | Sequence[LoraChoice]
AddOnChoice: TypeAlias = File | tuple[File, float | None]  # None is the add-on's own scale
_Images: TypeAlias = ImageLike | Sequence[ImageLike]
_AddOns: TypeAlias = AddOnChoice | Sequence[AddOnChoice]

MAX_TOTAL_PIXELS = 1000 * 1024 * 1024  # a result holds all of its images
MAX_PROMPT_CHARACTERS = 100_000
_SCALE = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*")
_LIST = re.compile(r"\w\s*+[,;|]\s*+\w")
# A union ControlNet takes one signal for several kinds of image.
_MODE_ALIASES = {
    "openpose": "pose",
    **dict.fromkeys(("softedge", "hed", "pidi", "scribble", "ted"), "soft-edge"),
    **dict.fromkeys(("line-art", "lineart", "anime-lineart", "mlsd"), "canny"),
    **dict.fromkeys(("segmentation", "seg"), "segment"),
    "inpaint": "repaint",
}


@dataclass(frozen=True)
class Request:
    """One generation. None takes the model's default, or for `seed` a random one.

    Each field has a row in the table of options, which its value is checked against.
    """

    prompt: str
    _: KW_ONLY
    negative: str | None = None
    steps: int | None = None
    seed: int | None = None
    guidance: float | None = None
    width: int | None = None
    height: int | None = None
    count: int = 1
    sampler: str | None = None
    schedule: str | None = None
    rng: str = "cpu"
    refiner_start: float | None = None
    guidance_end: float | None = None
    guidance_rescale: float | None = None
    fast: bool = False
    clip_skip: int | None = None
    weighting: bool = True
    image: ImageLike | None = None
    mask: ImageLike | None = None
    strength: float | None = None
    lora: LoraChoices | None = None  # None takes the pipeline's
    embedding: File | Sequence[File] | None = None
    reference: _Images | None = None
    controlnet: _AddOns | None = None
    control_image: _Images | None = None
    control_mode: str | Sequence[str] | None = None
    control_prep: str | Sequence[str] | None = None
    control_start: float | Sequence[float] | None = None
    control_end: float | Sequence[float] | None = None
    ip_adapter: _AddOns | None = None
    ip_image: _Images | None = None
    hires: float | None = None
    hires_strength: float | None = None
    hires_steps: int | None = None
    upscaler: File | None = None
    mask_blur: int | None = None
    mask_padding: int | None = None
    outpaint: str | Sequence[int] | None = None  # left, top, right and bottom

    def __post_init__(self) -> None:
        fields = vars(self)  # to write to, since the class is frozen
        if isinstance(self.seed, Integral) and int(self.seed) == aliases.ANY_SEED:
            fields["seed"] = None
        fields["sampler"], fields["schedule"] = _sampler_and_schedule(self.sampler, self.schedule)
        for name, default in DEFAULTS.items():
            if fields[name] is not None or default is not None:
                fields[name] = checked_field(name, fields[name])


DEFAULTS = {field.name: field.default for field in dataclasses.fields(Request)}


def checked_field(name: str, given: Any) -> Any:
    """Return a field's value in its one normal form, in which several values are a tuple."""
    row = FIELDS[name]
    with about(name):
        if read := _FIELD_READERS.get(name):
            return read(given)
        if not row.is_list:
            return _checked_value(name, given)
        values = tuple(given) if isinstance(given, list | tuple) else (given,)
        if row.blank is not None and len(values) > MAX_ADD_ONS:
            raise InputError(
                f"{option(name)} has {len(values)} values. Give at most {MAX_ADD_ONS}."
            )
        return tuple(_checked_value(name, value) for value in values)


def as_request(request: Request | str, options: dict[str, Any]) -> Request:
    """Return a request or a prompt with these options, which may have other programs' names."""
    options = request_fields(options)
    for name in options:
        check_choice("option", name, DEFAULTS)
    if isinstance(request, Request):
        sampler = options.get("sampler")
        if isinstance(sampler, str) and aliases.sampler_and_schedule(sampler)[1]:
            options = {"schedule": None, **options}
        return dataclasses.replace(request, **options)
    if "prompt" in options:
        raise InputError("The prompt is given twice. Leave out the keyword.", field="prompt")
    return Request(request, **options)


def plain_fields(request: Request) -> dict[str, Any]:
    """Return the fields for JSON. A file has only its name, so that no path is given away."""
    fields = vars(request)
    return fields | {n: map_files(fields[n], partial(_file_name, n)) for n in FILE_FIELDS}


def check_side(name: str, side: int, multiple: int) -> None:
    """Raise unless the width or the height is a multiple of what the model needs."""
    if side % multiple:
        below = side - side % multiple
        nearest = " or ".join(str(fit) for fit in (below, below + multiple) if fit)
        raise InputError(
            f"The {name} must be a multiple of {multiple}, not {side}. Use {nearest}.", field=name
        )


def lora_choices(given: Any) -> tuple[tuple[str, float], ...]:
    """Return one LoRA or several as (file, scale) pairs."""
    return _scaled_choices(given, "LoRA", default=1.0, most=MAX_FILES)


def embedding_choices(given: Any) -> tuple[str, ...]:
    """Return one embedding's file or several as a tuple."""
    return tuple(_file(file, "An embedding") for file in _listed(given, "embedding", MAX_FILES))


def checked_scale(scale: Any, title: str = "LoRA") -> float:
    """Return the scale of a LoRA or an add-on, if it is within the limit."""
    if not abs(scale) <= MAX_SCALE:
        raise InputError(
            f"The {title}'s scale must be from -{MAX_SCALE} to {MAX_SCALE}, not {scale}."
        )
    return float(scale)


def canny_thresholds(preparation: str | None) -> tuple[int, int] | None:
    """Return Canny's low and high threshold, or None if the image is taken as it is."""
    if preparation in (None, NONE):
        return None
    if not (match := re.fullmatch(r"canny(?::([0-9]{1,4}):([0-9]{1,4}))?", preparation)):
        raise InputError(
            f"Can't read the control preparation {preparation!r}. Write canny, or give its two "
            "thresholds as in canny:100:200."
        )
    return (int(match[1]), int(match[2])) if match[1] else aliases.CANNY_THRESHOLDS


def _checked_value(name: str, value: Any) -> Any:
    """Return one value of a field, checked against the field's row."""
    row = FIELDS[name]
    if respell := _SPELLINGS.get(name):
        value = respell(value)
    if row.kind is int and row.limits:
        check_whole(option(name), value, int(row.limits[0]), int(row.limits[1]))
        return int(value)  # numpy's integers aren't JSON
    if row.kind is float and row.limits:
        low, high = row.limits
        if not isinstance(value, Real) or not low <= float(value) <= high:
            raise InputError(
                f"{option(name)} must be a number from {low} to {high}, not {value!r}."
            )
        return float(value)
    if row.kind is bool and not isinstance(value, bool):
        raise InputError(f"{option(name)} must be True or False, not {value!r}.")
    if row.kind is Path and not isinstance(value, str | os.PathLike | Image.Image):
        raise InputError(f"{option(name)} must be a path or a PIL image, not {type(value)}.")
    if row.choices:
        check_choice(name.replace("_", " "), value, row.choices)
    elif row.kind is str:
        _check_text(row.label.lower(), value)
    return value


def _check_text(title: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"The {title} must be text, not {type(text).__name__}.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The {title} has over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The {title} holds bytes that aren't text. Set the terminal or file to UTF-8."
        ) from None


def _sampler_and_schedule(sampler: Any, schedule: Any) -> tuple[Any, Any]:
    """Return our names for a sampler and a schedule. The sampler's name may hold both."""
    for name, value in (("sampler", sampler), ("schedule", schedule)):
        if isinstance(value, str) and _LIST.search(value):
            raise InputError(
                f"The {name} {value[:80]!r} is a list, and a request has only one. Give one "
                "name. To compare several, put each in a row of `ortdiffusion batch`.",
                field=name,
            )
    if isinstance(schedule, str):
        schedule = aliases.schedule_name(schedule)
    if not isinstance(sampler, str):
        return sampler, schedule
    own_sampler, implied = aliases.sampler_and_schedule(sampler)
    if implied and schedule not in (None, implied):
        raise InputError(
            f"The sampler {sampler!r} and the schedule {schedule!r} conflict. "
            "Leave out the schedule.",
            field="schedule",
        )
    return own_sampler, implied or schedule


def _scaled_choices(
    given: Any, title: str, default: T, most: int
) -> tuple[tuple[str, float | T], ...]:
    choices = _listed([given] if _is_pair(given) else given, title, most)
    return tuple(_scaled(choice, title, default) for choice in choices)


def _listed(given: Any, title: str, most: int) -> Sequence[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) > most:
        raise InputError(f"{len(items)} {title}s are too many. Use at most {most}.")
    return items


def _is_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], Real | None)


def _scaled(given: Any, title: str, default: T) -> tuple[str, float | T]:
    what = f"Each {title}"
    if _is_pair(given):
        file, scale = given
        return _file(file, what), default if scale is None else checked_scale(scale, title)
    if isinstance(given, str):
        file, _, scale = given.rpartition(":")
        if file and len(scale) < 40 and _SCALE.fullmatch(scale):
            return _file(file, what), checked_scale(float(scale.replace(",", ".")), title)
    return _file(given, what), default


def _file(given: Any, what: str) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{what} must be given as a path, not {type(given).__name__}.")
    return str(os.path.expanduser(given))  # noqa: PTH111 (leaves an unknown ~user alone)


def _file_name(field: str, file: ImageLike) -> str:
    return field if isinstance(file, Image.Image) else PurePath(file).name


def _upscaler(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        resizers = " or ".join(aliases.RESIZERS)
        raise InputError(f"The upscaler must be a model, or {resizers}. Give one.")
    is_resizer = isinstance(given, str) and given.lower() in aliases.RESIZERS
    return str(given).lower() if is_resizer else os.fspath(given)


def _margins(given: Any) -> tuple[int, ...]:
    margins = re.findall(r"[^,;\s]+", given[:100]) if isinstance(given, str) else given
    if not isinstance(margins, list | tuple) or len(margins) != 4:
        raise InputError(
            f"{option('outpaint')} takes four margins in pixels: LEFT,TOP,RIGHT,BOTTOM. Give all."
        )
    margins = [int(n) if isinstance(n, str) and n.isdecimal() else n for n in margins]
    for margin in margins:
        check_whole("A margin of outpaint", margin, 0, MAX_SIDE)
    return tuple(map(int, margins))


def _hyphenated(given: Any) -> str:
    return NONE if given is None else "-".join(str(given)[:40].lower().replace("_", " ").split())


def _control_mode(given: Any) -> str:
    mode = _hyphenated(given)
    return _MODE_ALIASES.get(mode, mode)


def _control_preparation(given: Any) -> str:
    preparation = _hyphenated(given)
    check_choice("control preparation", preparation.partition(":")[0], PREPARATIONS)
    canny_thresholds(preparation)
    return preparation


# The fields whose whole value has a syntax of its own.
_FIELD_READERS: dict[str, Callable[[Any], Any]] = {
    "lora": lora_choices,
    "embedding": embedding_choices,
    "controlnet": partial(_scaled_choices, title="ControlNet", default=None, most=MAX_ADD_ONS),
    "ip_adapter": partial(_scaled_choices, title="IP-Adapter", default=None, most=MAX_ADD_ONS),
    "upscaler": _upscaler,
    "outpaint": _margins,
}
# The fields whose values may be spelt in several ways.
_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "rng": lambda given: aliases.rng_name(given) if isinstance(given, str) else given,
    "control_mode": _control_mode,
    "control_prep": _control_preparation,
}
