"""Stable Diffusion XL and its refiner."""

import numpy as np

from ortdiffusion.runtime import clip
from ortdiffusion.runtime.arrays import Predict
from ortdiffusion.runtime.guidance import is_guided, unet_predictor
from ortdiffusion.runtime.model import Layer, Model
from ortdiffusion.runtime.settings import Settings

_TRAINED_CLIP_SKIP = 2


def prepare(model: Model, settings: Settings) -> Predict:
    conditioning = model.recipe.conditioning
    encoders = [part for part in ("text_encoder", "text_encoder_2") if part in model.recipe.needs]
    layer = Layer(max(settings.clip_skip or 0, _TRAINED_CLIP_SKIP), is_normed=False)
    rows = [clip.encode(model, encoders, settings.prompt, settings.weighting, layer)]
    if is_guided(model, settings):
        if settings.negative is None and conditioning.zero_absent_negative:
            rows.append({name: np.zeros_like(values) for name, values in rows[0].items()})
        else:
            rows.append(
                clip.encode(model, encoders, settings.negative or "", settings.weighting, layer)
            )
    # The original size and the crop's corner, then the target size or an aesthetic score.
    size, scores = [settings.height, settings.width], conditioning.aesthetic_scores
    for index, row in enumerate(rows):
        ids = [*size, 0, 0, *([scores[index]] if scores else size)]
        row["time_ids"] = np.array([ids], np.float32)
    return unet_predictor(model, rows, settings)
