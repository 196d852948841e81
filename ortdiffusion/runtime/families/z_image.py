"""Z-Image."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Array, Pace, Predict, Tensors
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.model.stages import Reuse, Stages, runs_in_stages
from ortdiffusion.runtime.request.settings import Settings
from ortdiffusion.runtime.sampling.schedules import FLOW_TIMESTEPS

log = logging.getLogger(__name__)

# If the first block does much the same as at the last whole step, so will the others.
_REUSE = Reuse(most_in_a_row=2, tolerance=0.08)


def encode(model: Model, prompt: str, weighting: bool, clip_skip: int | None) -> Tensors:
    if clip_skip is not None:
        raise InputError("Z-Image has no CLIP. Leave out --clip-skip.")
    ids, (length,) = model.tokenizer("text_encoder")([prompt])
    embeds = model.encode("text_encoder", tuple(ids[0].tolist()), None)["prompt_embeds"]
    return {"prompt_embeds": embeds[:, :length]}  # without a static encoder's padding


def prepare(model: Model, settings: Settings) -> Predict:
    sides = (False, True) if settings.guidance > 0 else (False,)
    if settings.has_negative and not settings.guidance:
        log.warning("The negative prompt has no effect: guidance isn't above 0.")
    embeds = (settings.embeds(negative, partial(encode, model)) for negative in sides)
    captions = [_caption(model, each["prompt_embeds"]) for each in embeds]
    calls: list[Callable[[Tensors, bool], Tensors]] = [partial(_whole, model, c) for c in captions]
    if runs_in_stages(model, "transformer", settings):
        calls = [
            Stages(model, "transformer", c, _REUSE if settings.fast else None) for c in captions
        ]

    def predict(x: Array, timestep: float, pace: Pace) -> Array:
        # Its time runs from noise at 0 to the picture at 1, so its velocity points the other way.
        time = (FLOW_TIMESTEPS - np.array([timestep], np.float32)) / FLOW_TIMESTEPS
        inputs = {"latent_model_input": x[:, :, None], "timestep": time}
        # A call for each caption, since their lengths differ.
        needed = calls if pace.guided else calls[:1]
        outputs = [call(inputs, pace.may_reuse)["sample"][:, :, 0] for call in needed]
        velocity: Array = outputs[0] + settings.guidance * (outputs[0] - outputs[-1])
        return -velocity

    return predict


def _whole(model: Model, caption: Tensors, inputs: Tensors, may_reuse: bool) -> Tensors:
    return model.run("transformer", inputs | caption)


def _caption(model: Model, embeds: Array) -> Tensors:
    length = embeds.shape[1]
    if static := model.manifest.static:
        if (spare := static.sequence_length - length) < 0:
            raise InputError(f"This export reads {static.sequence_length} tokens. Give it fewer.")
        embeds = np.pad(embeds, [(0, 0), (0, spare), (0, 0)])
    if model.manifest.parts["transformer"].takes_prompt_length:
        return {"prompt_embeds": embeds, "prompt_length": np.array([length], np.int32)}
    return {"prompt_embeds": embeds}
