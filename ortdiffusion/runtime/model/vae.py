"""Between the denoiser's latents and pixels from -1 to 1."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ortdiffusion.errors import ModelError, OutOfMemoryError
from ortdiffusion.manifest import VAE_DECODER, VAE_ENCODER
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.model.tiles import in_tiles

log = logging.getLogger(__name__)

# In latents of up to 8 pixels. Usual sizes run whole, since tiles don't give diffusers' picture.
LARGEST_WHOLE_AREA = 136 * 136
TILE = 104
_SMALLEST_TILE = 24
_USUAL_DOWNSCALE = 8
_LOG_VARIANCES = (-30, 20)  # as diffusers bounds them


def decode(model: Model, latents: Array) -> Array:
    scale, shift = _scale_and_shift(model, VAE_DECODER)
    downscale = model.recipe.latents.downscale
    return _run(model, VAE_DECODER, "latent_sample", latents / scale + shift, 1, downscale)


@dataclass(frozen=True)
class Encoded:
    mean: Array
    deviation: Array | None  # TAESD has none

    def sample(self, noise: Callable[[], Array]) -> Array:
        return self.mean if self.deviation is None else self.mean + self.deviation * noise()


def has_encoder(model: Model) -> bool:
    return (model.folder / VAE_ENCODER).is_dir()


def encode(model: Model, pixels: Array) -> Encoded:
    if not has_encoder(model):
        raise ModelError(
            f"{model.folder} has no {VAE_ENCODER}, so it can't start from an image. "
            "Export the model again, or pack it without --text-only."
        )
    if model.recipe.latents.has_alpha and pixels.shape[1] == 3:  # they are opaque
        pixels = np.concatenate([pixels, np.ones_like(pixels[:, :1])], 1)
    scale, shift = _scale_and_shift(model, VAE_ENCODER)
    parameters = _run(model, VAE_ENCODER, "sample", pixels, model.recipe.latents.downscale, 1)
    if parameters.shape[1] == model.recipe.latents.channels:  # a mean, or optimum's own sample
        return Encoded((parameters - shift) * scale, None)
    mean, log_variance = np.split(parameters, 2, axis=1)
    deviation = np.exp(log_variance.clip(*_LOG_VARIANCES) / 2) * scale
    is_tiny = model.manifest.parts[VAE_ENCODER].scaled_latents
    return Encoded((mean - shift) * scale, None if is_tiny else deviation)


def _scale_and_shift(model: Model, part: str) -> Array:
    space = model.recipe.latents
    pair = (
        [[1.0], [0.0]] if model.manifest.parts[part].scaled_latents else [space.scale, space.shift]
    )
    return np.array(pair, np.float32)[..., None, None]


def _run(model: Model, part: str, name: str, values: Array, scale_in: int, scale_out: int) -> Array:
    def whole(piece: Array) -> Array:
        outputs: Tensors = model.run(part, {name: piece})
        (output,) = outputs.values()
        return output

    if model.manifest.static:
        return whole(values)
    height, width = (side // scale_in for side in values.shape[2:])
    unit = max(model.recipe.latents.downscale // _USUAL_DOWNSCALE, 1)
    tile = TILE // unit if height * width * unit**2 > LARGEST_WHOLE_AREA else None
    while True:
        try:
            return in_tiles(whole, values, tile, scale_in, scale_out) if tile else whole(values)
        except OutOfMemoryError:
            tile = min(tile or max(height, width), TILE // unit) * 2 // 3
            if tile * unit < _SMALLEST_TILE:
                raise
        log.warning("The %s ran out of memory: trying again in smaller tiles.", part)
        model.pool.unload()
