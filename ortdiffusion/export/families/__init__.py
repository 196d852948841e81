"""A family says which networks a model has, and how stock diffusers runs it."""

from ortdiffusion.export.families.family import Family
from ortdiffusion.export.families.sd import StableDiffusion
from ortdiffusion.export.families.sdxl import StableDiffusionXL
from ortdiffusion.export.families.z_image import ZImage

# By the `_class_name` in a model's index.
FAMILIES: dict[str, type[Family]] = {
    pipeline: family
    for family in (StableDiffusion, StableDiffusionXL, ZImage)
    for pipeline in family.pipelines
}
