"""The one loop: from the first latents, through each pass, to images."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, require_finite
from ortdiffusion.errors import FlaggedError, flagged_text
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.denoiser import Denoiser, EncodedPass, encode_pass
from ortdiffusion.runtime.generation.initial_latents import InitialLatents, initial_latents
from ortdiffusion.runtime.generation.plan import Hires, RunPlan
from ortdiffusion.runtime.results import Result, Step, to_image
from ortdiffusion.runtime.safety import flag_images
from ortdiffusion.runtime.sampling.samplers import signal_scale
from ortdiffusion.runtime.source_image import SourceImage
from ortdiffusion.runtime.vae import quick_preview

log = logging.getLogger(__name__)


def generate(plan: RunPlan, hands_over: bool = False) -> Iterator[Step | None]:
    """Yield a Step after each denoising step, and None before switching networks.

    If it `hands_over`, each image is finished before the next starts. Otherwise each graph does all
    of its work before the next starts, so low memory loads it only once for a pass. Either way a
    graph takes one image at a time, so that none depends on what it was batched with.
    """
    run, count = _Run(plan), len(plan.seeds)
    with run.timed("encode"):
        starts = initial_latents(plan)
    size, outputs = 1 if hands_over else count, list[_Output]()
    for first in range(0, count, size):
        group = slice(first, first + size)
        new = yield from run.finish(plan.seeds[group], starts[group])
        outputs += new
        finished = None
        if hands_over and not new[0].is_flagged:
            finished = run.result(replace(plan.request, seed=new[0].seed, count=1), new)
        if len(outputs) < count:
            yield replace(run.step(new[-1].latents), finished=finished)
    if flagged := [each.seed for each in outputs if each.is_flagged]:
        if len(flagged) == count:
            raise FlaggedError.of(flagged)
        log.warning("%s", flagged_text(flagged))
    result = run.result(plan.request, outputs)
    yield Step(run.total, run.total, lambda quick: result.images[-1], result, finished=finished)


class _Output(NamedTuple):
    seed: int
    image: Image.Image
    latents: Array
    is_flagged: bool


class _Run:
    """What a request's images share: encoded prompts, the timings and one count of steps."""

    def __init__(self, plan: RunPlan) -> None:
        passes = plan.passes + (plan.hires.plan.passes if plan.hires else [])
        self.total = sum(len(each.steps) for each in passes) * len(plan.seeds)
        self._plan, self._done, self._group_end = plan, 0, 0
        self._timings = dict.fromkeys(("encode", "denoise", "decode"), 0.0)
        self._encoded: dict[int, EncodedPass] = {}  # by the id of the pass
        self._blank = cache(partial(_blank_preview, plan))  # so that it warns only once

    def finish(
        self, seeds: list[int], starts: list[InitialLatents]
    ) -> Generator[Step | None, None, list[_Output]]:
        """Denoise, decode and check a group of images. Yield each of its steps but the last."""
        plan = self._plan
        self._group_end += self.total // len(plan.seeds) * len(seeds)
        final = yield from self._denoise(plan, starts)
        if plan.hires:
            starts = yield from self._enlarge(plan.hires, seeds, final)
            final = yield from self._denoise(plan.hires.plan, starts)
        yield None
        with self.timed("decode"):
            images = [_decode(plan.last, x) for x in final]
        flags = [False] * len(images)
        if plan.filters:
            yield None
            with self.timed("check"):
                flags = flag_images(plan.filters, images)
        return list(map(_Output, seeds, images, final, flags))

    def step(self, clean: Array) -> Step:
        """Return the step that was just taken. `clean` is its estimate of the latents."""
        if self._plan.filters:
            blank = self._blank
            return Step(self._done, self.total, lambda quick: blank().copy(), has_preview=False)
        return Step(self._done, self.total, partial(_preview, self._plan, clean))

    def result(self, request: Request, outputs: list[_Output]) -> Result:
        """Return the images that aren't flagged, with the timings so far."""
        plan, passed = self._plan, [each for each in outputs if not each.is_flagged]
        model = plan.passes[0].model
        words = {word for each in model.adapters.embeddings.values() for word in each.words}
        return Result(
            images=[each.image for each in passed],
            request=request,
            seeds=[each.seed for each in passed],
            timings=self._timings | {"total": sum(self._timings.values())},
            latents=np.concatenate([each.latents for each in passed]),
            model=model.folder.name,
            refiner=plan.refiner,
            flagged_seeds=[each.seed for each in outputs if each.is_flagged],
            _supplied=tuple(plan.supplied.names),
            _words=tuple(sorted(words)),
            _fingerprints=plan.fingerprints,
        )

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings[stage] = self._timings.get(stage, 0.0) + time.perf_counter() - start

    def _denoise(
        self, plan: RunPlan, starts: list[InitialLatents]
    ) -> Generator[Step | None, None, list[Array]]:
        """Take each image through the plan's passes, and return the clean latents."""
        latents = [start.latents for start in starts]
        for pass_ in plan.passes:
            yield None
            with self.timed("encode"):
                if id(pass_) not in self._encoded:
                    self._encoded[id(pass_)] = encode_pass(plan, pass_)
                denoiser = Denoiser(plan, pass_, self._encoded[id(pass_)])
            yield None
            for index, start in enumerate(starts):
                steps = denoiser.steps(latents[index], start)
                for _ in pass_.steps:
                    with self.timed("denoise"), np.errstate(over="ignore", invalid="ignore"):
                        latents[index], clean = next(steps)
                    require_finite(latents[index], "sampler", "Try a lower guidance or more steps.")
                    self._done += 1
                    if self._done < self._group_end:
                        yield self.step(clean)
            del denoiser, steps  # they hold features, and on a GPU the sessions that made them
        scale = signal_scale(pass_.schedule.levels[-1].sigma)
        pairs = zip(starts, latents, strict=True)
        return [start.for_model(pass_.model).restore_unmasked(x * scale, 0) for start, x in pairs]

    def _enlarge(
        self, hires: Hires, seeds: list[int], latents: list[Array]
    ) -> Generator[None, None, list[InitialLatents]]:
        """Return where the hires pass starts: each image, enlarged, under its own seed's noise."""
        enlarger, plans = hires.enlarger, [replace(hires.plan, seeds=[seed]) for seed in seeds]
        yield None
        if enlarger.is_latent:
            with self.timed("upscale"):
                enlarged = map(enlarger.latents, latents)
                return list(chain.from_iterable(map(initial_latents, plans, enlarged)))
        with self.timed("decode"):
            images = [_decode(self._plan, x) for x in latents]
        yield None
        with self.timed("upscale"):
            sources = [SourceImage(enlarger.image(each)) for each in images]
        yield None
        with self.timed("encode"):
            pairs = zip(plans, sources, strict=True)
            return [initial_latents(replace(plan, source=source))[0] for plan, source in pairs]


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
