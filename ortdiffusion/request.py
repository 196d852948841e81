"""Everything that decides a picture, apart from the model."""

import dataclasses
import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Real
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias, TypeVar

from PIL import Image

from ortdiffusion.aliases import (
    ANY_SEED,
    CANNY_THRESHOLDS,
    RESIZERS,
    RNGS,
    SAMPLERS,
    SCHEDULES,
    own_options,
    rng_name,
    sampler_and_schedule,
    schedule_name,
)
from ortdiffusion.errors import InputError, check_choice, check_whole
from ortdiffusion.files import map_files
from ortdiffusion.imaging.inputs import ImageLike, picture_choices, reference_choices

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


# Text may end in `:SCALE`. A scale of None is the add-on's own.
AddOnChoice: TypeAlias = File | tuple[File, float | None]

MAX_ADD_ONS = 8  # of one kind
NONE = "none"  # holds the place of a ControlNet that needs no mode or preparation
PREPARATIONS = ("canny", NONE)
# The modes of a union ControlNet, in its own order. It takes one signal for some pairs of names.
MODES = ("pose", "depth", "soft-edge", "canny", "normal", "segment", "tile", "repaint")
_MODE_ALIASES = {
    **dict.fromkeys(("openpose",), "pose"),
    **dict.fromkeys(("softedge", "hed", "pidi", "scribble", "ted"), "soft-edge"),
    **dict.fromkeys(("line-art", "lineart", "anime-lineart", "mlsd"), "canny"),
    **dict.fromkeys(("segmentation", "seg"), "segment"),
    **dict.fromkeys(("inpaint",), "repaint"),
}


def controlnet_choices(given: Any) -> tuple[tuple[str, float | None], ...]:
    return scaled_choices(given, "ControlNet", None, MAX_ADD_ONS)


def ip_adapter_choices(given: Any) -> tuple[tuple[str, float | None], ...]:
    return scaled_choices(given, "IP-Adapter", None, MAX_ADD_ONS)


def upscaler_choice(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"The upscaler must be a model, or {' or '.join(RESIZERS)}. Give one.")
    name = os.fspath(given)
    return name.lower() if isinstance(given, str) and name.lower() in RESIZERS else name


def control_modes(name: str, given: Any) -> tuple[str, ...]:
    words = (_word(each) for each in _each(name, given))
    modes = tuple(_MODE_ALIASES.get(word, word) for word in words)
    for mode in modes:
        check_choice("control mode", mode, (*MODES, NONE))
    return modes


def control_preparations(name: str, given: Any) -> tuple[str, ...]:
    preparations = tuple(map(_word, _each(name, given)))
    for preparation in preparations:
        check_choice("control preparation", preparation.partition(":")[0], PREPARATIONS)
        canny_thresholds(preparation)
    return preparations


def canny_thresholds(preparation: str | None) -> tuple[int, int] | None:
    """Return the low and the high one, or None if the picture is taken as it is."""
    if preparation in (None, NONE):
        return None
    if not (stated := re.fullmatch(r"canny(?::([0-9]{1,4}):([0-9]{1,4}))?", preparation)):
        raise InputError(
            f"Can't read the control preparation {preparation!r}. Write canny, or give its two "
            "thresholds as in canny:100:200."
        )
    return (int(stated[1]), int(stated[2])) if stated[1] else CANNY_THRESHOLDS


def shares(name: str, given: Any) -> tuple[float, ...]:
    values = _each(name, given)
    for value in values:
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return tuple(map(float, values))


def _each(name: str, given: Any) -> tuple[Any, ...]:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if len(values) > MAX_ADD_ONS:
        raise InputError(f"{name} has {len(values)} values. Give at most {MAX_ADD_ONS}.")
    return values


def _word(given: Any) -> str:
    return NONE if given is None else "-".join(str(given)[:40].lower().replace("_", " ").split())


