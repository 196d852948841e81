"""The one loop: from the first latents, through each pass, to images."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from PIL import Image

from ortdiffusion.runtime.arrays import Array, require_finite
from ortdiffusion.runtime.generation.denoiser import Denoiser
from ortdiffusion.runtime.generation.initial_latents import initial_latents
from ortdiffusion.runtime.generation.run_plan import RunPlan
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.preview import quick_preview
from ortdiffusion.runtime.results.images import to_image
from ortdiffusion.runtime.results.result import Result, Step
from ortdiffusion.runtime.sampling.predictions import signal_scale


def generate(plan: RunPlan) -> Iterator[Step | None]:
    """Yield a Step after each denoising step, and None before switching networks."""
    timings = dict.fromkeys(("encode", "denoise", "decode"), 0.0)
    with _timed(timings, "encode"):
        starts = initial_latents(plan)
    latents, decode = [start.latents for start in starts], partial(_decode, plan)
    done, total = 0, sum(len(each.steps) for each in plan.passes) * len(starts)

    # Each graph does all of its work before the next starts, so low memory loads it only once.
    # Images go one by one, so that none depends on what it was batched with.
    for pass_ in plan.passes:
        yield None
        with _timed(timings, "encode"):
            denoiser = Denoiser(plan, pass_)
        yield None
        for index, start in enumerate(starts):
            steps = denoiser.steps(latents[index], start)
            for _ in pass_.steps:
                with _timed(timings, "denoise"), np.errstate(over="ignore", invalid="ignore"):
                    latents[index], clean = next(steps)
                require_finite(latents[index], "sampler", "Try a lower guidance or more steps.")
                done += 1
                if done < total:
                    yield Step(done, total, partial(decode, clean))
        del denoiser, steps  # they hold features, and on a GPU the sessions that made them

    scale = signal_scale(pass_.schedule.levels[-1].sigma)
    pairs = zip(starts, latents, strict=True)
    final = [start.for_model(pass_.model).restore_unmasked(x * scale, 0) for start, x in pairs]
    yield None
    with _timed(timings, "decode"):
        images = [decode(x, quick=False) for x in final]
    timings["total"] = sum(timings.values())
    names = plan.passes[0].model.folder.name, plan.refiner, tuple(plan.supplied.names)
    result = Result(images, plan.request, plan.seeds, timings, np.concatenate(final), *names)
    yield Step(total, total, lambda quick: images[-1], result)


def _decode(plan: RunPlan, latents: Array, quick: bool) -> Image.Image:
    model = plan.passes[-1].model
    image = quick_preview(model, latents) if quick else to_image(vae.decode(model, latents))
    return plan.source.composite(image) if plan.source else image


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] += time.perf_counter() - start
