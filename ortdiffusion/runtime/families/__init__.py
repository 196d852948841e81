"""A family turns prompts into conditioning, and says how its denoiser is called."""

from collections.abc import Callable

from ortdiffusion.runtime.arrays import Predict
from ortdiffusion.runtime.families import sd, sdxl, z_image
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.settings import Settings

FAMILIES: dict[str | None, Callable[[Model, Settings], Predict]] = {
    "sd": sd.prepare,
    "sdxl": sdxl.prepare,
    "z-image": z_image.prepare,
}
