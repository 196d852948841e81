"""The runtime's front door."""

import dataclasses
import logging
import os
from collections.abc import Generator
from typing import Any, Self

from ortdiffusion.errors import InputError, ModelError, SetupError, check_choice, check_whole
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.canvas import Canvas
from ortdiffusion.runtime.catalog import locate
from ortdiffusion.runtime.families import FAMILIES
from ortdiffusion.runtime.fit import check_each_fits, fit_together
from ortdiffusion.runtime.generation import generate, plan_turns
from ortdiffusion.runtime.graphs import Graphs
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.providers import choose_provider
from ortdiffusion.runtime.request import Request, as_request
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.samplers import SAMPLERS
from ortdiffusion.runtime.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_REFINER_START = 0.8


class Pipeline:
    """Draws images with an export. Graphs load when first needed and stay until `close()`.

    `model` and `refiner` are each a folder, a name under `models/`, a hub id or "demo".
    `low_memory` holds one graph at a time; None turns it on if they don't fit together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        provider: str = "auto",
        refiner: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        low_memory: bool | None = None,
    ) -> None:
        if threads is not None:
            check_whole("threads", threads, 1, 1024)
        folders = [locate(name) for name in (model, refiner) if name is not None]
        able = set.intersection(*(set(Manifest.read(folder).providers) for folder in folders))
        self._graphs = Graphs(choose_provider(provider, able), threads, bool(low_memory))
        models = [Model(folder, self._graphs) for folder in folders]
        for each in models:
            _check_can_draw(each)
        self._model, self._refiner = models[0], None if refiner is None else models[1]
        if self._refiner:
            _check_can_refine(self._model, self._refiner)
        check_each_fits(models)
        if low_memory is None:
            self._graphs.low_memory = not fit_together(models)
        self._closed = False

    @property
    def provider(self) -> str:
        return self._graphs.provider.name

    @property
    def low_memory(self) -> bool:
        return self._graphs.low_memory

    def generate(self, request: Request | str, /, **options: Any) -> Result:
        """Draw a prompt or a `Request`. Keywords are the fields of `Request`."""
        result = next(step.result for step in self.stream(request, **options) if step.result)
        return result

    def stream(self, request: Request | str, /, **options: Any) -> Generator[Step, None, None]:
        """Like `generate`, a step at a time. Leaving the loop stops the work."""
        if self._closed:
            raise InputError("This pipeline is closed. Open a new one.")
        request = as_request(request, options)
        if request.refiner_start is None and self._refiner:
            request = dataclasses.replace(request, refiner_start=DEFAULT_REFINER_START)
        elif request.refiner_start is not None and not self._refiner:
            raise InputError("A refiner start needs a refiner. Add --refiner MODEL.")
        canvas = Canvas.of(request)
        if self._model.recipe.is_refiner and not canvas:
            log.warning("This is a refiner: it draws best after a base model, or from an --image.")
        if canvas and not self._model.manifest.static:
            width, height = canvas.size_for(request, self._model.recipe)
            request = dataclasses.replace(request, width=width, height=height)
        settings = Settings.resolve(request, self._model.recipe)
        turns = plan_turns(self._model, self._refiner, settings, request.refiner_start)
        return generate(turns, settings, request, canvas)

    def close(self) -> None:
        self._closed = True
        for model in filter(None, (self._model, self._refiner)):
            model.close()
        self._graphs.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_can_draw(model: Model) -> None:
    check_choice("sampler in the manifest", model.recipe.defaults.sampler, SAMPLERS)
    if model.manifest.family not in FAMILIES:
        raise ModelError(
            f"{model.folder} is of the unknown family {model.manifest.family!r}. "
            "Upgrade ortdiffusion."
        )
    if (provider := model.graphs.provider.name) not in model.manifest.providers:
        raise SetupError(
            f"{model.folder.name} runs on {', '.join(model.manifest.providers)}, not on "
            f"{provider}. Use one of those, or export it with another --precision or --target."
        )


def _check_can_refine(base: Model, refiner: Model) -> None:
    if base.manifest.family != refiner.manifest.family:
        fault = f"it is of the {refiner.manifest.family} family, not {base.manifest.family}"
    elif base.recipe.latents != refiner.recipe.latents:
        fault = "their latents differ in shape or scale"
    elif refiner.recipe.is_inpainting:
        fault = "it is an inpainting model"
    else:
        return
    raise ModelError(
        f"{refiner.folder.name} can't refine {base.folder.name}: {fault}. "
        "Use a refiner made for this model, as sdxl-refiner is for sdxl."
    )
