"""From a request to the steps of its generation, with every check that needs no graph."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.generation.adapter_cache import Shelf
from ortdiffusion.runtime.generation.loop import generate, plan_turns
from ortdiffusion.runtime.generation.source_image import Canvas
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import MAX_TOTAL_PIXELS, Request
from ortdiffusion.runtime.request.settings import Settings
from ortdiffusion.runtime.request.supplied import Supplied, check_shape
from ortdiffusion.runtime.results.result import Step

log = logging.getLogger(__name__)

DEFAULT_REFINER_START = 0.8


class Prepared(NamedTuple):
    request: Request  # with every default filled in
    steps: Iterator[Step | None]


def prepare(shelf: Shelf, request: Request, supplied: Supplied) -> Prepared:
    if request.lora is None and shelf.chosen:
        request = replace(request, lora=shelf.chosen)
    prompt, (model, *refiners) = shelf.adapt(request)
    if request.refiner_start is None and refiners:
        request = replace(request, refiner_start=DEFAULT_REFINER_START)
    elif request.refiner_start is not None and not refiners:
        raise InputError("A refiner start needs a refiner. Add --refiner MODEL.")
    canvas = Canvas.of(request)
    if model.recipe.is_refiner and not canvas:
        log.warning("This is a refiner: it draws best after a base model, or from an --image.")
    request = _sized(request, model, canvas, supplied)
    settings = replace(Settings.resolve(request, model.recipe), prompt=prompt, supplied=supplied)
    _check_sizes(request.count, settings, model)
    turns = plan_turns(model, next(iter(refiners), None), settings, request.refiner_start)
    return Prepared(settings.fill(request), generate(turns, settings, request, canvas))


def _sized(request: Request, model: Model, canvas: Canvas | None, supplied: Supplied) -> Request:
    if supplied.latents is not None:
        height, width = (n * model.recipe.latents.downscale for n in supplied.latents.shape[2:])
        return replace(request, width=request.width or width, height=request.height or height)
    if canvas and not model.manifest.static:
        width, height = canvas.size_for(request, model.recipe)
        return replace(request, width=width, height=height)
    return request


def _check_sizes(count: int, settings: Settings, model: Model) -> None:
    if count > (most := MAX_TOTAL_PIXELS // (settings.width * settings.height)):
        raise InputError(
            f"One request holds at most {most} images of that size. Lower --count, or use "
            "`ortdiffusion batch`."
        )
    space, supplied = model.recipe.latents, settings.supplied
    if supplied.latents is not None:
        sides = [side // space.downscale for side in (settings.height, settings.width)]
        check_shape("latents", supplied.latents, [count, space.channels, *sides])
    supplied.check_embeds(model.manifest.parts[model.denoiser].interface)
