"""Stable Diffusion 1.x and 2.x."""

from ortdiffusion.runtime.arrays import Predict
from ortdiffusion.runtime.guidance import is_guided, unet_predictor
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.settings import Settings


def prepare(model: Model, settings: Settings) -> Predict:
    prompts = [settings.prompt]
    if is_guided(model, settings):
        prompts.append(settings.negative or "")
    states = model.encode_prompts("text_encoder", prompts)["last_hidden_state"]
    return unet_predictor(model, {"encoder_hidden_states": states}, settings)
