"""A family turns prompts into conditioning, and says how its denoiser is called."""

from collections.abc import Callable
from typing import NamedTuple

from ortdiffusion.runtime.arrays import Predict, Tensors
from ortdiffusion.runtime.families import sd, sdxl, z_image
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.settings import Settings


class Family(NamedTuple):
    encode: Callable[[Model, str, bool, int | None], Tensors]  # with weighting and a clip skip
    prepare: Callable[[Model, Settings], Predict]


FAMILIES: dict[str | None, Family] = {
    "sd": Family(sd.encode, sd.prepare),
    "sdxl": Family(sdxl.encode, sdxl.prepare),
    "z-image": Family(z_image.encode, z_image.prepare),
}
