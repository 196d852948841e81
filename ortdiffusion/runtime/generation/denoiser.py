"""A model's denoiser as samplers call it: with guidance, inpainting, add-ons and forecasts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Tensors, to_pixels
from ortdiffusion.errors import InputError, size_text
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.messages import option
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.plan import Pass, RunPlan, takes_negative
from ortdiffusion.runtime.model import Model, Stages, runs_in_stages
from ortdiffusion.runtime.models import family_of
from ortdiffusion.runtime.models.family import Canvas, Prompt, Rows
from ortdiffusion.runtime.sampling.forecast import Forecast
from ortdiffusion.runtime.sampling.samplers import PREDICTIONS, SAMPLERS, Draw
from ortdiffusion.runtime.sampling.schedules import Level

MAX_EMBEDS_BYTES = 5 * 10**8


def encode_prompt(model: Model, prompt: Prompt) -> Tensors:
    family = family_of(model)
    if prompt.request.clip_skip is not None and not family.has_prompt_syntax:
        raise InputError(
            f"Models of the {family.name} family read none of CLIP's hidden states. Leave out "
            f"{option('clip_skip')}.",
            field="clip_skip",
        )
    return family.encode(model, prompt)


class EncodedPass:
    """A pass's encoded prompts and input images, so that no encoder is needed between steps.

    Nothing of it is on a device.
    """

    def __init__(self, plan: RunPlan, pass_: Pass) -> None:
        model, request = pass_.model, plan.request
        self._positive, self._negative = plan.arrays.embeds(""), plan.arrays.embeds("negative_")
        self._is_guided = takes_negative(model, request.guidance)
        conditioning = model.recipe.conditioning
        self._zeroes_negative = request.negative is None and conditioning.zero_absent_negative

        fields = {} if self._positive else {step.prompt: "prompt" for step in pass_.steps}
        if self._is_guided and not (self._negative or self._zeroes_negative):
            fields |= {s.negative: "negative" for s in pass_.steps if s.negative not in fields}
        self._encoded: dict[str, Tensors] = {}
        shared: Tensors = {}
        size = 0
        for text, field in fields.items():
            prompt = Prompt(text, field, request, plan.references, shared)
            self._encoded[text] = encode_prompt(model, prompt)
            size += sum(values.nbytes for values in self._encoded[text].values())
            if size > MAX_EMBEDS_BYTES:
                raise InputError(
                    f"The prompts of all steps take over {size_text(MAX_EMBEDS_BYTES)} once they "
                    "are encoded. Shorten them, or let them change less often.",
                    field=field,
                )

        references = [vae.encode(model, to_pixels(image)).mean for image in plan.references]
        self.canvas = Canvas(request, pass_.size, references)
        for group in pass_.add_ons:
            group.prepare()

    def embeds(self, prompt: str, negative: str) -> list[Tensors]:
        """Return the prompt's embeddings, and the negative prompt's if guidance needs them."""
        positive = self._positive or self._encoded[prompt]
        if not self._is_guided:
            return [positive]
        if self._zeroes_negative and not self._negative:
            return [positive, {name: np.zeros_like(values) for name, values in positive.items()}]
        return [positive, self._negative or self._encoded[negative]]


@dataclass(frozen=True)
class InitialLatents:
    """One image's first latents, and what inpainting keeps of the source image."""

    latents: Array
    noise: Array  # what was added to them
    more_noise: Draw  # the rest of this image's stream, for the sampler
    source: Array | None
    mask: Array | None  # true for each latent that is repainted
    mask_channels: Array | None  # the mask and the masked source, for an inpainting model

    def for_model(self, model: Model) -> "InitialLatents":
        """Keep the mask as channels for an inpainting model, or else to restore the source."""
        if model.recipe.is_inpainting:
            return replace(self, mask=None)
        return replace(self, mask_channels=None)

    def with_mask_channels(self, x: Array) -> Array:
        return x if self.mask_channels is None else np.concatenate([x, self.mask_channels], 1)

    def restore_unmasked(self, x: Array, sigma: float) -> Array:
        """Put the source outside the mask, as noisy as the rest. The first step needs none."""
        if self.mask is None or self.source is None or x is self.latents:
            return x
        return np.where(self.mask, x, self.source + sigma * self.noise)


class _BoundGraph(NamedTuple):
    """The denoiser's graph, with one or both prompts bound to it."""

    rows: Rows
    run: Callable[[Tensors], Tensors]  # takes a step's inputs
    batch: int  # how many copies of those inputs it takes