MAX_SIDE = 8192
MAX_TOTAL_PIXELS = 1000 * 1024 * 1024  # a result holds all of its images
MAX_PROMPT_CHARACTERS = 100_000
MAX_STEPS = 500  # beyond that, `leading` would repeat timesteps
MAX_GUIDANCE = 1000
MAX_HIRES = 8
MAX_CLIP_SKIP = 12
_LIST = re.compile(r"\w\s*+[,;|]\s*+\w")
_WHOLE_RANGES = {
    "steps": (1, MAX_STEPS),
    "seed": (0, 2**64 - 1),
    "width": (1, MAX_SIDE),
    "height": (1, MAX_SIDE),
    "count": (1, 1000),
    "clip_skip": (1, MAX_CLIP_SKIP),
    "hires_steps": (1, MAX_STEPS),
    "mask_blur": (0, 256),
    "mask_padding": (0, MAX_SIDE),
}
_NUMBER_LIMITS = {
    "guidance": MAX_GUIDANCE,
    "refiner_start": 1,
    "guidance_end": 1,
    "guidance_rescale": 1,
    "strength": 1,
    "hires": MAX_HIRES,
    "hires_strength": 1,
}
# These have one value for each ControlNet, or one for all. Each function checks and lists them.
_LISTED = {
    "control_mode": control_modes,
    "control_prep": control_preparations,
    "control_start": shares,
    "control_end": shares,
}
# The metadata of each field that can name a file. Records, batches and the server go by it.
# "file" says what the file holds. A field that takes several has "as_list", which checks them, and
# one whose files can be found by name has "folder", their place in the models' folder. One that
# names exports has "add_on", their kind.
_PICTURE = {"file": "picture"}
_REFERENCES = {"file": "picture", "as_list": reference_choices}
_LORAS = {"file": "LoRA", "as_list": lora_choices, "folder": "loras"}
_EMBEDDINGS = {"file": "embedding", "as_list": embedding_choices, "folder": "embeddings"}
_CONTROLNETS = {"file": "ControlNet", "as_list": controlnet_choices, "add_on": "controlnet"}
_CONTROL_IMAGES = {"file": "picture", "as_list": partial(picture_choices, title="A control image")}
_IP_ADAPTERS = {"file": "IP-Adapter", "as_list": ip_adapter_choices, "add_on": "ip-adapter"}
_IP_IMAGES = {"file": "picture", "as_list": partial(picture_choices, title="An image prompt")}
_UPSCALER = {"file": "upscaler", "add_on": "upscaler"}
_Pictures: TypeAlias = ImageLike | Sequence[ImageLike]
_AddOns: TypeAlias = AddOnChoice | Sequence[AddOnChoice]


