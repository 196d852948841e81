"""A model's denoiser as samplers call it: with guidance, inpainting, add-ons and --fast."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError, size_text
from ortdiffusion.manifest import GRAPH_FILE, GUIDED_GRAPH_FILE
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.controls import by_kind, rules_of
from ortdiffusion.runtime.generation.initial_latents import InitialLatents
from ortdiffusion.runtime.generation.plan import Pass, RunPlan
from ortdiffusion.runtime.model import Stages, runs_in_stages
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.family import Feed, Masked, Prompt, Rows, Target, refuse_embeddings
from ortdiffusion.runtime.results import to_pixels
from ortdiffusion.runtime.sampling.forecast import Forecast
from ortdiffusion.runtime.sampling.samplers import PREDICTIONS
from ortdiffusion.runtime.sampling.schedules import Level

log = logging.getLogger(__name__)


MAX_EMBEDS_BYTES = 5 * 10**8


class PromptEmbeds:
    """Making it encodes every prompt, so that the text encoders aren't needed between steps."""

    def __init__(self, plan: RunPlan, pass_: Pass) -> None:
        model, request = pass_.model, plan.request
        family, conditioning = FAMILIES[str(model.manifest.family)], model.recipe.conditioning
        self._positive, self._negative = map(plan.supplied.embeds, (False, True))
        if self._positive or self._negative:
            refuse_embeddings(family, plan.references)
        is_built_in = conditioning.has_guidance_built_in
        is_asked = (request.guidance or 0) > family.neutral_guidance
        self._is_guided = is_asked and not is_built_in
        if is_asked and conditioning.is_distilled and not plan.is_second:
            log.warning("--guidance has no effect: this model is distilled to draw without it.")
        if not (self._is_guided or plan.is_second):
            _warn_of_unused(plan, is_built_in, family.neutral_guidance)
        self._zeroes_negative = request.negative is None and conditioning.zero_absent_negative

        texts = [] if self._positive else [step.prompt for step in pass_.steps]
        if self._is_guided and not (self._negative or self._zeroes_negative):
            texts += [step.negative or "" for step in pass_.steps]
        self._encoded: dict[str, Tensors] = {}
        shared: Tensors = {}
        size = 0
        for text in dict.fromkeys(texts):
            prompt = Prompt(text, plan.references, shared)
            self._encoded[text] = family.encode(model, prompt, request)
            size += sum(values.nbytes for values in self._encoded[text].values())
            if size > MAX_EMBEDS_BYTES:
                raise InputError(
                    f"The prompts of all steps take over {size_text(MAX_EMBEDS_BYTES)} once they "
                    "are encoded. Shorten them, or let them change less often."
                )

    def of(self, prompt: str, negative: str | None) -> list[Tensors]:
        """Return the prompt's embeddings, and the negative prompt's if guidance needs them."""
        positive = self._positive or self._encoded[prompt]
        if not self._is_guided:
            return [positive]
        if self._zeroes_negative and not self._negative:
            return [positive, {name: np.zeros_like(values) for name, values in positive.items()}]
        return [positive, self._negative or self._encoded[negative or ""]]


def _warn_of_unused(plan: RunPlan, is_built_in: bool, neutral: int) -> None:
    request = plan.request
    reason = (
        "this model has guidance built in" if is_built_in else f"guidance isn't above {neutral}"
    )
    for subject, is_given in (
        ("--guidance-end", is_built_in and request.guidance_end != 1),
        ("--guidance-rescale", request.guidance_rescale),
        ("The negative prompt", request.negative or plan.supplied.embeds(True)),
    ):
        if is_given:
            log.warning("%s has no effect: %s.", subject, reason)


class _Call(NamedTuple):
    """The graph with one or both prompts bound to it."""

    run: Callable[[Tensors], Tensors]  # takes a step's inputs
    batch: int  # how many copies of those inputs it takes
    feeds: Sequence[tuple[Feed, slice]] = ()  # each kind of add-on, and its share of the scales


class EncodedPass(NamedTuple):
    """A pass's prompts and input images, encoded. It keeps nothing on a device."""

    embeds: PromptEmbeds
    target: Target
    add_ons: list[tuple[Callable[[Rows], Feed], slice]]  # each kind, and its share of the scales


