"""Refusing a VAE whose latents aren't the denoiser's. Shapes and configs often can't tell."""

import contextlib
from collections.abc import Mapping

import torch

from ortdiffusion.errors import ModelError
from ortdiffusion.export.contents import other_family
from ortdiffusion.export.models import FAMILIES
from ortdiffusion.export.models.family import COLOURS, FamilySource
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.networks.vae import Vae, mean_latents
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.diffusers_pipeline import scale_and_shift
from ortdiffusion.manifest import VAE_DECODER, VAE_ENCODER, LatentSpace, Manifest

_PATCH = 48  # the side of each colour, in pixels
_LEAST_LIKENESS = 0.85  # a cosine, so that a decoder's contrast doesn't count


def check_vae_family(plan: Plan, existing: Manifest | None) -> None:
    """Raise if a VAE that replaces the model's own, or that of `existing`, doesn't suit it."""
    contents = plan.contents
    own, vae = contents.replaced_vae, contents.networks.get(VAE_DECODER)
    name = contents.family_name or (existing and existing.family)
    family = next((each for each in FAMILIES if each.name == name), None)
    is_exported = any(contents.networks[part].role == "vae" for part in plan.parts)
    if not (family and isinstance(vae, Vae) and is_exported and (own or not contents.family)):
        return
    if (found := _family_of(vae)) and found is not family:
        raise other_family(vae, found, "it decodes that family's latents", family)
    if own and contents.recipe and not (found and own[VAE_DECODER].component.pending_downloads()):
        latents = _own_latents(own, contents.recipe.latents, family)
        if latents is not None and not _decodes(vae, latents, contents.recipe.latents):
            raise ModelError(
                f"{vae.component.label} doesn't decode the latents of this model's own VAE, and "
                "would scramble its colours. Leave out --vae, or use one that was made for it."
            )


def _family_of(vae: Vae) -> type[FamilySource] | None:
    for family in FAMILIES:
        known, scale = torch.tensor(family.colour_latents), family.vae_scale
        if scale and known.shape[1:] == (vae.channels,):
            space = LatentSpace(vae.channels, vae.downscale, [scale], [family.vae_shift])
            if _decodes(vae, _in_patches(known, _PATCH // vae.downscale), space):
                return family
    return None


def _own_latents(
    own: Mapping[str, Vae], space: LatentSpace, family: type[FamilySource]
) -> torch.Tensor | None:
    """Return the denoiser's latents for the colours, unless its VAE is missing, broken or wrong."""
    encoder, decoder = own[VAE_ENCODER], own[VAE_DECODER]
    pixels = _in_patches(torch.tensor(COLOURS), _PATCH)
    opaque = torch.ones_like(pixels[:, : encoder.pixel_channels - 3])
    with contextlib.suppress(ModelError), torch.no_grad():
        latents = mean_latents(encoder, load_streaming(encoder), torch.cat([pixels, opaque], 1))
        scale, shift = scale_and_shift(space, encoder.is_tiny)
        latents = (latents - shift) * scale
        if _decodes(decoder, latents, space) and _family_of(decoder) in (None, family):
            return latents
    return None


def _decodes(vae: Vae, latents: torch.Tensor, space: LatentSpace) -> bool:
    """Return whether the decoder turns these latents, which are a denoiser's, into the colours."""
    scale, shift = scale_and_shift(space, vae.is_tiny)
    with torch.no_grad():
        inputs = {"latent_sample": latents / scale + shift}
        pixels = vae.reference.run(load_streaming(vae), inputs)["sample"][0, :3]
    middle = slice(_PATCH // 4, -_PATCH // 4)
    colours = pixels.reshape(3, 2, _PATCH, 2, _PATCH)[:, :, middle, :, middle].mean((2, 4))
    likeness = torch.cosine_similarity(colours.flatten(), torch.tensor(COLOURS).T.flatten(), 0)
    return bool(likeness > _LEAST_LIKENESS)


def _in_patches(values: torch.Tensor, side: int) -> torch.Tensor:
    """Return a map of 2 x 2 flat patches, one for each row of `values`."""
    return values.T.reshape(1, -1, 2, 2).repeat_interleave(side, 2).repeat_interleave(side, 3)
