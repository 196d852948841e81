"""A family says how a model encodes a prompt, and what its denoiser is given."""

from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Family
from ortdiffusion.runtime.models.flux import FLUX, FLUX_NAMING
from ortdiffusion.runtime.models.flux2 import FLUX2, FLUX2_NAMING
from ortdiffusion.runtime.models.qwen_image import (
    OLDER_QWEN_IMAGE_NAMING,
    QWEN_IMAGE,
    QWEN_IMAGE_NAMING,
)
from ortdiffusion.runtime.models.stable_diffusion import SD, SDXL, STABLE_DIFFUSION_NAMING
from ortdiffusion.runtime.models.z_image import Z_IMAGE, Z_IMAGE_NAMING

FAMILIES = {family.name: family for family in (SD, SDXL, Z_IMAGE, FLUX2, QWEN_IMAGE, FLUX)}
NAMINGS = (
    Z_IMAGE_NAMING,
    STABLE_DIFFUSION_NAMING,
    FLUX2_NAMING,
    FLUX_NAMING,
    QWEN_IMAGE_NAMING,
    OLDER_QWEN_IMAGE_NAMING,
)


def family_of(model: Model) -> Family:
    return FAMILIES[str(model.manifest.family)]
