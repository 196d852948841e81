"""Calling a UNet with classifier-free guidance (Ho and Salimans 2022), wherever that is done."""

import logging

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.runtime.arrays import Array, Pace, Predict, Tensors
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.model.stages import Reuse, Stages, runs_in_stages
from ortdiffusion.runtime.request.settings import Settings

log = logging.getLogger(__name__)

_MANY_STEPS = 20


def is_guided(model: Model, settings: Settings) -> bool:
    """Whether each step also runs the negative prompt."""
    embedded = model.recipe.conditioning.guidance_embedding_width is not None
    guided = settings.guidance > 1 and not embedded
    if embedded and settings.guidance_end < 1 and not settings.fast:
        log.warning("--guidance-end has no effect: this model has guidance built in.")
    if settings.has_negative and not guided:
        reason = "this model has guidance built in" if embedded else "guidance isn't above 1"
        log.warning("The negative prompt has no effect: %s.", reason)
    return guided


def unet_predictor(model: Model, rows: list[Tensors], settings: Settings) -> Predict:
    """`rows` are the prompt's conditions, and for a guided run the negative prompt's."""
    scale, static = settings.guidance, model.manifest.static
    if static and any(r["encoder_hidden_states"].shape[1] != static.sequence_length for r in rows):
        raise InputError(f"This export reads {static.sequence_length} tokens. Give it that many.")
    if width := model.recipe.conditioning.guidance_embedding_width:
        rows = [row | {"timestep_cond": guidance_embedding(scale, width)} for row in rows]
    make = _in_stages if runs_in_stages(model, "unet", settings) else _whole
    # Prompts of different lengths take a call each, since padding one would change its meaning.
    calls = [make(model, row, settings) for row in rows]
    unguided = calls[:1]
    if len(rows) == 2 and len({row["encoder_hidden_states"].shape for row in rows}) == 1:
        both = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        calls = [make(model, both, settings)]

    def predict(x: Array, timestep: float, pace: Pace) -> Array:
        needed = calls if pace.guided else unguided
        outputs = [row for call in needed for row in call(x, timestep, pace)[:, None]]
        guided: Array = outputs[-1] + scale * (outputs[0] - outputs[-1])
        return guided

    return predict


def _in_stages(model: Model, conditions: Tensors, settings: Settings) -> Predict:
    # Deep features change little from one short step to the next (Ma et al. 2024).
    reuse = Reuse(most_in_a_row=2 if settings.steps >= _MANY_STEPS else 1)
    stages = Stages(model, "unet", conditions, reuse)
    # One row serves both prompts, unless the batch is fixed.
    rows = len(conditions["encoder_hidden_states"]) if model.manifest.static else 1
    return lambda x, t, pace: stages(_inputs(x, t, rows), pace.may_reuse)["out_sample"]


def _whole(model: Model, conditions: Tensors, settings: Settings) -> Predict:
    rows, file = len(conditions["encoder_hidden_states"]), GRAPH_FILE
    mode = model.manifest.parts["unet"].cfg
    if rows == 2 and mode != "host":
        conditions = {
            **{name: values[:1] for name, values in conditions.items()},
            **{f"negative_{name}": values[1:] for name, values in conditions.items()},
            "cfg_scale": np.array(settings.guidance, np.float32),
        }
        rows, file = 1, GUIDED_GRAPH_FILE if mode == "split" else GRAPH_FILE
    return lambda x, t, _: model.run("unet", _inputs(x, t, rows) | conditions, file)["out_sample"]


def _inputs(x: Array, timestep: float, rows: int) -> Tensors:
    return {"sample": x.repeat(rows, 0), "timestep": np.full(rows, timestep, np.float32)}


def guidance_embedding(scale: float, width: int) -> Array:
    """How a latent consistency model is told its guidance (Luo et al. 2023)."""
    half = width // 2
    # Angles reach thousands, so each rounding to float32 has to fall where diffusers' does.
    decay = np.float32(np.log(10000)) / np.float32(half - 1)
    exponents = np.arange(half, dtype=np.float32) * -decay
    frequencies = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.float32(scale - 1) * np.float32(1000) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2, np.float32)])[None]
