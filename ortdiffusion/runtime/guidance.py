"""Calling a UNet with classifier-free guidance (Ho and Salimans 2022), wherever that is done."""

import logging

import numpy as np

from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.runtime.arrays import Array, Predict, Tensors
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.settings import Settings

log = logging.getLogger(__name__)


def is_guided(model: Model, settings: Settings) -> bool:
    """Whether each step also runs the negative prompt."""
    embedded = model.recipe.conditioning.guidance_embedding_width is not None
    guided = settings.guidance > 1 and not embedded
    if settings.negative and not guided:
        reason = "this model has guidance built in" if embedded else "guidance isn't above 1"
        log.warning("The negative prompt has no effect: %s.", reason)
    return guided


def unet_predictor(model: Model, conditions: Tensors, scale: float) -> Predict:
    """`conditions` have the prompt's row, and for a guided run the negative prompt's after it."""
    rows = len(conditions["encoder_hidden_states"])
    mode = model.manifest.parts["unet"].cfg
    file = GRAPH_FILE
    if width := model.recipe.conditioning.guidance_embedding_width:
        conditions = {**conditions, "timestep_cond": guidance_embedding(scale, width)}
    if rows == 2 and mode != "host":
        conditions = {
            **{name: values[:1] for name, values in conditions.items()},
            **{f"negative_{name}": values[1:] for name, values in conditions.items()},
            "cfg_scale": np.array(scale, np.float32),
        }
        rows, file = 1, GUIDED_GRAPH_FILE if mode == "split" else GRAPH_FILE

    def predict(x: Array, timestep: float) -> Array:
        inputs = {"sample": x.repeat(rows, 0), "timestep": np.full(rows, timestep, np.float32)}
        output = model.run("unet", inputs | conditions, file)["out_sample"]
        return output if rows == 1 else output[1:] + scale * (output[:1] - output[1:])

    return predict


def guidance_embedding(scale: float, width: int) -> Array:
    """How a latent consistency model is told its guidance (Luo et al. 2023)."""
    half = width // 2
    # Angles reach thousands, so each rounding to float32 has to fall where diffusers' does.
    decay = np.float32(np.log(10000)) / np.float32(half - 1)
    exponents = np.arange(half, dtype=np.float32) * -decay
    frequencies = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.float32(scale - 1) * np.float32(1000) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2, np.float32)])[None]
