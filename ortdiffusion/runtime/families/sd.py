"""Stable Diffusion 1.x and 2.x."""

from ortdiffusion.runtime import clip
from ortdiffusion.runtime.arrays import Predict
from ortdiffusion.runtime.guidance import is_guided, unet_predictor
from ortdiffusion.runtime.model import Layer, Model
from ortdiffusion.runtime.settings import Settings


def prepare(model: Model, settings: Settings) -> Predict:
    prompts = [settings.prompt]
    if is_guided(model, settings):
        prompts.append(settings.negative or "")
    skipped = (settings.clip_skip or 1) - model.recipe.conditioning.clip_layers_removed
    layer = Layer(max(skipped, 1), is_normed=True)
    rows = [clip.encode(model, ["text_encoder"], p, settings.weighting, layer) for p in prompts]
    return unet_predictor(model, rows, settings)