class GuidedDenoiser:
    """The denoiser of one pass, for one image after another. Prompts stay on the device."""

    def __init__(self, pass_: Pass, encoded: EncodedPass) -> None:
        self._request, self._pass, self._encoded = encoded.canvas.request, pass_, encoded
        self._model, self._family = pass_.model, family_of(pass_.model)
        self._prediction = PREDICTIONS[pass_.schedule.training.prediction]
        self._prompts: tuple[str, str] | None = None
        self._bind(pass_.steps[0].prompt, pass_.steps[0].negative)

    def steps(self, x: Array, start: InitialLatents) -> Iterator[tuple[Array, Array]]:
        """Yield the latents after each step of the pass, and the estimate of the clean ones."""
        self._start = start.for_model(self._model)
        steps = SAMPLERS[self._request.sampler].run(self, x, self._pass.schedule, start.more_noise)
        runs = groupby(self._pass.steps, attrgetter("prompt", "negative", "guided", "scales"))
        for (prompt, negative, guided, self._scales), run in runs:
            self._bind(prompt, negative)
            self._graphs = self._guided if guided else self._unguided
            self._forecast = Forecast()
            for options in run:
                self._is_forecast = options.is_forecast
                yield next(steps)

    def __call__(self, x: Array, level: Level) -> Array:
        """Return the estimate of the clean latents."""
        if self._is_forecast:
            return self._forecast.at(level.sigma)
        x = self._start.restore_unmasked(x, level.sigma)
        scaled = self._start.with_mask_channels(x * self._prediction.input_scale(level.sigma))
        inputs, rows = self._conditions.inputs(scaled, level.timestep), list[Array]()
        for graph in self._graphs:
            batch = {name: values.repeat(graph.batch, 0) for name, values in inputs.items()}
            for group, scales in zip(self._pass.add_ons, self._scales, strict=True):
                batch |= group.feed(graph.rows, inputs, scales)
            rows += list(self._conditions.prediction(graph.run(batch))[:, None])
        # Classifier-free guidance (Ho and Salimans 2022). A single row comes out unchanged.
        positive, negative = rows[0], rows[-1]
        origin = negative if self._family.neutral_guidance else positive
        guided = origin + self._request.guidance * (positive - negative)
        if (share := self._request.guidance_rescale) and (deviation := float(guided.std())):
            # Lin et al. 2023, equations 15 and 16
            guided = guided * (1 + share * (float(positive.std()) / deviation - 1))
        clean = self._prediction.clean(x, level.sigma, guided)
        if self._pass.is_fast:
            unguided = self._prediction.clean(x, level.sigma, positive)
            self._forecast.note(level.sigma, clean, unguided)
        return clean

    def _bind(self, prompt: str, negative: str) -> None:
        """Bind the graph to these prompts, unless it already is."""
        if self._prompts == (prompt, negative):
            return
        model, self._prompts = self._model, (prompt, negative)
        embeds = self._encoded.embeds(prompt, negative)
        self._conditions = self._family.conditions(model, embeds, self._encoded.canvas)
        rows, part = self._conditions.rows, model.manifest.parts[model.denoiser]
        self._guided = [self._bound(number) for number in range(len(rows))]
        self._unguided = self._guided[:1]
        # Prompts of different lengths take a call each, since padding one changes its meaning.
        shapes = {tuple(values.shape for values in row.values()) for row in rows}
        # A graph with guidance doesn't give the prompt's own prediction, which rescaling and
        # forecasts need. With a static batch, it may also have more rows than an add-on feeds.
        is_static = self._pass.add_ons and model.manifest.static
        needs_positive = self._request.guidance_rescale or self._pass.is_fast
        needs_rows = (needs_positive or is_static) and part.cfg != "host"
        if len(rows) == 2 and len(shapes) == 1 and self._conditions.may_batch and not needs_rows:
            self._guided = [self._bound(0, 1)]

    def _bound(self, *numbers: int) -> _BoundGraph:
        """Return the graph for these rows: 0 is the prompt's, and 1 the negative prompt's."""
        model, name = self._model, self._model.denoiser
        part, chosen = model.manifest.parts[name], [self._conditions.rows[n] for n in numbers]
        bound = {key: np.concatenate([row[key] for row in chosen]) for key in chosen[0]}
        rows, batch, file = Rows(bound, [n > 0 for n in numbers]), len(chosen), GRAPH_FILE
        if runs_in_stages(part, model.pool.provider):
            # One row of latents serves both prompts, unless the batch is fixed.
            stages = Stages(model, name, bound)
            return _BoundGraph(rows, stages, batch if model.manifest.static else 1)
        if batch == 2 and part.cfg != "host":  # the graph does the guidance
            bound = chosen[0] | {f"negative_{key}": values for key, values in chosen[1].items()}
            bound["cfg_scale"] = np.array(self._request.guidance, np.float32)
            batch, file = 1, GUIDED_GRAPH_FILE if part.cfg == "split" else GRAPH_FILE
        prepared = cache(partial(self._conditions.prepare, bound))
        return _BoundGraph(rows, lambda inputs: model.run(name, inputs | prepared(), file), batch)
