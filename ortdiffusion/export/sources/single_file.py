"""Checkpoints in one file, as the web UIs use them. Their configs come from elsewhere."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.scheduler import PREDICTION_TYPES
from ortdiffusion.export.sources.source import INDEX_FILE, NOTES_FILE, Source, open_source
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint
from ortdiffusion.export.sources.weights.kinds import VAE_PREFIXES, not_a_checkpoint
from ortdiffusion.export.sources.weights.matching import (
    TRAINING_STATE,
    check_none_left,
    describe_left_out,
)
from ortdiffusion.export.sources.weights.selection import shards_beside
from ortdiffusion.runtime.sampling.scheduler_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_DENOISER, _UNET_CONFIG = "model.diffusion_model.", "unet/config.json"
_FIRST_LAYER = f"{_DENOISER}input_blocks.0.0.weight"
_Z_IMAGE_MARK, _Z_IMAGE_ENCODER = "cap_embedder.", "text_encoders.qwen3_4b."
_SD2_WIDTH = 1024
_SD2_SIDES = {"epsilon": 64, "v": 96}  # in latents
# ComfyUI saves these beside a CLIP that has no use for them.
_BESIDE_CLIP = r"^(cond_stage_model|conditioner\.embedders\.\d)\.(logit_scale|text_projection)"


class _Layout(NamedTuple):
    title: str
    preset: str
    prefixes: dict[str, str]  # where each network is, by its folder's name


_CLIP_L, _CLIP_G = "conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."
_OPEN_CLIP = "conditioner.embedders.0.model."
_SD_LAYOUTS = (
    _Layout("SD 1.x", "sd15", {"text_encoder": "cond_stage_model.transformer."}),
    _Layout("SD 1.x", "sd15", {"text_encoder": _CLIP_L}),
    _Layout("SD 2", "sd21", {"text_encoder": "cond_stage_model.model."}),
    _Layout("SD 2", "sd21", {"text_encoder": _OPEN_CLIP}),
)
_XL_LAYOUTS = (
    _Layout("SDXL", "sdxl", {"text_encoder": _CLIP_L, "text_encoder_2": _CLIP_G}),
    _Layout("SDXL's refiner", "sdxl-refiner", {"text_encoder_2": _OPEN_CLIP}),
)


def open_single_file(path: Path, options: ExportOptions) -> Source:
    file = Checkpoint.open(path.name, shards_beside(path))
    layout = _recognise(file)
    configs = _open_configs(file, layout, options)
    source = dataclasses.replace(
        configs, label=path.name, revision=None, is_remote=False, single_file=path, alterations={}
    )
    source.edits = {NOTES_FILE: configs.preset.notes} if configs.preset else {}
    source.weights = {part: file.under(prefix) for part, prefix in layout.prefixes.items()}
    if "transformer" in source.weights:
        if not layout.prefixes["transformer"]:
            source.weights["transformer"] = file.without((_Z_IMAGE_ENCODER, *VAE_PREFIXES))
        source.base = configs
        log.info("%s is Z-Image. What it lacks comes from %s.", path.name, configs.label)
        if not options.config:
            log.warning(
                "Nothing in %s tells Z-Image-Turbo from the base model, so it gets Turbo's "
                "schedule and defaults. For the base model's, add --config Tongyi-MAI/Z-Image.",
                path.name,
            )
    else:
        _edit_configs(source, file, layout, configs.label, options.prediction_type)
    outside = file.without(tuple(layout.prefixes.values())).tensors
    if left := [key for key in outside if not re.search(f"{TRAINING_STATE}|{_BESIDE_CLIP}", key)]:
        remedy = f"They may change how it draws. Use a plain {layout.title} checkpoint."
        check_none_left(file.label, left, remedy, options.ignore_unexpected)
        source.note(next(iter(layout.prefixes)), describe_left_out(file.label, left))
    return source


def _recognise(file: Checkpoint) -> _Layout:
    if "edm_mean" in file.tensors or file.has("edm_vpred."):
        raise ModelError(
            f"{file.label} is trained with EDM, as Playground 2.5 and CosXL are, which isn't "
            "supported. Use a model with Stable Diffusion's schedule."
        )
    vae = next(filter(file.has, VAE_PREFIXES), VAE_PREFIXES[0])
    if _FIRST_LAYER in file.tensors:
        for layout in _XL_LAYOUTS if file.has(f"{_DENOISER}label_emb.0.") else _SD_LAYOUTS:
            if all(map(file.has, layout.prefixes.values())):
                if layout.preset == "sd15" and _context_width(file) == _SD2_WIDTH:
                    layout = layout._replace(title="SD 2", preset="sd21")
                return layout._replace(prefixes={"unet": _DENOISER, **layout.prefixes, "vae": vae})
    for prefix in (_DENOISER, "diffusion_model.", "transformer.", ""):
        if f"{prefix}{_Z_IMAGE_MARK}1.weight" in file.tensors:
            others = {"text_encoder": _Z_IMAGE_ENCODER, "vae": vae}
            held = {part: start for part, start in others.items() if file.has(start)}
            return _Layout("Z-Image", "z-image-turbo", {"transformer": prefix, **held})
    raise not_a_checkpoint(file)


def _open_configs(file: Checkpoint, layout: _Layout, options: ExportOptions) -> Source:
    try:
        configs = open_source(options.config or layout.preset, None, options.offline)
    except (ModelError, DownloadError) as error:
        if options.config:
            raise
        raise type(error)(
            f"{file.label} is {layout.title}, and needs its configs. {error} Or name a folder "
            "that has them with --config."
        ) from error
    if INDEX_FILE not in configs.files:
        raise ModelError(f"{configs.label} has no {INDEX_FILE}. Give --config a whole model's.")
    denoiser = next(iter(layout.prefixes))
    if f"{denoiser}/config.json" not in configs.files or (
        denoiser == "unet"
        and _context_width(file) != configs.read_json(_UNET_CONFIG).get("cross_attention_dim")
    ):
        raise ModelError(
            f"{file.label} is {layout.title}, and {configs.label} has the configs of "
            f"another model. Use --config {layout.preset}, or a copy of its configs."
        )
    return configs


def _context_width(file: Checkpoint) -> int:
    keys = (each for key, each in file.tensors.items() if key.endswith("attn2.to_k.weight"))
    return next((each.shape[-1] for each in keys), 0)


def _edit_configs(
    source: Source, file: Checkpoint, layout: _Layout, origin: str, prediction: str | None
) -> None:
    """Record where this file differs from the model that the configs came with."""
    channels = file.tensors[_FIRST_LAYER].shape[1]
    log.info("%s is %s%s.", file.label, layout.title, ", for inpainting" * (channels == 9))
    source.note("scheduler", f"taken from {origin}")
    if prediction is None:
        marked = _marked_prediction(file)
        prediction = marked or _guess(source, layout, channels)
        basis = "as the file is marked" if marked else "which is a guess"
        source.note("scheduler", f"{prediction}-prediction, {basis}")
    unet: dict[str, Any] = {"in_channels": channels}
    scheduler: dict[str, Any] = {"prediction_type": PREDICTION_TYPES[prediction]}
    side = source.read_json(_UNET_CONFIG).get("sample_size")
    if layout.preset == "sd21" and side in _SD2_SIDES.values():
        unet["sample_size"] = _SD2_SIDES[prediction]
    if "ztsnr" in file.tensors:  # its first step must be pure noise (Lin et al. 2023)
        log.info("It is marked ztsnr: its schedule ends at zero signal.")
        source.note("scheduler", "Euler with zero terminal SNR, as the file is marked")
        scheduler |= {
            "_class_name": "EulerDiscreteScheduler",
            "rescale_betas_zero_snr": True,
            "timestep_spacing": "trailing",
        }
    source.edits |= {_UNET_CONFIG: unet, SCHEDULER_FILE: scheduler}


def _marked_prediction(file: Checkpoint) -> str | None:
    marked = "v" if "v_pred" in file.tensors else file.metadata.get("modelspec.prediction_type")
    if marked not in PREDICTION_TYPES:
        return None
    log.info("It is marked as %s-prediction.", marked)
    return marked


def _guess(source: Source, layout: _Layout, channels: int) -> str:
    stated = source.read_json(SCHEDULER_FILE).get("prediction_type")
    is_v = stated == PREDICTION_TYPES["v"] and channels != 9  # SD 2's inpainting is epsilon
    guess, other = ("v", "epsilon") if is_v else ("epsilon", "v")
    log.log(
        logging.WARNING if layout.preset == "sd21" else logging.INFO,
        "The file doesn't state its prediction type, so %s is a guess. If its pictures are "
        "noise or blotches, export it with --prediction-type %s.",
        *(guess, other),
    )
    return guess
