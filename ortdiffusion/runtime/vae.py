"""Between the denoiser's latents and pixels from -1 to 1: exactly, or as a quick preview."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, to_image
from ortdiffusion.manifest import VAE_DECODER, VAE_ENCODER
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.vae_tiling import run_vae

_LOG_VARIANCES = (-30, 20)  # as diffusers bounds them
# The preview's palette, in pixels. A decoder gives smaller patches much less of their colour.
_PATCH, _LARGEST_SAMPLE = 48, 384
_LEAST_PATCHES = 16
_LARGEST_GAIN = 1.5


def decode(model: Model, latents: Array) -> Array:
    scale, shift = _scale_and_shift(model, VAE_DECODER)
    downscale = model.recipe.latents.downscale
    return run_vae(model, VAE_DECODER, "latent_sample", latents / scale + shift, 1, downscale)


@dataclass(frozen=True)
class Encoded:
    mean: Array
    deviation: Array | None  # TAESD has none

    def sample(self, noise: Callable[[], Array]) -> Array:
        return self.mean if self.deviation is None else self.mean + self.deviation * noise()


def encode(model: Model, pixels: Array) -> Encoded:
    model.check_has_part(VAE_ENCODER, "start from an image")
    if model.recipe.latents.has_alpha and pixels.shape[1] == 3:  # they are opaque
        pixels = np.concatenate([pixels, np.ones_like(pixels[:, :1])], 1)
    scale, shift = _scale_and_shift(model, VAE_ENCODER)
    parameters = run_vae(model, VAE_ENCODER, "sample", pixels, model.recipe.latents.downscale, 1)
    if parameters.shape[1] == model.recipe.latents.channels:  # a mean, or optimum's own sample
        return Encoded((parameters - shift) * scale, None)
    mean, log_variance = np.split(parameters, 2, axis=1)
    deviation = np.exp(log_variance.clip(*_LOG_VARIANCES) / 2) * scale
    is_tiny = model.manifest.parts[VAE_ENCODER].scaled_latents
    return Encoded((mean - shift) * scale, None if is_tiny else deviation)


def _scale_and_shift(model: Model, part: str) -> Array:
    space, is_scaled = model.recipe.latents, model.manifest.parts[part].scaled_latents
    pair = [[1.0], [0.0]] if is_scaled else [space.scale, space.shift]
    return np.array(pair, np.float32)[..., None, None]


def quick_preview(model: Model, latents: Array) -> Image.Image:
    if "palette" not in model.tables:
        model.tables["palette"] = _fit_palette(model)
    colours = (_with_constant(latents) @ model.tables["palette"]).transpose(0, 3, 1, 2)
    downscale = model.recipe.latents.downscale
    height, width = (side * downscale for side in latents.shape[2:])
    return to_image(colours).resize((width, height), Image.Resampling.BILINEAR)


def _fit_palette(model: Model) -> Array:
    """Fit the mix to one small run of the model's own decoder, so that it suits any VAE."""
    latents, downscale = _flat_patches(model), model.recipe.latents.downscale
    height, width = latents.shape[2:]
    pixels = decode(model, latents).reshape(-1, height, downscale, width, downscale)
    colours = pixels.mean((2, 4)).reshape(-1, height * width).T
    rows = _with_constant(latents).reshape(len(colours), -1)
    palette: Array = np.linalg.lstsq(rows, colours, rcond=None)[0]
    # What a linear mix can't explain, least squares turns towards grey. This undoes that.
    wanted, fitted = _chroma(colours), _chroma(rows @ palette)
    gain = np.square(wanted).sum() / max(np.square(fitted).sum(), 1e-12)
    palette[:, :3] += _chroma(palette) * (min(gain, _LARGEST_GAIN) - 1)
    return palette


def _flat_patches(model: Model) -> Array:
    """Return latents in random patches. There are more patches than channels."""
    space, static = model.recipe.latents, model.manifest.static
    across = math.ceil(math.sqrt(max(2 * space.channels, _LEAST_PATCHES)))
    sides = (static.height, static.width) if static else [min(across * _PATCH, _LARGEST_SAMPLE)] * 2
    height, width = (side // space.downscale for side in sides)
    largest_patch = math.isqrt(height * width // (space.channels + 1))
    patch = max(min(_PATCH // space.downscale, largest_patch), 1)
    shape = (1, space.channels, height, width)
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return values.repeat(patch, 2).repeat(patch, 3)[..., :height, :width]


def _chroma(colours: Array) -> Array:
    chroma: Array = colours[:, :3] - colours[:, :3].mean(1, keepdims=True)
    return chroma


def _with_constant(latents: Array) -> Array:
    """Return the latents channels last, with one more channel that is 1."""
    return np.concatenate([latents, np.ones_like(latents[:, :1])], 1).transpose(0, 2, 3, 1)
