"""The one loop: from the first latents, through each pass, to images."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, require_finite, to_image, to_pixels
from ortdiffusion.errors import FlaggedError, flagged_text
from ortdiffusion.messages import collecting, warn
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.generation.denoiser import EncodedPass, GuidedDenoiser, InitialLatents
from ortdiffusion.runtime.generation.plan import Pass, RunPlan
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.safety import flag_images
from ortdiffusion.runtime.sampling.noise import NOISES
from ortdiffusion.runtime.sampling.samplers import signal_scale
from ortdiffusion.runtime.source_image import SourceImage, refuse_empty_mask
from ortdiffusion.runtime.upscaling import LATENT, resized_latents, upscaled

# Up to this, diffusers reads a latent's mask from its first pixel, and beyond from its middle.
_CORNER_DOWNSCALE = 8
_LANCZOS = Image.Resampling.LANCZOS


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
    """The state that a request's images share: encoded prompts, timings and one count of steps."""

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
            starts = _initial_latents(plan, plan.passes[0], seeds, plan.source)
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
            if pass_.is_hires:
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
        plan, size = self._plan, pass_.size
        origins: list[Array] | list[SourceImage]
        yield None
        if plan.request.upscaler == LATENT:
            with self._timed("upscale"):
                origins = [resized_latents(pass_.model, x, size) for x in latents]
        else:
            with self._timed("decode"):
                images = [_decode(plan, x) for x in latents]
            yield None
            with self._timed("upscale"):
                large = map(partial(upscaled, plan.upscaler), images) if plan.upscaler else images
                origins = [SourceImage(image.resize(size, _LANCZOS)) for image in large]
            yield None
        with self._timed("encode"):
            start = partial(_initial_latents, plan, pass_)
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


def _initial_latents(
    plan: RunPlan, pass_: Pass, seeds: list[int], origin: SourceImage | Array | None
) -> list[InitialLatents]:
    """Return each seed's start: noise alone, or on a source image or clean latents as `origin`.

    Noise comes in diffusers' order: the source's latents, the noise on them, the masked source's.
    """
    request, model, size, schedule = plan.request, pass_.model, pass_.size, pass_.schedule
    shape, is_inpainting = (1, *model.latent_shape(size)), model.recipe.is_inpainting
    if isinstance(origin, SourceImage):
        pixels, pixel_mask = to_pixels(origin.resized(size)), origin.repainted(size)
        step = model.recipe.latents.downscale
        first = step // 2 if step > _CORNER_DOWNSCALE else 0
        has_mask, mask = origin.mask is not None, pixel_mask[..., first::step, first::step]
        if not mask.any():
            refuse_empty_mask(request, f"{step} pixels")
        strength = request.hires_strength if pass_.is_hires else request.strength
        is_from_noise = (has_mask or is_inpainting) and strength == 1
        whole = None if is_from_noise and is_inpainting else vae.encode(model, pixels)
        masked = vae.encode(model, pixels * ~pixel_mask) if is_inpainting else None
    else:  # an inpainting model repaints all of a blank image
        has_mask, mask = False, np.ones((1, 1, *shape[2:]), bool)
        is_from_noise = origin is None
        whole = None if origin is None else vae.Encoded(origin)
        blank = np.zeros((1, 3, size.height, size.width), np.float32)
        masked = vae.Encoded(vae.encode(model, blank).mean) if is_inpainting else None

    own_noise = None if pass_.is_hires else plan.arrays.latents
    starts = []
    for index, seed in enumerate(seeds):
        noise = NOISES[request.rng](seed, shape)
        source = whole.sample(noise) if whole else None
        added = noise() if own_noise is None else own_noise[index : index + 1]
        channels = None
        if masked:
            channels = np.concatenate([mask, masked.sample(noise)], 1, dtype=np.float32)
        elif has_mask and whole:
            whole.sample(noise)  # diffusers samples the masked source, though it has no use for it
        x = added * schedule.noise_scale
        if source is not None and not is_from_noise:
            x = source + schedule.levels[0].sigma * added
        starts.append(InitialLatents(x, added, noise, source, mask if has_mask else None, channels))
    return starts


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
