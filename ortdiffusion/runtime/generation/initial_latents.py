"""Where each image's latents start: pure noise, or a picture under some.

Noise is drawn in diffusers' order: the picture's latents, the noise on them, the masked picture's.
"""

from dataclasses import dataclass

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.generation.source_image import Canvas
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.settings import Settings
from ortdiffusion.runtime.sampling.samplers import Draw
from ortdiffusion.runtime.sampling.schedules import Schedule


@dataclass(frozen=True)
class Start:
    latents: Array
    noise: Array
    picture: Array | None = None
    repainted: Array | None = None  # for each latent
    hints: Array | None = None  # an inpainting UNet's five more channels

    def pinned(self, x: Array, sigma: float) -> Array:
        """The picture outside the mask, as noisy as the rest. Samplers treat each latent alone."""
        if self.repainted is None or self.picture is None:
            return x
        return np.where(self.repainted, x, self.picture + sigma * self.noise)


def starts(
    model: Model, schedule: Schedule, settings: Settings, canvas: Canvas | None, noises: list[Draw]
) -> list[Start]:
    size, step = (settings.width, settings.height), model.recipe.latents.downscale
    takes_hints, own = model.recipe.is_inpainting, settings.supplied.latents

    def first_noise(index: int) -> Array:
        return noises[index]() if own is None else own[index : index + 1]

    if canvas is None:
        hints = None
        if takes_hints:  # all of a blank picture is to be repainted
            blank = vae.encode(model, np.zeros((1, 3, *size[::-1]), np.float32)).mean
            hints = np.concatenate([np.ones_like(blank[:, :1]), blank], 1)
        draws = map(first_noise, range(len(noises)))
        return [Start(each * schedule.noise_scale, each, hints=hints) for each in draws]

    pixels, mask = canvas.pixels(size), canvas.repainted(size)
    has_mask, repainted = canvas.mask is not None, mask[..., ::step, ::step]
    if not repainted.any():
        raise InputError(
            f"The mask marks nothing as wide as {step} pixels. Paint white where the picture "
            "is to change."
        )
    is_from_noise = (has_mask or takes_hints) and settings.strength == 1
    whole = None if is_from_noise and takes_hints else vae.encode(model, pixels)
    masked = vae.encode(model, pixels * ~mask) if takes_hints else None

    def start(index: int, noise: Draw) -> Start:
        picture = whole.sample(noise) if whole else None
        added, hints = first_noise(index), None
        if masked:
            hints = np.concatenate([repainted, masked.sample(noise)], 1, dtype=np.float32)
        elif has_mask and whole:
            whole.sample(noise)  # diffusers samples the masked picture, though it has no use for it
        latents = added * schedule.noise_scale
        if picture is not None and not is_from_noise:
            latents = picture + schedule.levels[0].sigma * added
        return Start(latents, added, picture, repainted if has_mask else None, hints)

    return [start(index, noise) for index, noise in enumerate(noises)]
