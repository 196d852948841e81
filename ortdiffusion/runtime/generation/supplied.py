"""Arrays that a caller supplies in place of noise or of a prompt, under diffusers' names."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError

_RANKS = {"latents": 4, "prompt_embeds": 3, "pooled_prompt_embeds": 2}


@dataclass(frozen=True, eq=False)
class Supplied:
    latents: Array | None = None
    prompt_embeds: Array | None = None
    pooled_prompt_embeds: Array | None = None
    negative_prompt_embeds: Array | None = None
    negative_pooled_prompt_embeds: Array | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> "Supplied":
        """Remove the arrays from `options`, and return checked copies."""
        given = {entry.name: options.pop(entry.name, None) for entry in dataclasses.fields(cls)}
        return cls(**{name: _array(name, v) for name, v in given.items() if v is not None})

    @property
    def names(self) -> list[str]:
        return [name for name, values in vars(self).items() if values is not None]

    def embeds(self, negative: bool) -> Tensors:
        """Return one prompt's embeddings: none, if it is to be encoded."""
        prefix = "negative_" if negative else ""
        names = ("prompt_embeds", "pooled_prompt_embeds")
        return {n: values for n in names if (values := getattr(self, prefix + n)) is not None}

    def check_embeds(self, interface: dict[str, int]) -> None:
        """Raise unless they fit the denoiser's interface."""
        widths = {
            "prompt_embeds": interface.get("encoder_hidden_states", interface.get("prompt_embeds")),
            "pooled_prompt_embeds": interface.get(
                "text_embeds", interface.get("pooled_projections")
            ),
        }
        for embeds in filter(None, map(self.embeds, (False, True))):
            if embeds.keys() != {name for name, width in widths.items() if width}:
                needed = " with ".join(name for name, width in widths.items() if width)
                raise InputError(f"This model takes {needed}. Give what `encode` returns.")
            for name, values in embeds.items():
                check_shape(name, values, [1, *values.shape[1:-1], widths[name] or 0])


def check_shape(name: str, values: Array, shape: list[int]) -> None:
    if list(values.shape) != shape:
        raise InputError(f"{name} has the shape {list(values.shape)}. Give it {shape}.")


def _array(name: str, given: Any) -> Array:
    rank = _RANKS[name.removeprefix("negative_")]
    try:
        values = np.array(given, np.float32)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.ndim != rank or not values.size or not np.isfinite(values).all():
        raise InputError(f"{name} must be an array of finite numbers, with {rank} axes.")
    return values
