"""Checkpoints in one file, as the web UIs use them. Their configs come from elsewhere."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from diffusers.loaders import single_file_utils as converters

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export.checkpoints import Checkpoint
from ortdiffusion.export.networks.layers import Module
from ortdiffusion.export.networks.network import SUPPORTED
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.scheduler import PREDICTION_TYPES
from ortdiffusion.export.sources import INDEX_FILE, NOTES_FILE, Source, open_source
from ortdiffusion.runtime.scheduler_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_UNET, _UNET_CONFIG = "model.diffusion_model.", "unet/config.json"
_SD2_SIDES = {"epsilon": 64, "v": 96}  # in latents


class _Layout(NamedTuple):
    title: str
    preset: str
    encoders: dict[str, str]  # where each is, by part


_LAYOUTS = (
    _Layout("SD 1.x", "sd15", {"text_encoder": "cond_stage_model.transformer."}),
    _Layout("SD 2", "sd21", {"text_encoder": "cond_stage_model.model."}),
    _Layout(
        "SDXL",
        "sdxl",
        {
            "text_encoder": "conditioner.embedders.0.transformer.",
            "text_encoder_2": "conditioner.embedders.1.model.",
        },
    ),
    _Layout("SDXL's refiner", "sdxl-refiner", {"text_encoder_2": "conditioner.embedders.0.model."}),
)
# A key that tells each, and what to do with such a file.
_NOT_MODELS = {
    r"lora_|\.lora\.|\.hada_w|\.lokr_w": "a LoRA, not a model. Give it to --lora, with a model",
    r"zero_convs\.|controlnet_": f"a ControlNet, which isn't supported. Use {SUPPORTED}",
    r"^(emb_params|clip_g)$": "a textual inversion. Give it to `generate --embedding`",
    r"(input_blocks|down_blocks\.\d\.attentions)\.": (
        "a UNet without a text encoder. Use the whole checkpoint"
    ),
    r"cap_embedder\.": "Z-Image's transformer alone. Export z-image-turbo with it as --checkpoint",
    r"^(vae\.|first_stage_model\.)?decoder\.": "a VAE, not a model. Give it to --vae, with a model",
}


class SingleFile:
    def __init__(self, path: Path) -> None:
        self._name, self._checkpoint = path.name, Checkpoint([path])
        self.layout = self._recognise()

    def converted(self, subfolder: str, skeleton: Module) -> Checkpoint:
        """One network's tensors under diffusers' names. They stay views of the mapped file."""
        stored, prefix = self._checkpoint.stored, self.layout.encoders.get(subfolder, "")
        try:
            if subfolder == "unet":
                tensors = converters.convert_ldm_unet_checkpoint(stored, skeleton.config)
            elif subfolder == "vae":
                if not self._has("first_stage_model."):
                    raise ModelError(f"{self._name} has no VAE. Add one with --vae.")
                vae = {k: v for k, v in stored.items() if k.startswith("first_stage_model.")}
                tensors = converters.convert_ldm_vae_checkpoint(vae, skeleton.config)
            elif prefix.endswith(".transformer."):
                tensors = converters.convert_ldm_clip_checkpoint(stored)
            else:
                tensors = converters.convert_open_clip_checkpoint(skeleton, stored, prefix)
                if (linear := stored.get(f"{prefix}text_projection.weight")) is not None:
                    tensors["text_projection.weight"] = linear
        except KeyError as error:
            raise ModelError(
                f"{self._name} lacks {error}. Get it again, or check --config."
            ) from None
        return Checkpoint([], {name: each for name, each in tensors.items() if each is not None})

    def edits(self, configs: Source, prediction: str | None) -> dict[str, dict[str, Any]]:
        """Where this file differs from the model that the configs came with."""
        shapes, unet = self._checkpoint.shapes, configs.read_json(_UNET_CONFIG)
        width = next((s[1] for name, s in shapes.items() if name.endswith("attn2.to_k.weight")), 0)
        if width != unet.get("cross_attention_dim"):
            raise ModelError(
                f"{self._name} is {self.layout.title}, and {configs.label} has the configs of "
                f"another model. Use --config {self.layout.preset}, or a copy of its configs."
            )
        channels = shapes[f"{_UNET}input_blocks.0.0.weight"][1]
        edits: dict[str, dict[str, Any]] = {_UNET_CONFIG: {"in_channels": channels}}
        log.info("%s is %s%s.", self._name, self.layout.title, ", for inpainting" * (channels == 9))
        prediction = prediction or self._marked_prediction() or self._guess(configs, channels)
        edits[SCHEDULER_FILE] = {"prediction_type": PREDICTION_TYPES[prediction]}
        if self.layout.preset == "sd21" and unet.get("sample_size") in _SD2_SIDES.values():
            edits[_UNET_CONFIG]["sample_size"] = _SD2_SIDES[prediction]
        if "ztsnr" in shapes:  # its first step must be pure noise (Lin et al. 2023)
            log.info("It is marked ztsnr: its schedule ends at zero signal.")
            edits[SCHEDULER_FILE] |= {
                "_class_name": "EulerDiscreteScheduler",
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
            }
        return edits

    def _marked_prediction(self) -> str | None:
        stated = self._checkpoint.metadata.get("modelspec.prediction_type")
        marked = "v" if "v_pred" in self._checkpoint.shapes else stated
        if marked not in PREDICTION_TYPES:
            return None
        log.info("It is marked as %s-prediction.", marked)
        return marked

    def _guess(self, configs: Source, channels: int) -> str:
        stated = configs.read_json(SCHEDULER_FILE).get("prediction_type")
        is_v = stated == PREDICTION_TYPES["v"] and channels != 9  # SD 2's inpainting is epsilon
        guess, other = ("v", "epsilon") if is_v else ("epsilon", "v")
        log.log(
            logging.WARNING if self.layout.preset == "sd21" else logging.INFO,
            "The file doesn't state its prediction type, so %s is a guess. If its pictures are "
            "noise or blotches, export it with --prediction-type %s.",
            *(guess, other),
        )
        return guess

    def _recognise(self) -> _Layout:
        if f"{_UNET}input_blocks.0.0.weight" in self._checkpoint.shapes:
            for layout in _LAYOUTS:
                if all(map(self._has, layout.encoders.values())):
                    return layout
        for mark, verdict in _NOT_MODELS.items():
            if any(re.search(mark, name) for name in self._checkpoint.shapes):
                raise ModelError(f"{self._name} is {verdict}.")
        raise ModelError(f"{self._name} isn't a checkpoint of SD 1.x, 2.x or XL. Check the file.")

    def _has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._checkpoint.shapes)


def open_single_file(path: Path, options: ExportOptions) -> Source:
    if options.revision:
        raise ModelError(f"--revision is for hub models, and {path} is a file. Leave it out.")
    file = SingleFile(path)
    try:
        configs = open_source(options.config or file.layout.preset, None, options.offline)
    except (ModelError, DownloadError) as error:
        if options.config:
            raise
        raise type(error)(
            f"{path.name} is {file.layout.title}, and needs its configs. {error} Or name a folder "
            "that has them with --config."
        ) from error
    if INDEX_FILE not in configs.files:
        raise ModelError(f"{configs.label} has no {INDEX_FILE}. Give --config a whole model's.")
    edits = file.edits(configs, options.prediction_type)
    if configs.preset and configs.preset.notes:
        edits[NOTES_FILE] = configs.preset.notes
    own: dict[str, Any] = {"label": path.name, "revision": None, "is_remote": False}
    return dataclasses.replace(configs, single_file=file, edits=edits, **own)
