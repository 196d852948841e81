"""The single files of Stable Diffusion 1.x, 2.x and XL, in the original training code's layout."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from ortdiffusion.errors import ModelError
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.kinds import DENOISER_PREFIX, vae_prefix
from ortdiffusion.export.sources.scheduler import PREDICTION_TYPES, defaults_of
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Source
from ortdiffusion.messages import Message, option
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

UNET_CONFIG = "unet/config.json"
_SD2_WIDTH = 1024
_SD2_SIDES = {"epsilon": 64, "v": 96}  # in latents


@dataclass(frozen=True)
class _SdLayout(Layout):
    """A file that holds every network, and whose configs vary from one model to the next."""

    denoiser: str = "unet"
    mark: str = "input_blocks.0.0.weight"
    # ComfyUI saves these beside a CLIP that has no use for them.
    unused: tuple[str, ...] = (
        r"^(cond_stage_model|conditioner\.embedders\.\d)\.(logit_scale|text_projection)",
    )
    is_xl: bool = False

    def locate(self, file: Checkpoint) -> Layout | None:
        if "edm_mean" in file.tensors or file.has("edm_vpred."):
            raise ModelError(
                f"{file.label} is trained with EDM, as Playground 2.5 and CosXL are, which isn't "
                "supported. Use a model with Stable Diffusion's schedule."
            )
        if (
            DENOISER_PREFIX + self.mark not in file.tensors
            or file.has(f"{DENOISER_PREFIX}label_emb.0.") != self.is_xl
            or not all(map(file.has, self.prefixes.values()))
        ):
            return None
        found = replace(
            self, prefixes={"unet": DENOISER_PREFIX, **self.prefixes, "vae": vae_prefix(file)}
        )
        is_sd2 = not self.is_xl and _context_width(file) == _SD2_WIDTH
        return replace(found, title="SD 2", preset="sd21") if is_sd2 else found

    def fits(self, file: Checkpoint, configs: Source) -> bool:
        if UNET_CONFIG not in configs.files:
            return False
        config = defaults_of("UNet2DConditionModel") | configs.read_json(UNET_CONFIG)
        return bool(_context_width(file) == config["cross_attention_dim"])

    def complete(
        self, source: Source, file: Checkpoint, configs: Source, options: ExportOptions
    ) -> None:
        """Record where this file differs from the model that the configs came with."""
        channels = file.tensors[DENOISER_PREFIX + self.mark].shape[1]
        log.info("%s is %s%s.", file.label, self.title, ", for inpainting" * (channels == 9))
        source.add_alteration("scheduler", f"taken from {configs.label}")
        if (prediction := options.prediction_type) is None:
            marked = _marked_prediction(file)
            prediction = marked or _guess_prediction(source, self, channels)
            basis = "as the file is marked" if marked else "which is a guess"
            source.add_alteration("scheduler", f"{prediction}-prediction, {basis}")
        unet: dict[str, Any] = {"in_channels": channels}
        scheduler: dict[str, Any] = {"prediction_type": PREDICTION_TYPES[prediction]}
        side = source.read_json(UNET_CONFIG).get("sample_size")
        if self.preset == "sd21" and side in _SD2_SIDES.values():
            unet["sample_size"] = _SD2_SIDES[prediction]
        if "ztsnr" in file.tensors:  # its first step must be pure noise (Lin et al. 2023)
            log.info("It is marked ztsnr: its schedule ends at zero signal.")
            source.add_alteration(
                "scheduler", "Euler with zero terminal SNR, as the file is marked"
            )
            scheduler |= {
                "_class_name": "EulerDiscreteScheduler",
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
            }
        source.edits |= {UNET_CONFIG: unet, SCHEDULER_FILE: scheduler}


_CLIP_L, _CLIP_G = "conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."
_OPEN_CLIP = "conditioner.embedders.0.model."
SD_LAYOUTS = (
    _SdLayout("SD 1.x", "sd15", {"text_encoder": "cond_stage_model.transformer."}),
    _SdLayout("SD 1.x", "sd15", {"text_encoder": _CLIP_L}),
    _SdLayout("SD 2", "sd21", {"text_encoder": "cond_stage_model.model."}),
    _SdLayout("SD 2", "sd21", {"text_encoder": _OPEN_CLIP}),
)
XL_LAYOUTS = (
    _SdLayout("SDXL", "sdxl", {"text_encoder": _CLIP_L, "text_encoder_2": _CLIP_G}, is_xl=True),
    _SdLayout("SDXL's refiner", "sdxl-refiner", {"text_encoder_2": _OPEN_CLIP}, is_xl=True),
)


def _context_width(file: Checkpoint) -> int:
    key = next((key for key in file.tensors if key.endswith("attn2.to_k.weight")), "")
    attention = key.removesuffix("to_k.weight")
    # From counts of values, since a GGUF may be reshaped. The query's weight is square.
    outputs = math.isqrt(file.size_of(f"{attention}to_q"))
    return file.size_of(f"{attention}to_k") // max(outputs, 1)


def _marked_prediction(file: Checkpoint) -> str | None:
    marked = "v" if "v_pred" in file.tensors else file.metadata.get("modelspec.prediction_type")
    if marked not in PREDICTION_TYPES:
        return None
    log.info("It is marked as %s-prediction.", marked)
    return marked


def _guess_prediction(source: Source, layout: Layout, channels: int) -> str:
    usual = source.read_json(SCHEDULER_FILE).get("prediction_type")
    is_v = usual == PREDICTION_TYPES["v"] and channels != 9  # SD 2's inpainting is epsilon
    guess, other = ("v", "epsilon") if is_v else ("epsilon", "v")
    log.log(
        logging.WARNING if layout.preset == "sd21" else logging.INFO,
        Message(
            f"The file doesn't state its prediction type, so {guess} is a guess. If its images are "
            f"noise or blotches, export it with {option('prediction_type', other)}.",
            field="prediction_type",
        ),
    )
    return guess
