"""A model's denoiser as samplers call it: with guidance, inpainting and --fast, for any family."""

import logging
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.generation.initial_latents import InitialLatents
from ortdiffusion.runtime.generation.run_plan import Pass, RunPlan
from ortdiffusion.runtime.model.graph_choice import runs_in_stages
from ortdiffusion.runtime.model.stages import Stages
from ortdiffusion.runtime.sampling.forecast import Forecast
from ortdiffusion.runtime.sampling.predictions import PREDICTIONS
from ortdiffusion.runtime.sampling.schedules import Level

log = logging.getLogger(__name__)


class _Call(NamedTuple):
    """The graph with one or both prompts bound to it."""

    run: Callable[[Tensors], Tensors]  # takes a step's inputs
    batch: int  # how many copies of those inputs it takes


class Denoiser:
    """Making it encodes the prompts. It then serves the images of a pass, one after another."""

    def __init__(self, plan: RunPlan, pass_: Pass) -> None:
        self._pass, self._model, self._fast = pass_, pass_.model, plan.request.fast
        self._family = FAMILIES[str(self._model.manifest.family)]
        self._guidance = plan.request.guidance or 0.0
        self._prediction = PREDICTIONS[pass_.schedule.training.prediction]
        embeds = self._encode(plan)
        self._conditions = self._family.conditions(self._model, embeds, plan.request, pass_.size)

        rows, part = self._conditions.rows, self._model.manifest.parts[self._model.denoiser]
        in_stages = runs_in_stages(part, self._model.pool.provider)
        bind = self._bind_stages if in_stages else self._bind_whole
        self._guided = [bind([row]) for row in rows]
        self._unguided = self._guided[:1]
        # Prompts of different lengths take a call each, since padding one changes its meaning.
        shapes = {tuple(values.shape for values in row.values()) for row in rows}
        if len(rows) == 2 and len(shapes) == 1 and self._conditions.may_batch:
            self._guided = [bind(rows)]

    def steps(self, x: Array, image: InitialLatents) -> Iterator[tuple[Array, Array]]:
        """Yield the latents after each step of the pass, and the estimate of the clean ones."""
        self._image = image.for_model(self._model)
        steps = self._pass.sampler.run(self, x, self._pass.schedule, image.draw_noise)
        for guided, run in groupby(self._pass.steps, attrgetter("guided")):
            self._calls = self._guided if guided else self._unguided
            self._forecast = Forecast()
            for options in run:
                self._is_forecast = options.is_forecast
                yield next(steps)

    def __call__(self, x: Array, level: Level) -> Array:
        """Return the estimate of the clean latents."""
        if self._is_forecast:
            return self._forecast.at(level.sigma)
        x = self._image.restore_unmasked(x, level.sigma)
        scaled = self._image.with_mask_channels(x * self._prediction.input_scale(level.sigma))
        inputs, rows = self._conditions.inputs(scaled, level.timestep), list[Array]()
        for call in self._calls:
            batch = {name: values.repeat(call.batch, 0) for name, values in inputs.items()}
            rows += list(self._conditions.prediction(call.run(batch))[:, None])
        # Classifier-free guidance (Ho and Salimans 2022). A single row comes out unchanged.
        positive, negative = rows[0], rows[-1]
        origin = negative if self._family.neutral_guidance else positive
        guided = origin + self._guidance * (positive - negative)
        clean = self._prediction.clean(x, level.sigma, guided)
        if self._fast:
            self._forecast.note(level.sigma, clean)
        return clean

    def _encode(self, plan: RunPlan) -> list[Tensors]:
        """Return the prompt's embeddings, and the negative prompt's if guidance needs them."""
        model, request, supplied = self._model, plan.request, plan.supplied
        conditioning, neutral = model.recipe.conditioning, self._family.neutral_guidance
        positive = supplied.embeds(False) or self._family.encode(model, plan.prompt, request)
        is_built_in = conditioning.guidance_embedding_width is not None
        reason = "this model has guidance built in"
        if is_built_in and request.guidance_end != 1:
            log.warning("--guidance-end has no effect: %s.", reason)
        if is_built_in or self._guidance <= neutral:
            if request.negative or supplied.embeds(True):
                reason = reason if is_built_in else f"guidance isn't above {neutral}"
                log.warning("The negative prompt has no effect: %s.", reason)
            return [positive]
        if negative := supplied.embeds(True):
            return [positive, negative]
        if request.negative is None and conditioning.zero_absent_negative:
            return [positive, {name: np.zeros_like(values) for name, values in positive.items()}]
        return [positive, self._family.encode(model, request.negative or "", request)]

    def _bind_stages(self, rows: list[Tensors]) -> _Call:
        stages = Stages(self._model, self._model.denoiser, _joined(rows))
        # One row of latents serves both prompts, unless the batch is fixed.
        return _Call(stages, len(rows) if self._model.manifest.static else 1)

    def _bind_whole(self, rows: list[Tensors]) -> _Call:
        model, part = self._model, self._model.denoiser
        mode = model.manifest.parts[part].cfg
        bound, batch, file = _joined(rows), len(rows), GRAPH_FILE
        if len(rows) == 2 and mode != "host":  # the graph does the guidance
            bound = rows[0] | {f"negative_{name}": values for name, values in rows[1].items()}
            bound["cfg_scale"] = np.array(self._guidance, np.float32)
            batch, file = 1, GUIDED_GRAPH_FILE if mode == "split" else GRAPH_FILE
        return _Call(lambda inputs: model.run(part, inputs | bound, file), batch)


def _joined(rows: list[Tensors]) -> Tensors:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
