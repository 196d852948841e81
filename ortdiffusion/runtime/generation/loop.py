"""The one loop: from the first latents, through each pass, to images."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, require_finite, to_image
from ortdiffusion.errors import FlaggedError, flagged_text
from ortdiffusion.messages import collecting, warn
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.denoiser import EncodedPass, GuidedDenoiser
from ortdiffusion.runtime.generation.initial_latents import InitialLatents, initial_latents
from ortdiffusion.runtime.generation.plan import Pass, RunPlan
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.safety import flag_images
from ortdiffusion.runtime.sampling.samplers import signal_scale
from ortdiffusion.runtime.source_image import SourceImage


def generate(plan: RunPlan, hands_over: bool = False) -> Iterator[Step | None]:
    """Yield a Step after each denoising step, and None before switching networks.

    If it `hands_over`, each image is finished before the next starts. Otherwise each graph does all
    of its work before the next starts, so low memory loads it only once for a pass. Either way a
    graph takes one image at a time, so that none depends on what it was batched with.
    """
    steps, step = _Run(plan).steps(hands_over), None
    while not (step and step.result):
        with collecting(plan.warnings):  # never across a yield: each job has its own context
            step = next(steps)
        yield step


class _Output(NamedTuple):
    seed: int
    image: Image.Image
    latents: Array
    is_flagged: bool


class _Run:
    """What a request's images share: encoded prompts, the timings and one count of steps."""

    def __init__(self, plan: RunPlan) -> None:
        self._steps_per_image = sum(len(pass_.steps) for pass_ in plan.passes)
        self._plan, self._done, self._group_end = plan, 0, 0
        self._total = self._steps_per_image * plan.request.count
        self._timings = dict.fromkeys(("encode", "denoise", "decode"), 0.0)
        self._encoded: dict[Pass, EncodedPass] = {}
        self._blank = cache(partial(_blank_preview, plan))  # so that it warns only once

    def steps(self, hands_over: bool) -> Iterator[Step | None]:
        plan, request, count = self._plan, self._plan.request, self._plan.request.count
        seeds = [(request.seed + offset) % 2**64 for offset in range(count)]
        with self._timed("encode"):
            first_pass = plan.passes[0]
            starts = initial_latents(request, first_pass, seeds, plan.source, plan.arrays.latents)
        size, outputs = 1 if hands_over else count, list[_Output]()
        for first in range(0, count, size):
            group = slice(first, first + size)
            new = yield from self._finish(seeds[group], starts[group])
            outputs += new
            finished = None
            if hands_over and not new[0].is_flagged:
                finished = self._result(replace(plan.recorded, seed=new[0].seed, count=1), new)
            if len(outputs) < count:
                yield replace(self._step(new[-1].latents), finished=finished)
        if flagged := [output.seed for output in outputs if output.is_flagged]:
            if len(flagged) == count:
                raise FlaggedError.of(flagged)
            warn(flagged_text(flagged), "seed")
        result = self._result(plan.recorded, outputs)
        last = Step(self._done, self._total, lambda quick: result.images[-1], result)
        yield replace(last, finished=finished, warnings=list(plan.warnings))

    def _finish(
        self, seeds: list[int], starts: list[InitialLatents]
    ) -> Generator[Step | None, None, list[_Output]]:
        """Denoise, decode and check a group of images. Yield each of its steps but the last."""
        plan, latents = self._plan, [start.latents for start in starts]
        self._group_end += self._steps_per_image * len(seeds)
        for pass_ in plan.passes:
            if pass_.enlarger:
                starts = yield from self._enlarge(pass_, seeds, latents)
                latents = [start.latents for start in starts]
            latents = yield from self._denoise(pass_, starts, latents)
        yield None
        with self._timed("decode"):
            images = [_decode(plan, x) for x in latents]
        flags = [False] * len(images)
        if plan.filters:
            yield None
            with self._timed("check"):
                flags = flag_images(plan.filters, images)
        return list(map(_Output, seeds, images, latents, flags))

    def _denoise(
        self, pass_: Pass, starts: list[InitialLatents], latents: list[Array]
    ) -> Generator[Step | None, None, list[Array]]:
        """Take each image through a pass. Its latents are then clean, unless a refiner follows."""
        yield None
        with self._timed("encode"):
            if pass_ not in self._encoded:
                self._encoded[pass_] = EncodedPass(self._plan, pass_)
            denoiser = GuidedDenoiser(pass_, self._encoded[pass_])
        yield None
        for index, start in enumerate(starts):
            steps = denoiser.steps(latents[index], start)
            for _ in pass_.steps:
                with self._timed("denoise"), np.errstate(over="ignore", invalid="ignore"):
                    latents[index], clean = next(steps)
                require_finite(latents[index], "sampler", "Try a lower guidance or more steps.")
                self._done += 1
                if self._done < self._group_end:
                    yield self._step(clean)
        if len(pass_.steps) < pass_.schedule.steps:
            return latents
        scale = signal_scale(pass_.schedule.levels[-1].sigma)
        pairs = zip(starts, latents, strict=True)
        return [start.for_model(pass_.model).restore_unmasked(x * scale, 0) for start, x in pairs]

    def _enlarge(
        self, pass_: Pass, seeds: list[int], latents: list[Array]
    ) -> Generator[None, None, list[InitialLatents]]:
        """Return where the hires pass starts: each image, enlarged, under its own seed's noise."""
        assert pass_.enlarger is not None
        origins: list[Array] | list[SourceImage]
        yield None
        if pass_.enlarger.is_latent:
            with self._timed("upscale"):
                origins = list(map(pass_.enlarger.latents, latents))
        else:
            with self._timed("decode"):
                images = [_decode(self._plan, x) for x in latents]
            yield None
            with self._timed("upscale"):
                origins = [SourceImage(pass_.enlarger.image(image)) for image in images]
            yield None
        with self._timed("encode"):
            start = partial(initial_latents, self._plan.request, pass_)
            return [start([seed], origins[index])[0] for index, seed in enumerate(seeds)]

    def _step(self, clean: Array) -> Step:
        """Return the step that was just taken. `clean` is its estimate of the latents."""
        plan, blank = self._plan, self._blank
        return Step(
            self._done,
            self._total,
            (lambda quick: blank().copy()) if plan.filters else partial(_preview, plan, clean),
            has_preview=not plan.filters,
            warnings=list(plan.warnings),
        )

    def _result(self, request: Request, outputs: list[_Output]) -> Result:
        """Return the images that aren't flagged, with the timings and the warnings so far."""
        plan, passed = self._plan, [output for output in outputs if not output.is_flagged]
        model = plan.passes[0].model
        words = {word for table in model.adapters.embeddings.values() for word in table.words}
        return Result(
            images=[output.image for output in passed],
            request=request,
            seeds=[output.seed for output in passed],
            timings=self._timings | {"total": sum(self._timings.values())},
            latents=np.concatenate([output.latents for output in passed]),
            model=model.folder.name,
            refiner=plan.refiner.folder.name if plan.refiner else None,
            flagged_seeds=[output.seed for output in outputs if output.is_flagged],
            warnings=list(plan.warnings),
            _arrays=tuple(name for name, values in vars(plan.arrays).items() if values is not None),
            _words=tuple(sorted(words)),
            _fingerprints=plan.fingerprints,
        )

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings[stage] = self._timings.get(stage, 0.0) + time.perf_counter() - start


def _decode(plan: RunPlan, latents: Array, quick: bool = False) -> Image.Image:
    model = plan.passes[-1].model
    image = vae.quick_preview(model, latents) if quick else to_image(vae.decode(model, latents))
    return plan.source.composite(image) if plan.source else image


def _preview(plan: RunPlan, latents: Array, quick: bool) -> Image.Image:
    """Return the image so far at the finished size, which the passes before hires lack."""
    return _decode(plan, latents, quick).resize(plan.image_size, Image.Resampling.BILINEAR)


def _blank_preview(plan: RunPlan) -> Image.Image:
    """Return plain grey. A filter may pass a rough preview of the very image that it flags."""
    with collecting(plan.warnings):
        warn("Previews are plain grey until the images have passed their safety check.")
    has_alpha = plan.passes[-1].model.recipe.latents.has_alpha
    return Image.new("RGBA" if has_alpha else "RGB", plan.image_size, "gray")