@dataclass(frozen=True)
class Request:
    """One generation. None takes the model's default, or for `seed` a random one."""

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
    image: ImageLike | None = field(default=None, metadata=_PICTURE)
    mask: ImageLike | None = field(default=None, metadata=_PICTURE)
    strength: float | None = None
    lora: LoraChoices | None = field(default=None, metadata=_LORAS)  # None takes the pipeline's
    embedding: File | Sequence[File] | None = field(default=None, metadata=_EMBEDDINGS)
    reference: _Pictures | None = field(default=None, metadata=_REFERENCES)
    controlnet: _AddOns | None = field(default=None, metadata=_CONTROLNETS)
    control_image: _Pictures | None = field(default=None, metadata=_CONTROL_IMAGES)
    control_mode: str | Sequence[str] | None = None
    control_prep: str | Sequence[str] | None = None
    control_start: float | Sequence[float] | None = None
    control_end: float | Sequence[float] | None = None
    ip_adapter: _AddOns | None = field(default=None, metadata=_IP_ADAPTERS)
    ip_image: _Pictures | None = field(default=None, metadata=_IP_IMAGES)
    hires: float | None = None
    hires_strength: float | None = None
    hires_steps: int | None = None
    upscaler: File | None = field(default=None, metadata=_UPSCALER)
    mask_blur: int | None = None
    mask_padding: int | None = None
    outpaint: str | Sequence[int] | None = None  # left, top, right and bottom

    def __post_init__(self) -> None:
        _check_text("prompt", self.prompt)
        if self.negative is not None:
            _check_text("negative prompt", self.negative)
        if isinstance(self.seed, numbers.Integral) and int(self.seed) == ANY_SEED:
            object.__setattr__(self, "seed", None)
        for name, (low, high) in _WHOLE_RANGES.items():
            value = getattr(self, name)
            if value is not None or name == "count":
                check_whole(name, value, low, high)
                object.__setattr__(self, name, int(value))  # numpy's integers aren't JSON
        for name, high in _NUMBER_LIMITS.items():
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, numbers.Real) or not 0 <= float(value) <= high:
                    raise InputError(f"{name} must be a number from 0 to {high}, not {value!r}.")
                object.__setattr__(self, name, float(value))
        for name, listed in _LISTED.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, listed(name, value))
        if self.upscaler is not None:
            object.__setattr__(self, "upscaler", upscaler_choice(self.upscaler))
        if self.outpaint is not None:
            object.__setattr__(self, "outpaint", _margins(self.outpaint))
        for name, marks in FILE_FIELDS.items():
            if (value := getattr(self, name)) is not None and "as_list" in marks:
                object.__setattr__(self, name, marks["as_list"](value))
            elif not isinstance(value, str | os.PathLike | Image.Image | None):
                raise InputError(f"The {name} must be a path or a PIL image, not {type(value)}.")
        self._normalise_sampler()
        if isinstance(self.rng, str):
            object.__setattr__(self, "rng", rng_name(self.rng))
        check_choice("rng", self.rng, RNGS)
        for name in ("fast", "weighting"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}.")

    def _normalise_sampler(self) -> None:
        sampler, schedule = self.sampler, self.schedule
        for name, value in (("sampler", sampler), ("schedule", schedule)):
            if isinstance(value, str) and _LIST.search(value):
                raise InputError(
                    f"The {name} {value[:80]!r} is a list, and a request has only one. Give one "
                    "name. To compare several, put each in a row of `ortdiffusion batch`."
                )
        if isinstance(schedule, str):
            schedule = schedule_name(schedule)
        if isinstance(sampler, str):
            sampler, implied = sampler_and_schedule(sampler)
            if implied and schedule not in (None, implied):
                raise InputError(
                    f"The sampler {self.sampler!r} and the schedule {schedule!r} conflict. "
                    "Leave out the schedule."
                )
            schedule = implied or schedule
        for name, value, known in (
            ("sampler", sampler, SAMPLERS),
            ("schedule", schedule, SCHEDULES),
        ):
            if value is not None:
                check_choice(name, value, known)
            object.__setattr__(self, name, value)


FILE_FIELDS = {f.name: f.metadata for f in dataclasses.fields(Request) if "file" in f.metadata}


def as_request(request: "Request | str", options: dict[str, Any]) -> Request:
    options = own_options(options)
    for name in options:
        check_choice("option", name, [each.name for each in dataclasses.fields(Request)])
    if isinstance(request, Request):
        if isinstance(sampler := options.get("sampler"), str) and sampler_and_schedule(sampler)[1]:
            options = {"schedule": None, **options}
        return dataclasses.replace(request, **options)
    if "prompt" in options:
        raise InputError("The prompt is given twice. Leave out the keyword.")
    return Request(request, **options)


def plain_fields(request: Request) -> dict[str, Any]:
    """Return the fields for JSON. A file has only its name, so that no path is given away."""
    fields = vars(request)
    return fields | {n: map_files(fields[n], partial(_file_name, n)) for n in FILE_FIELDS}


def _file_name(field_name: str, file: ImageLike) -> str:
    return field_name if isinstance(file, Image.Image) else PurePath(file).name


def check_side(name: str, side: int, multiple: int) -> None:
    if side % multiple:
        below = side - side % multiple
        nearest = " or ".join(str(fit) for fit in (below, below + multiple) if fit)
        raise InputError(f"The {name} must be a multiple of {multiple}, not {side}. Use {nearest}.")


def _margins(given: Any) -> tuple[int, ...]:
    margins = re.findall(r"[^,;\s]+", given[:100]) if isinstance(given, str) else given
    if not isinstance(margins, list | tuple) or len(margins) != 4:
        raise InputError("outpaint takes four margins in pixels: LEFT,TOP,RIGHT,BOTTOM. Give all.")
    margins = [int(n) if isinstance(n, str) and n.isdecimal() else n for n in margins]
    for margin in margins:
        check_whole("A margin of outpaint", margin, 0, MAX_SIDE)
    return tuple(map(int, margins))


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"The {name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The {name} has over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The {name} holds bytes that aren't text. Set the terminal or file to UTF-8."
        ) from None
