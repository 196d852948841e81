"""The one loop: from noise, through each model's share of the schedule, to images."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Array, Pace, Predict, require_finite
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.generation.initial_latents import Start, starts
from ortdiffusion.runtime.generation.source_image import Canvas
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.model.preview import sketch
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.request.settings import Settings
from ortdiffusion.runtime.results.images import to_image
from ortdiffusion.runtime.results.result import Result, Step
from ortdiffusion.runtime.sampling.noise import NOISES
from ortdiffusion.runtime.sampling.predictions import PREDICTIONS, signal_scale
from ortdiffusion.runtime.sampling.samplers import SAMPLERS, Draw
from ortdiffusion.runtime.sampling.schedules import Level, Schedule, make_schedule


@dataclass(frozen=True)
class Turn:
    """One model's share of a run: the first `steps` of its schedule."""

    model: Model
    schedule: Schedule
    steps: int

    def denoise(self, predict: Callable[[Array, float], Array], x: Array, level: Level) -> Array:
        prediction = PREDICTIONS[self.schedule.training.prediction]
        output = predict(x * prediction.input_scale(level.sigma), level.timestep)
        return prediction.clean(x, level.sigma, output)

    def run(
        self, predict: Predict, settings: Settings, x: Array, start: Start, noise: Draw
    ) -> Iterator[tuple[Array, Array]]:
        """After each step: the latents, and the estimate of the clean ones."""
        hints = start.hints if self.model.recipe.is_inpainting else None
        pace = Pace()

        def with_hints(x: Array, timestep: float) -> Array:
            return predict(x if hints is None else np.concatenate([x, hints], 1), timestep, pace)

        def denoise(x: Array, level: Level) -> Array:
            if hints is None and x is not start.latents:
                x = start.pinned(x, level.sigma)
            return self.denoise(with_hints, x, level)

        steps = SAMPLERS[settings.sampler].run(denoise, x, self.schedule, noise)
        first = settings.steps_run - self.schedule.steps
        for index in range(first, first + self.steps):
            pace = settings.pace(index, is_models_first=index == first)
            yield next(steps)


def plan_turns(
    base: Model, refiner: Model | None, settings: Settings, refiner_start: float | None
) -> list[Turn]:
    def schedule_of(model: Model) -> Schedule:
        settings.check_static(model.manifest.static)
        convention = SAMPLERS[settings.sampler].convention
        return make_schedule(model.recipe.training, convention, settings.schedule, settings.steps)

    schedule = schedule_of(base).from_step(settings.skipped_steps, settings.sampler == "pndm")
    if refiner is None or refiner_start is None or refiner_start == 1:
        return [Turn(base, schedule, schedule.steps)]
    handover = schedule.steps_before(refiner_start)
    if not 0 < handover < schedule.steps:
        idle, change = ("refiner", "lower") if handover else ("base model", "higher")
        raise InputError(
            f"With {schedule.steps} steps and a refiner start of {refiner_start}, the {idle} gets "
            f"no step. Use more steps or a {change} --refiner-start."
        )
    rest = schedule_of(refiner).from_step(settings.skipped_steps + handover)
    return [Turn(base, schedule, handover), Turn(refiner, rest, rest.steps)]


def generate(
    turns: list[Turn], settings: Settings, request: Request, canvas: Canvas | None = None
) -> Iterator[Step | None]:
    """None comes before each network's work, where other generations can catch up."""
    timings = dict.fromkeys(("encode", "denoise", "decode"), 0.0)
    space = turns[0].model.recipe.latents
    shape = (
        1,
        space.channels,
        settings.height // space.downscale,
        settings.width // space.downscale,
    )
    seeds = [(settings.seed + offset) % 2**64 for offset in range(request.count)]
    noises = [NOISES[request.rng](seed, shape) for seed in seeds]
    with _timed(timings, "encode"):
        beginnings = starts(turns[0].model, turns[0].schedule, settings, canvas, noises)
    latents = [start.latents for start in beginnings]
    draw = partial(_draw, turns[-1].model, canvas)
    done, total = 0, settings.steps_run * request.count

    # Each graph does all of its work before the next starts, so low memory loads it only once.
    # Images go one by one, so that none depends on what it was batched with.
    for turn in turns:
        yield None
        with _timed(timings, "encode"):
            predict = FAMILIES[turn.model.manifest.family].prepare(turn.model, settings)
        yield None
        for image, noise in enumerate(noises):
            steps = turn.run(predict, settings, latents[image], beginnings[image], noise)
            for _ in range(turn.steps):
                with _timed(timings, "denoise"), np.errstate(over="ignore", invalid="ignore"):
                    latents[image], clean = next(steps)
                require_finite(latents[image], "sampler", "Try a lower guidance or more steps.")
                done += 1
                if done < total:
                    yield Step(done, total, partial(draw, clean))
        del predict, steps  # they hold features, and on a GPU the sessions that made them

    final = np.concatenate(latents) * signal_scale(turns[-1].schedule.levels[-1].sigma)
    if not turns[-1].model.recipe.is_inpainting:
        final = np.concatenate(
            [s.pinned(row, 0) for s, row in zip(beginnings, final[:, None], strict=True)]
        )
    yield None
    with _timed(timings, "decode"):
        images = [draw(row[None], quick=False) for row in final]
    timings["total"] = sum(timings.values())
    model, refiner = turns[0].model.folder.name, turns[1].model.folder.name if turns[1:] else None
    filled, supplied = settings.fill(request), tuple(settings.supplied.names)
    result = Result(images, filled, seeds, timings, final, model, refiner, supplied)
    yield Step(total, total, lambda quick: images[-1], result)


def _draw(model: Model, canvas: Canvas | None, latents: Array, quick: bool) -> Image.Image:
    image = sketch(model, latents) if quick else to_image(vae.decode(model, latents))
    return canvas.finish(image) if canvas else image


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] += time.perf_counter() - start
