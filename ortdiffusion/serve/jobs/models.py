"""The served models: found by name, and unloaded when another needs their memory."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortdiffusion import ModelInfo, Pipeline, Request, Stream
from ortdiffusion.errors import InputError, check_whole
from ortdiffusion.runtime.safety import Filter
from ortdiffusion.serve.errors import HttpError

_LEAST_MAX_PIXELS = 1792 * 1024  # the largest of OpenAI's standard sizes


class ServedModel(NamedTuple):
    name: str
    pipeline: Pipeline
    info: ModelInfo


class ServedModels:
    """A server's models, of which the first is the default."""

    def __init__(
        self, pipelines: Sequence[Pipeline], max_pixels: int | None, safety_filter: Filter | None
    ) -> None:
        if not pipelines:
            raise InputError("A server needs a model. Give it at least one pipeline.")
        self._by_name: dict[str, ServedModel] = {}
        for pipeline in pipelines:
            if (info := pipeline.info).name in self._by_name:
                raise InputError(
                    f"Two models are named {info.name!r}, so clients couldn't tell them apart. "
                    "Leave out one, or rename its folder."
                )
            self._by_name[info.name] = ServedModel(info.name, pipeline, info)
        if max_pixels is None:
            areas = (model.info.width * model.info.height for model in self)
            max_pixels = max(4 * max(areas), _LEAST_MAX_PIXELS)
        check_whole("max_pixels", max_pixels, 64, 2**26)
        self.max_pixels, self._filter = max_pixels, safety_filter
        self._by_last_use = list(pipelines)  # the most recent last

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def named(self, name: object) -> ServedModel:
        """Return that model, or for no name the default."""
        if name in (None, ""):
            return next(iter(self))
        if not isinstance(name, str) or name not in self:
            listed, which = ", ".join(map(repr, self._by_name)), len(self._by_name) > 1
            message = f"This server has only {listed}. Use {'one of those' if which else 'that'}."
            raise HttpError(404, "model_not_found", message, field="model")
        return self._by_name[name]

    def stream(self, pipeline: Pipeline, request: Request, cancel: threading.Event) -> Stream:
        """Start generating, in the queue's thread. Graphs load as they are needed."""
        self._by_last_use.append(self._by_last_use.pop(self._by_last_use.index(pipeline)))
        pipeline.make_room(request, self._by_last_use)
        return pipeline.stream(request, cancel=cancel, safety_filter=self._filter)
