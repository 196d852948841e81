"""Z-Image."""

import logging

import numpy as np

from ortdiffusion.runtime.arrays import Array, Predict, Tensors
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.schedules import FLOW_TIMESTEPS
from ortdiffusion.runtime.settings import Settings

log = logging.getLogger(__name__)


def prepare(model: Model, settings: Settings) -> Predict:
    prompts = [settings.prompt]
    if settings.guidance > 0:
        prompts.append(settings.negative or "")
    elif settings.negative:
        log.warning("The negative prompt has no effect: guidance isn't above 0.")
    captions = [_caption(model, prompt) for prompt in prompts]

    def predict(x: Array, timestep: float) -> Array:
        # Its time runs from noise at 0 to the picture at 1, so its velocity points the other way.
        time = (FLOW_TIMESTEPS - np.array([timestep], np.float32)) / FLOW_TIMESTEPS
        inputs = {"latent_model_input": x[:, :, None], "timestep": time}
        # A call for each caption, since their lengths differ.
        outputs = [model.run("transformer", inputs | each)["sample"][:, :, 0] for each in captions]
        velocity: Array = outputs[0] + settings.guidance * (outputs[0] - outputs[-1])
        return -velocity

    return predict


def _caption(model: Model, prompt: str) -> Tensors:
    encoded = model.encode_prompts("text_encoder", [prompt])
    embeds, length = encoded["prompt_embeds"].copy(), encoded["prompt_length"]
    embeds[:, length[0] :] = 0  # a static encoder's padding
    if model.manifest.parts["transformer"].takes_prompt_length:
        return {"prompt_embeds": embeds, "prompt_length": length}
    return {"prompt_embeds": embeds}
