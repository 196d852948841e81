"""Telling a user what a file is, when it isn't what its place on the command line calls for."""

import re
from collections.abc import Collection

from ortdiffusion.errors import ModelError
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.presets import SUPPORTED, UNSUPPORTED

DENOISER_PREFIX = "model.diffusion_model."  # in a file with several networks
_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")
# A key that tells each, and what to do with such a file.
_NOT_DENOISERS = {
    r"lora_|\.lora\.|\.hada_w|\.lokr_w": "a LoRA, not a model. Give it to --lora, with a model",
    r"^(emb_params|clip_g)$": "a textual inversion. Give it to `generate --embedding`",
}
_TRANSFORMER = (
    r"(double|joint|single_transformer)_blocks\.|^(model\.diffusion_model\.)?transformer_blocks"
)
_CONTROLNET = r"zero_convs\.|controlnet_|control_layers\."
_NOT_FINE_TUNES = _NOT_DENOISERS | {
    _CONTROLNET: "a ControlNet. Export it by itself, and give that to `generate --controlnet`",
    _TRANSFORMER: "of another family than this model. Export from the one that it was tuned from",
}
_NOT_MODELS = _NOT_DENOISERS | {
    _CONTROLNET: "a ControlNet of no known layout. Use one for Stable Diffusion, SDXL or Z-Image",
    _TRANSFORMER: (
        f"of a family that isn't supported, such as {UNSUPPORTED}, or has only some of a model's "
        f"layers. Use {SUPPORTED}, and give a file with only some layers to --checkpoint"
    ),
    r"(input_blocks|down_blocks\.\d\.attentions)\.": (
        "a UNet without a text encoder. Export the model that it was fine-tuned from, with this "
        "file as --checkpoint"
    ),
    r"embed_tokens\.|token_embd\.|^shared\.weight$": (
        "a text encoder alone. Put it in that encoder's folder of a model, text_encoder or "
        "text_encoder_2, in place of the weights that are there, and export that"
    ),
    r"^(vae\.|first_stage_model\.)?decoder\.": "a VAE, not a model. Give it to --vae, with a model",
}


def vae_prefix(file: Checkpoint) -> str:
    return "first_stage_model." if file.has("first_stage_model.") else "vae."


def not_a_checkpoint(file: Checkpoint) -> ModelError:
    if any(
        f.has(f"{DENOISER_PREFIX}input_blocks.") and _has_encoder(f) for f in file.unwrappings()
    ):
        return ModelError(
            f"{file.label} has a UNet, but one of its text encoders is missing or under names that "
            "aren't known. Use the checkpoint that it was made from."
        )
    unknown = ModelError(f"{file.label} isn't a checkpoint of {SUPPORTED}. Check the file.")
    return _identify(file, _NOT_MODELS) or unknown


def check_is_denoiser(file: Checkpoint, parameters: Collection[str]) -> None:
    """Refuse a `--checkpoint` that isn't just weights for the denoiser with these parameters."""
    if any(each.has(DENOISER_PREFIX) and _has_encoder(each) for each in file.unwrappings()):
        raise ModelError(
            f"{file.label} is a whole model, and its denoiser alone would make a mix of two. "
            "Give it as the source, and the base model as --config."
        )
    marks = {m: kind for m, kind in _NOT_FINE_TUNES.items() if not _has_mark(parameters, m)}
    if error := _identify(file, marks):
        raise error


def _has_encoder(file: Checkpoint) -> bool:
    return any(map(file.has, _ENCODER_PREFIXES))


def _identify(file: Checkpoint, kinds: dict[str, str]) -> ModelError | None:
    names = [name for each in file.unwrappings() for name in each.tensors]
    found = (kind for mark, kind in kinds.items() if _has_mark(names, mark))
    return next((ModelError(f"{file.label} is {kind}.") for kind in found), None)


def _has_mark(names: Collection[str], mark: str) -> bool:
    return any(re.search(mark, name) for name in names)
