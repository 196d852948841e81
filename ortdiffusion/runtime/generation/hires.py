"""The settings of --hires, and the enlarging between its two passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.manifest import VAE_ENCODER, Recipe
from ortdiffusion.messages import as_flag
from ortdiffusion.options import MAX_SIDE, MAX_STEPS
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.controls import OpenAddOn
from ortdiffusion.runtime.generation.passes import Wording, skipped_steps
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.upscaler import upscaled

HIRES_WORDING = Wording("--hires-steps", "--hires-strength", " in the hires pass")
_LANCZOS, _LATENT = RESIZERS
_SETTINGS = ("hires_strength", "hires_steps", "upscaler")
# Enlarged latents decode to a blocky blur, which takes more noise to hide.
_STRENGTH, _LATENT_STRENGTH = 0.5, 0.7


def check_hires(request: Request, models: Sequence[Model]) -> Request:
    """Return the request with its upscaler named, or for a scale of 0 without hires."""
    if request.hires == 0:
        return replace(request, hires=None, hires_strength=None, hires_steps=None, upscaler=None)
    if request.hires is None:
        if name := next((n for n in _SETTINGS if getattr(request, n) is not None), None):
            raise InputError(f"{as_flag(name)} needs a second pass. Add --hires 2.")
        return request
    if request.hires < 1:
        raise InputError(
            f"--hires {request.hires:g} would shrink the image. Give 1 or more, or 0 for one pass."
        )
    if request.mask is not None or request.outpaint is not None:
        raise InputError(
            "--hires redraws the whole image, and inpainting keeps a part of it. For more detail "
            "under a mask, use --mask-padding. To enlarge the result, give it as --image to a "
            "second run with --hires."
        )
    if static := next((each for each in models if each.manifest.static), None):
        raise InputError(
            f"--hires draws at two sizes, and {static.folder.name} is static, so it has only one. "
            "Export without --static, or draw one pass with --hires 0."
        )
    if request.upscaler != _LATENT and not vae.has_encoder(models[0]):
        raise ModelError(
            f"{models[0].folder} has no {VAE_ENCODER}, so it can't redraw an enlarged image. Use "
            "--upscaler latent, or export the model again, or pack it without --text-only."
        )
    return replace(request, upscaler=request.upscaler or _LANCZOS)


def as_img2img(request: Request, recipe: Recipe) -> Request:
    """Return the second pass's request. By default it has the first's steps, or enough for one."""
    strength = request.hires_strength
    if strength is None:
        strength = _LATENT_STRENGTH if request.upscaler == _LATENT else _STRENGTH
    steps = request.hires_steps
    if steps is None and not recipe.training.fixed_times:
        counts = range(request.steps or 1, MAX_STEPS + 1)
        steps = next((n for n in counts if skipped_steps(n, strength, recipe) < n), request.steps)
    return replace(request, steps=steps, strength=strength)


@dataclass(frozen=True)
class Enlarger:
    model: Model
    size: Size  # that it enlarges to
    is_latent: bool
    upscaler: Model | None

    @classmethod
    def of(cls, model: Model, request: Request, first: Size, open_add_on: OpenAddOn) -> "Enlarger":
        size = first.scaled(request.hires or 1, model.recipe.side_multiple)
        if max(size) > MAX_SIDE:
            most = MAX_SIDE * 100 // max(first) / 100
            raise InputError(
                f"--hires {request.hires:g} would draw {size.width} x {size.height}, and a side "
                f"can have at most {MAX_SIDE} pixels. Use --hires {most:g} or less, or a smaller "
                "--width and --height."
            )
        name = str(request.upscaler)
        upscaler = None if name in RESIZERS else open_add_on(name, "upscaler")
        return cls(model, size, name == _LATENT, upscaler)

    def image(self, image: Image.Image) -> Image.Image:
        if self.upscaler:
            image = upscaled(self.upscaler, image)
        return image.resize(self.size, Image.Resampling.LANCZOS)

    def latents(self, latents: Array) -> Array:
        """Return them resized bilinearly, as the web UI's "Latent" does."""
        patch = FAMILIES[str(self.model.manifest.family)].latent_patch
        channels, height, width = self.model.latent_shape(self.size)
        # Neighbours that share one latent are laid side by side first, or they would be mixed up.
        squares = latents.reshape(-1, patch, patch, *latents.shape[2:]).transpose(0, 3, 1, 4, 2)
        planes = squares.reshape(len(squares), latents.shape[2] * patch, -1).astype(np.float32)
        size = (width * patch, height * patch)
        resized = (Image.fromarray(each).resize(size, Image.Resampling.BILINEAR) for each in planes)
        large: Array = np.stack([np.asarray(each) for each in resized])
        squares = large.reshape(-1, height, patch, width, patch).transpose(0, 2, 4, 1, 3)
        return squares.reshape(1, channels, height, width)
