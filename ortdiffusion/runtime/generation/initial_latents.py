"""Where each image's latents start, and what inpainting keeps of the source image.

Noise is drawn in diffusers' order: the source's latents, the noise on them, the masked source's.
"""

from dataclasses import dataclass, replace

import numpy as np

from ortdiffusion.arrays import Array, to_pixels
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.plan import Pass
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.sampling.noise import NOISES
from ortdiffusion.runtime.sampling.samplers import Draw
from ortdiffusion.runtime.source_image import SourceImage, refuse_empty_mask

# Up to this, diffusers reads a latent's mask from its first pixel, and beyond from its middle.
_CORNER_DOWNSCALE = 8


@dataclass(frozen=True)
class InitialLatents:
    latents: Array
    noise: Array  # what was added to them
    more_noise: Draw  # the rest of this image's stream, for the sampler
    source: Array | None = None
    mask: Array | None = None  # true for each latent that is repainted
    mask_channels: Array | None = None  # the mask and the masked source, for an inpainting model

    def for_model(self, model: Model) -> "InitialLatents":
        """Keep the mask as channels for an inpainting model, or else to restore the source."""
        if model.recipe.is_inpainting:
            return replace(self, mask=None)
        return replace(self, mask_channels=None)

    def with_mask_channels(self, x: Array) -> Array:
        return x if self.mask_channels is None else np.concatenate([x, self.mask_channels], 1)

    def restore_unmasked(self, x: Array, sigma: float) -> Array:
        """Put the source outside the mask, as noisy as the rest. The first step needs none."""
        if self.mask is None or self.source is None or x is self.latents:
            return x
        return np.where(self.mask, x, self.source + sigma * self.noise)


def initial_latents(
    request: Request,
    pass_: Pass,
    seeds: list[int],
    origin: SourceImage | Array | None,
    own_noise: Array | None = None,
) -> list[InitialLatents]:
    """Return each seed's start: noise alone, or on a source image or clean latents as `origin`.

    `own_noise` is the caller's, with a row for each seed.
    """
    model, size, schedule = pass_.model, pass_.size, pass_.schedule
    step, is_inpainting = model.recipe.latents.downscale, model.recipe.is_inpainting
    noises = [NOISES[request.rng](seed, (1, *model.latent_shape(size))) for seed in seeds]

    def first_noise(index: int) -> Array:
        return noises[index]() if own_noise is None else own_noise[index : index + 1]

    if not isinstance(origin, SourceImage):
        channels = None
        if is_inpainting:  # all of a blank image is to be repainted
            blank = vae.encode(model, np.zeros((1, 3, size.height, size.width), np.float32)).mean
            channels = np.concatenate([np.ones_like(blank[:, :1]), blank], 1)
        sigma = schedule.noise_scale if origin is None else schedule.levels[0].sigma
        clean = 0 if origin is None else origin
        return [
            InitialLatents(clean + sigma * added, added, noise, mask_channels=channels)
            for added, noise in zip(map(first_noise, range(len(noises))), noises, strict=True)
        ]

    pixels, pixel_mask = to_pixels(origin.resized(size)), origin.repainted(size)
    first = step // 2 if step > _CORNER_DOWNSCALE else 0
    has_mask, mask = origin.mask is not None, pixel_mask[..., first::step, first::step]
    if not mask.any():
        refuse_empty_mask(request, f"{step} pixels")
    strength = request.hires_strength if pass_.enlarger else request.strength
    is_from_noise = (has_mask or is_inpainting) and strength == 1
    whole = None if is_from_noise and is_inpainting else vae.encode(model, pixels)
    masked = vae.encode(model, pixels * ~pixel_mask) if is_inpainting else None

    def start(index: int, noise: Draw) -> InitialLatents:
        source = whole.sample(noise) if whole else None
        added, channels = first_noise(index), None
        if masked:
            channels = np.concatenate([mask, masked.sample(noise)], 1, dtype=np.float32)
        elif has_mask and whole:
            whole.sample(noise)  # diffusers samples the masked source, though it has no use for it
        latents = added * schedule.noise_scale
        if source is not None and not is_from_noise:
            latents = source + schedule.levels[0].sigma * added
        return InitialLatents(latents, added, noise, source, mask if has_mask else None, channels)

    return [start(index, noise) for index, noise in enumerate(noises)]
