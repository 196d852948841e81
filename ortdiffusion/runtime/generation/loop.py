"""The one loop: from the first latents, through each pass, to images."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress

import numpy as np
from PIL import Image

from ortdiffusion.errors import FlaggedError, flagged_text
from ortdiffusion.runtime.arrays import Array, require_finite
from ortdiffusion.runtime.generation.denoiser import Denoiser
from ortdiffusion.runtime.generation.initial_latents import InitialLatents, initial_latents
from ortdiffusion.runtime.generation.run_plan import Hires, RunPlan
from ortdiffusion.runtime.generation.safety import flag_images
from ortdiffusion.runtime.generation.source_image import SourceImage
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.preview import quick_preview
from ortdiffusion.runtime.results.images import to_image
from ortdiffusion.runtime.results.result import Result, Step
from ortdiffusion.runtime.sampling.predictions import signal_scale

log = logging.getLogger(__name__)


def generate(plan: RunPlan) -> Iterator[Step | None]:
    """Yield a Step after each denoising step, and None before switching networks.

    Each graph does all of its work before the next starts, so low memory loads it only once for a
    pass. Images go one by one, so that none depends on what it was batched with.
    """
    timings = dict.fromkeys(("encode", "denoise", "decode"), 0.0)
    progress = _Progress(plan)
    with _timed(timings, "encode"):
        starts = initial_latents(plan)
    final = yield from _denoise(plan, starts, progress, timings)
    if plan.hires:
        starts = yield from _enlarge(plan, plan.hires, final, timings)
        final = yield from _denoise(plan.hires.plan, starts, progress, timings)
    yield None
    with _timed(timings, "decode"):
        images = [_decode(plan.last, x) for x in final]
    flags = [False] * len(images)
    if plan.filters:
        yield None
        with _timed(timings, "check"):
            flags = flag_images(plan.filters, images)
    timings["total"] = sum(timings.values())
    result = _result(plan, images, final, flags, timings)
    yield Step(progress.total, progress.total, lambda quick: result.images[-1], result)


class _Progress:
    """Counts the steps of all passes and images as one run."""

    def __init__(self, plan: RunPlan) -> None:
        passes = plan.passes + (plan.hires.plan.passes if plan.hires else [])
        self.total = sum(len(each.steps) for each in passes) * len(plan.seeds)
        self._plan, self._done = plan, 0
        self._blank = cache(partial(_blank_preview, plan))  # so that it warns only once

    def step(self, clean: Array) -> Iterator[Step]:
        """Yield the step that was just taken. The last one comes later, with the result."""
        self._done += 1
        if self._done == self.total:
            return
        if self._plan.filters:
            blank = self._blank
            yield Step(self._done, self.total, lambda quick: blank().copy(), has_preview=False)
        else:
            yield Step(self._done, self.total, partial(_preview, self._plan, clean))


def _denoise(
    plan: RunPlan, starts: list[InitialLatents], progress: _Progress, timings: dict[str, float]
) -> Generator[Step | None, None, list[Array]]:
    """Take each image through the plan's passes, and return the clean latents."""
    latents = [start.latents for start in starts]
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
                yield from progress.step(clean)
        del denoiser, steps  # they hold features, and on a GPU the sessions that made them
    scale = signal_scale(pass_.schedule.levels[-1].sigma)
    pairs = zip(starts, latents, strict=True)
    return [start.for_model(pass_.model).restore_unmasked(x * scale, 0) for start, x in pairs]


def _enlarge(
    first: RunPlan, hires: Hires, latents: list[Array], timings: dict[str, float]
) -> Generator[None, None, list[InitialLatents]]:
    """Return where the hires pass starts: each image, enlarged, under its own seed's noise."""
    enlarger, plans = hires.enlarger, [replace(hires.plan, seeds=[seed]) for seed in first.seeds]
    yield None
    if enlarger.is_latent:
        with _timed(timings, "upscale"):
            enlarged = map(enlarger.latents, latents)
            return list(chain.from_iterable(map(initial_latents, plans, enlarged)))
    with _timed(timings, "decode"):
        images = [_decode(first, x) for x in latents]
    yield None
    with _timed(timings, "upscale"):
        sources = [SourceImage(enlarger.image(each)) for each in images]
    yield None
    with _timed(timings, "encode"):
        pairs = zip(plans, sources, strict=True)
        return [initial_latents(replace(plan, source=source))[0] for plan, source in pairs]


def _result(
    plan: RunPlan,
    images: list[Image.Image],
    latents: list[Array],
    flags: list[bool],
    timings: dict[str, float],
) -> Result:
    """Return the images that aren't flagged. Raise if there are none."""
    flagged, passed = list(compress(plan.seeds, flags)), [not flag for flag in flags]
    if all(flags):
        raise FlaggedError.of(flagged)
    if flagged:
        log.warning("%s", flagged_text(flagged))
    images, seeds = list(compress(images, passed)), list(compress(plan.seeds, passed))
    kept = np.concatenate(list(compress(latents, passed)))
    model = plan.passes[0].model
    names = model.folder.name, plan.refiner, tuple(plan.supplied.names)
    words = tuple(sorted({w for each in model.adapters.embeddings.values() for w in each.words}))
    facts = (images, plan.request, seeds, timings, kept, *names)
    return Result(*facts, flagged_seeds=flagged, _words=words)


def _decode(plan: RunPlan, latents: Array, quick: bool = False) -> Image.Image:
    model = plan.passes[-1].model
    image = quick_preview(model, latents) if quick else to_image(vae.decode(model, latents))
    return plan.source.composite(image) if plan.source else image


def _preview(plan: RunPlan, latents: Array, quick: bool) -> Image.Image:
    """Return it at the finished size, which under --hires the first pass lacks."""
    return _decode(plan, latents, quick).resize(plan.image_size, Image.Resampling.BILINEAR)


def _blank_preview(plan: RunPlan) -> Image.Image:
    """Return plain grey. A filter may pass a rough preview of the very image that it flags."""
    log.warning("Previews are plain grey until the images have passed their safety check.")
    has_alpha = plan.passes[-1].model.recipe.latents.has_alpha
    return Image.new("RGBA" if has_alpha else "RGB", plan.image_size, "gray")


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] = timings.get(stage, 0.0) + time.perf_counter() - start
