"""Telling a user what a file is, when it isn't what its place on the command line calls for."""

import re

from ortdiffusion.errors import ModelError
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint

VAE_PREFIXES = ("first_stage_model.", "vae.")
_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")
# A key that tells each, and what to do with such a file.
_NOT_DENOISERS = {
    r"lora_|\.lora\.|\.hada_w|\.lokr_w": "a LoRA, not a model. Give it to --lora, with a model",
    r"zero_convs\.|controlnet_|control_layers\.": (
        f"a ControlNet, which isn't supported. Use {SUPPORTED}"
    ),
    r"^(emb_params|clip_g)$": "a textual inversion. Give it to `generate --embedding`",
    r"(double|joint|single_transformer)_blocks\.|^(model\.diffusion_model\.)?transformer_blocks": (
        f"of a family that isn't supported, such as FLUX or SD 3. Use {SUPPORTED}"
    ),
}
_NOT_MODELS = _NOT_DENOISERS | {
    r"(input_blocks|down_blocks\.\d\.attentions)\.": (
        "a UNet without a text encoder. Export the model that it was fine-tuned from, with this "
        "file as --checkpoint"
    ),
    r"embed_tokens\.|token_embd\.": (
        "a text encoder alone. Put it in the text_encoder folder of a model, in place of the "
        "weights that are there, and export that"
    ),
    r"^(vae\.|first_stage_model\.)?decoder\.": "a VAE, not a model. Give it to --vae, with a model",
}


def not_a_checkpoint(file: Checkpoint) -> ModelError:
    if file.has("model.diffusion_model.input_blocks.") and _has_encoder(file):
        return ModelError(
            f"{file.label} has a UNet, but one of its text encoders is missing or under names that "
            "aren't known. Use the checkpoint that it was made from."
        )
    unknown = ModelError(f"{file.label} isn't a checkpoint of {SUPPORTED}. Check the file.")
    return _verdict(file, _NOT_MODELS) or unknown


def check_is_denoiser(file: Checkpoint) -> None:
    """Refuse a `--checkpoint` that is something else, or that is more."""
    if file.has("model.diffusion_model.") and _has_encoder(file):
        raise ModelError(
            f"{file.label} is a whole model, and its denoiser alone would make a mix of two. "
            "Give it as the source, and the base model as --config."
        )
    if error := _verdict(file, _NOT_DENOISERS):
        raise error


def _has_encoder(file: Checkpoint) -> bool:
    return any(map(file.has, _ENCODER_PREFIXES))


def _verdict(file: Checkpoint, verdicts: dict[str, str]) -> ModelError | None:
    for mark, verdict in verdicts.items():
        if any(re.search(mark, key) for key in file.tensors):
            return ModelError(f"{file.label} is {verdict}.")
    return None
