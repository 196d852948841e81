"""Stable Diffusion 1.x and 2.x."""

from functools import partial

from ortdiffusion.runtime.arrays import Predict, Tensors
from ortdiffusion.runtime.families import clip
from ortdiffusion.runtime.families.stable_diffusion import is_guided, unet_predictor
from ortdiffusion.runtime.model.model import Layer, Model
from ortdiffusion.runtime.request.settings import Settings


def encode(model: Model, prompt: str, weighting: bool, clip_skip: int | None) -> Tensors:
    skipped = (clip_skip or 1) - model.recipe.conditioning.clip_layers_removed
    layer = Layer(max(skipped, 1), is_normed=True)
    return clip.encode(model, ["text_encoder"], prompt, weighting, layer)


def prepare(model: Model, settings: Settings) -> Predict:
    sides = (False, True) if is_guided(model, settings) else (False,)
    embeds = (settings.embeds(negative, partial(encode, model)) for negative in sides)
    rows = [{"encoder_hidden_states": each["prompt_embeds"]} for each in embeds]
    return unet_predictor(model, rows, settings)