def encode_pass(plan: RunPlan, pass_: Pass) -> EncodedPass:
    model, embeds = pass_.model, PromptEmbeds(plan, pass_)
    latents = [vae.encode(model, to_pixels(each)).mean for each in plan.references]
    target = Target(pass_.size, latents, _masked(plan, pass_))
    add_ons, start = [], 0
    for kind, uses in by_kind(pass_.add_ons).items():
        bind = rules_of(model, kind).attach(model, uses, target)
        add_ons.append((bind, slice(start, start := start + len(uses))))
    return EncodedPass(embeds, target, add_ons)


class Denoiser:
    """Takes images through a pass in turn. It keeps its prompts' features on the device."""

    def __init__(self, plan: RunPlan, pass_: Pass, encoded: EncodedPass) -> None:
        self._pass, self._model, self._request = pass_, pass_.model, plan.request
        self._family = FAMILIES[str(self._model.manifest.family)]
        self._guidance = plan.request.guidance or 0.0
        self._prediction = PREDICTIONS[pass_.schedule.training.prediction]
        self._embeds, self._target, self._add_ons = encoded
        self._prompts: tuple[str, str | None] | None = None
        self._bind(pass_.steps[0].prompt, pass_.steps[0].negative)

    def steps(self, x: Array, image: InitialLatents) -> Iterator[tuple[Array, Array]]:
        """Yield the latents after each step of the pass, and the estimate of the clean ones."""
        self._image = image.for_model(self._model)
        steps = self._pass.sampler.run(self, x, self._pass.schedule, image.draw_noise)
        runs = groupby(self._pass.steps, attrgetter("prompt", "negative", "guided", "scales"))
        for (prompt, negative, guided, self._scales), run in runs:
            self._bind(prompt, negative)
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
            for feed, own in call.feeds:
                batch |= feed(inputs, self._scales[own])
            rows += list(self._conditions.prediction(call.run(batch))[:, None])
        # Classifier-free guidance (Ho and Salimans 2022). A single row comes out unchanged.
        positive, negative = rows[0], rows[-1]
        origin = negative if self._family.neutral_guidance else positive
        guided = origin + self._guidance * (positive - negative)
        if (share := self._request.guidance_rescale) and (deviation := float(guided.std())):
            # Lin et al. 2023, equations 15 and 16
            guided = guided * (1 + share * (float(positive.std()) / deviation - 1))
        clean = self._prediction.clean(x, level.sigma, guided)
        if self._request.fast:
            unguided = self._prediction.clean(x, level.sigma, positive)
            self._forecast.note(level.sigma, clean, unguided)
        return clean

    def _bind(self, prompt: str, negative: str | None) -> None:
        """Bind the graph to these prompts, unless it already is."""
        if self._prompts == (prompt, negative):
            return
        model, self._prompts = self._model, (prompt, negative)
        embeds = self._embeds.of(prompt, negative)
        self._conditions = self._family.conditions(model, embeds, self._request, self._target)
        rows, part = self._conditions.rows, model.manifest.parts[model.denoiser]
        in_stages = runs_in_stages(part, model.pool.provider)

        def bind(*numbers: int) -> _Call:
            chosen = [rows[number] for number in numbers]
            call = self._bind_stages(chosen) if in_stages else self._bind_whole(chosen)
            bound = Rows(_joined(chosen), [number > 0 for number in numbers])
            return call._replace(feeds=[(add_on(bound), own) for add_on, own in self._add_ons])

        self._guided = list(map(bind, range(len(rows))))
        self._unguided = self._guided[:1]
        # Prompts of different lengths take a call each, since padding one changes its meaning.
        shapes = {tuple(values.shape for values in row.values()) for row in rows}
        # A graph with guidance doesn't give the prompt's own prediction, which rescaling and
        # forecasts need. With a static batch, it may also have more rows than an add-on feeds.
        is_static = self._add_ons and model.manifest.static
        needs_positive = self._request.guidance_rescale or self._request.fast
        needs_rows = (needs_positive or is_static) and part.cfg != "host"
        if len(rows) == 2 and len(shapes) == 1 and self._conditions.may_batch and not needs_rows:
            self._guided = [bind(0, 1)]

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
        prepared = cache(partial(self._conditions.prepare, bound))
        return _Call(lambda inputs: model.run(part, inputs | prepared(), file), batch)


def _masked(plan: RunPlan, pass_: Pass) -> Masked | None:
    if not (pass_.add_ons and plan.source and plan.source.mask):
        return None
    return Masked(plan.source.resized(pass_.size), plan.source.repainted(pass_.size))


def _joined(rows: list[Tensors]) -> Tensors:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
