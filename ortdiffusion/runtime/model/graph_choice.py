"""Which of a part's graphs a provider opens."""

from ortdiffusion.manifest import LORA_VARIANT, Manifest, Part, variant_of
from ortdiffusion.runtime.providers.table import Provider


def file_to_open(
    manifest: Manifest, part: str, file: str, provider: Provider, is_adapted: bool
) -> str:
    """Return the variant of a graph's file that suits the provider, or else the file itself."""
    variants = (provider.variant_for(manifest.parts[part]), LORA_VARIANT if is_adapted else None)
    names = (variant_of(file, variant) for variant in variants if variant)
    return next((name for name in names if f"{part}/{name}" in manifest.files), file)


def runs_in_stages(part: Part, provider: Provider) -> bool:
    """Tell whether a denoiser's stages take its place."""
    # Without device buffers, features would cross to the host and back between stages.
    stays_on_device = provider.device is not None or not provider.is_gpu
    return part.has_stages and part.cfg == "host" and stays_on_device
