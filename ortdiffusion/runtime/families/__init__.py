"""A family says how a model encodes a prompt, and what its denoiser is given."""

from ortdiffusion.runtime.families import stable_diffusion, z_image

FAMILIES = {
    family.name: family for family in (stable_diffusion.SD, stable_diffusion.SDXL, z_image.Z_IMAGE)
}
