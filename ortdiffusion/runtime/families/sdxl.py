"""Stable Diffusion XL and its refiner."""

from functools import partial

import numpy as np

from ortdiffusion.runtime.arrays import Predict, Tensors
from ortdiffusion.runtime.families import clip
from ortdiffusion.runtime.families.stable_diffusion import is_guided, unet_predictor
from ortdiffusion.runtime.model.model import Layer, Model
from ortdiffusion.runtime.request.settings import Settings

_TRAINED_CLIP_SKIP = 2


def encode(model: Model, prompt: str, weighting: bool, clip_skip: int | None) -> Tensors:
    encoders = [part for part in ("text_encoder", "text_encoder_2") if part in model.recipe.needs]
    layer = Layer(max(clip_skip or 0, _TRAINED_CLIP_SKIP), is_normed=False)
    return clip.encode(model, encoders, prompt, weighting, layer)


def prepare(model: Model, settings: Settings) -> Predict:
    conditioning = model.recipe.conditioning
    embeds = [settings.embeds(False, partial(encode, model))]
    if is_guided(model, settings):
        is_absent = settings.negative is None and not settings.has_negative
        if is_absent and conditioning.zero_absent_negative:
            embeds.append({name: np.zeros_like(values) for name, values in embeds[0].items()})
        else:
            embeds.append(settings.embeds(True, partial(encode, model)))

    # Of embeddings supplied for the base model, the refiner reads the second encoder's.
    width = model.manifest.parts["unet"].interface["encoder_hidden_states"]
    # The original size and the crop's corner, then the target size or an aesthetic score.
    size, scores = [settings.height, settings.width], conditioning.aesthetic_scores
    rows = [
        {
            "encoder_hidden_states": np.ascontiguousarray(each["prompt_embeds"][..., -width:]),
            "text_embeds": each["pooled_prompt_embeds"],
            "time_ids": np.array([[*size, 0, 0, *([scores[n]] if scores else size)]], np.float32),
        }
        for n, each in enumerate(embeds)
    ]
    return unet_predictor(model, rows, settings)
