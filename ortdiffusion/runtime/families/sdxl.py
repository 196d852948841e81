"""Stable Diffusion XL and its refiner."""

import numpy as np

from ortdiffusion.runtime.arrays import Predict
from ortdiffusion.runtime.guidance import is_guided, unet_predictor
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.settings import Settings


def prepare(model: Model, settings: Settings) -> Predict:
    conditioning = model.recipe.conditioning
    rows = 2 if is_guided(model, settings) else 1
    zeroed = settings.negative is None and conditioning.zero_absent_negative
    prompts = [settings.prompt, settings.negative or ""][: 1 if zeroed else rows]
    encoders = [part for part in ("text_encoder", "text_encoder_2") if part in model.recipe.needs]
    encoded = [model.encode_prompts(part, prompts) for part in encoders]
    states = [outputs["penultimate_hidden_state"] for outputs in encoded]
    conditions = {
        "encoder_hidden_states": np.concatenate(states, axis=-1),
        "text_embeds": encoded[-1]["text_embeds"],
    }
    if len(prompts) < rows:
        conditions = {
            name: np.concatenate([values, np.zeros_like(values)])
            for name, values in conditions.items()
        }
    # The original size and the crop's corner, then the target size or an aesthetic score.
    size = [settings.height, settings.width]
    scores = conditioning.aesthetic_scores
    time_ids = [[*size, 0, 0, *([scores[row]] if scores else size)] for row in range(rows)]
    conditions["time_ids"] = np.array(time_ids, np.float32)
    return unet_predictor(model, conditions, settings)
