"""A source that is one network, not a whole model."""

from pathlib import Path

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.families.contents import Contents
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.qwen3 import Qwen3Text
from ortdiffusion.export.networks.unet import UNet
from ortdiffusion.export.networks.vae import VaeDecoder, VaeEncoder
from ortdiffusion.export.networks.z_transformer import TRAINED_SIZE, ZTransformer
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.source import Component, Source, not_a_model

_DOWNSCALE = 8  # of every supported family
_XL_POOLED_WIDTH = 1280


def read_bare(source: Source, options: ExportOptions) -> Contents:
    if "config.json" not in source.files:
        raise not_a_model(source.label, source.files, source.folder)
    component = Component(source)
    kind = component.class_name
    known = (entry for start, entry in _KINDS.items() if kind.startswith(start))
    if (entry := next(known, None)) is None:
        raise ModelError(
            f"{source.label} is a {kind}, which isn't supported. Use {SUPPORTED}, "
            "or a network from one of them."
        )
    parts, read = entry
    if options.only is None or options.only not in parts:
        flags = " or ".join(f"--only {part}" for part in parts)
        raise InputError(f"{source.label} is a bare {kind}, not a whole model. Use {flags}.")
    if options.vae:
        raise InputError(f"--vae conflicts with {source.label}, itself a VAE. Leave it out.")
    return read(component, options.only, options)


def _clip(component: Component, part: str, options: ExportOptions) -> Contents:
    projected = component.class_name.endswith("WithProjection") or part == "text_encoder_2"
    encoder = ClipText(component, _tokenizer_beside(component), projected)
    return Contents({part: encoder}, _DOWNSCALE, (512, 512))


def _qwen3(component: Component, part: str, options: ExportOptions) -> Contents:
    encoder = Qwen3Text(component, _tokenizer_beside(component))
    return Contents({part: encoder}, _DOWNSCALE, TRAINED_SIZE)


def _unet(component: Component, part: str, options: ExportOptions) -> Contents:
    config = component.config
    ids_width = (config.get("projection_class_embeddings_input_dim") or 0) - _XL_POOLED_WIDTH
    is_refiner = ids_width == 5 * (config.get("addition_time_embed_dim") or 0)
    unet = UNet(component, time_id_count=5 if is_refiner else 6)
    return Contents({part: unet}, _DOWNSCALE, unet.trained_size(_DOWNSCALE))


def _transformer(component: Component, part: str, options: ExportOptions) -> Contents:
    return Contents({part: ZTransformer(component, options)}, _DOWNSCALE, TRAINED_SIZE)


def _vae(component: Component, part: str, options: ExportOptions) -> Contents:
    vae = (VaeDecoder if part == "vae_decoder" else VaeEncoder)(component)
    return Contents({part: vae}, vae.downscale, vae.sample_size(1))


def _tokenizer_beside(component: Component) -> Path:
    folder = component.source.folder
    return folder.with_name(folder.name.replace("text_encoder", "tokenizer"))


# By how the class's name starts: the parts that it can be, and its reader.
_KINDS = {
    ("CLIPModel", "CLIPTextModel"): (("text_encoder", "text_encoder_2"), _clip),
    ("Qwen3ForCausalLM", "Qwen3Model"): (("text_encoder",), _qwen3),
    ("UNet2DConditionModel",): (("unet",), _unet),
    ("ZImageTransformer2DModel",): (("transformer",), _transformer),
    ("Autoencoder",): (("vae_decoder", "vae_encoder"), _vae),
}
