"""Stable Diffusion 1.x, 2.x and XL: a UNet that is conditioned on CLIP's states."""

from functools import partial
from operator import itemgetter

import numpy as np

from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.families import clip
from ortdiffusion.runtime.families.family import (
    Conditions,
    Family,
    Prompt,
    Target,
    check_static_length,
)
from ortdiffusion.runtime.families.ip_adapter import IP_ADAPTER
from ortdiffusion.runtime.families.unet_controlnet import UNET_CONTROLNET
from ortdiffusion.runtime.model.model import Layer, Model
from ortdiffusion.runtime.request.request import Request

_XL_CLIP_SKIP = 2  # as it was trained
# Sabour et al. 2024, table 3
_AYS = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_XL_AYS = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)


def _encode(model: Model, prompt: Prompt, request: Request) -> Tensors:
    skipped = (request.clip_skip or 1) - model.recipe.conditioning.clip_layers_removed
    return clip.encode(
        model, prompt.text, request.weighting, Layer(max(skipped, 1), is_normed=True)
    )


def _encode_xl(model: Model, prompt: Prompt, request: Request) -> Tensors:
    layer = Layer(max(request.clip_skip or 0, _XL_CLIP_SKIP), is_normed=False)
    return clip.encode(model, prompt.text, request.weighting, layer)


def _conditions(
    model: Model, embeds: list[Tensors], request: Request, target: Target
) -> Conditions:
    rows = [{"encoder_hidden_states": each["prompt_embeds"]} for each in embeds]
    return _for_unet(model, rows, request)


def _conditions_xl(
    model: Model, embeds: list[Tensors], request: Request, target: Target
) -> Conditions:
    # Of embeddings supplied for the base model, the refiner reads the second encoder's.
    width = model.manifest.parts[model.denoiser].interface["encoder_hidden_states"]
    # The original size and the crop's corner, then the target size or an aesthetic score.
    sides, scores = [*target.size[::-1]], model.recipe.conditioning.aesthetic_scores
    rows = [
        {
            "encoder_hidden_states": np.ascontiguousarray(each["prompt_embeds"][..., -width:]),
            "text_embeds": each["pooled_prompt_embeds"],
            "time_ids": np.array([[*sides, 0, 0, *([scores[n]] if scores else sides)]], np.float32),
        }
        for n, each in enumerate(embeds)
    ]
    return _for_unet(model, rows, request)


def _for_unet(model: Model, rows: list[Tensors], request: Request) -> Conditions:
    check_static_length(model, rows)
    if width := model.recipe.conditioning.guidance_embedding_width:
        embedding = _guidance_embedding(request.guidance or 0, width)
        rows = [row | {"timestep_cond": embedding} for row in rows]
    return Conditions(rows, _inputs, itemgetter("out_sample"), may_batch=True)


def _inputs(x: Array, timestep: float) -> Tensors:
    return {"sample": x, "timestep": np.array([timestep], np.float32)}


def _guidance_embedding(scale: float, width: int) -> Array:
    """Return the input that tells a latent consistency model its guidance (Luo et al. 2023)."""
    half = width // 2
    # Angles reach thousands, so each rounding to float32 has to fall where diffusers' does.
    decay = np.float32(np.log(10000)) / np.float32(half - 1)
    exponents = np.arange(half, dtype=np.float32) * -decay
    frequencies = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.float32(scale - 1) * np.float32(1000) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2, np.float32)])[None]


_ADD_ONS = {"controlnet": UNET_CONTROLNET, "ip-adapter": IP_ADAPTER}
_with_unet = partial(Family, has_prompt_syntax=True, add_ons=_ADD_ONS)
SD = _with_unet("sd", _encode, _conditions, ays_sigmas=_AYS)
SDXL = _with_unet("sdxl", _encode_xl, _conditions_xl, ays_sigmas=_XL_AYS)
