"""Everything that decides a picture, apart from the model."""

import dataclasses
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ortdiffusion.errors import InputError, check_choice, check_whole
from ortdiffusion.runtime.samplers import SAMPLERS
from ortdiffusion.runtime.schedules import SCHEDULES

MAX_SIDE = 8192
MAX_PROMPT_CHARACTERS = 100_000
MAX_GUIDANCE = 1000
_WHOLE_RANGES = {
    "steps": (1, 500),  # beyond that, `leading` has no room between its timesteps
    "seed": (0, 2**64 - 1),
    "width": (1, MAX_SIDE),
    "height": (1, MAX_SIDE),
    "count": (1, 1000),
}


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
    fast: bool = False

    def __post_init__(self) -> None:
        _check_text("prompt", self.prompt)
        if self.negative is not None:
            _check_text("negative prompt", self.negative)
        for name, (low, high) in _WHOLE_RANGES.items():
            value = getattr(self, name)
            if value is not None or name == "count":
                check_whole(name, value, low, high)
                object.__setattr__(self, name, int(value))  # numpy's integers aren't JSON
        for name, high in (("guidance", MAX_GUIDANCE), ("refiner_start", 1), ("guidance_end", 1)):
            value = getattr(self, name)
            if value is not None:
                if not isinstance(value, numbers.Real) or not 0 <= float(value) <= high:
                    raise InputError(f"{name} must be a number from 0 to {high}, not {value!r}.")
                object.__setattr__(self, name, float(value))
        if self.sampler is not None:
            check_choice("sampler", self.sampler, SAMPLERS)
        if self.schedule is not None:
            check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("rng", self.rng, ("cpu",))
        if not isinstance(self.fast, bool):
            raise InputError(f"fast must be True or False, not {self.fast!r}.")


def as_request(request: "Request | str", options: dict[str, Any]) -> Request:
    for name in options:
        check_choice("option", name, [field.name for field in dataclasses.fields(Request)])
    if isinstance(request, Request):
        return dataclasses.replace(request, **options)
    return Request(request, **options)


def check_side(name: str, side: int, multiple: int) -> None:
    if side % multiple:
        below = side - side % multiple
        nearest = " or ".join(str(fit) for fit in (below, below + multiple) if fit)
        raise InputError(f"The {name} must be a multiple of {multiple}, not {side}. Use {nearest}.")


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
