"""The served models: found by name, and unloaded when another needs their memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from ortdiffusion import ModelInfo, Pipeline, Request, Stream
from ortdiffusion.errors import InputError, check_whole
from ortdiffusion.serve.errors import HttpError
from ortdiffusion.serve.jobs import Job

_LEEWAY = 4  # for an estimate, so that it refuses nothing that the exact check would pass


class SizeLimit:
    def __init__(self, max_pixels: int, own_pixels: int) -> None:
        self.max_pixels, self._own_pixels = max_pixels, own_pixels

    def check_asked(self, request: Request) -> None:
        self._check((request.width or 0, request.height or 0))

    def check_before_planning(self, request: Request, shape: Image.Image) -> None:
        """Planning extends the picture and resizes control images, which would take memory."""
        left, top, right, bottom = map(int, request.outpaint or (0, 0, 0, 0))
        width, height = left + shape.width + right, top + shape.height + bottom
        if request.outpaint:
            remedy = "Send a smaller image, or ask for narrower margins."
            self._check((width, height), "With outpaint, ", remedy)
        least = min(math.sqrt(self._own_pixels / (width * height)), 1)
        scale = (request.width or 0) / width or (request.height or 0) / height or least
        sides = (request.width or width * scale, request.height or height * scale)
        size = [round(side * (request.hires or 1)) for side in sides]
        if request.control_image and math.prod(size) > _LEEWAY * self.max_pixels:
            self._check(size, "About ")

    def check_planned(self, steps: Stream) -> None:
        """The pixels of references cost as much as the image's."""
        size, references = steps.drawn_size, reference_pixels(steps)
        start = "With hires, " if steps.request.hires else ""
        if references and math.prod(size) + references > self.max_pixels:
            raise InputError(
                f"{start}{size_text(size)} and the {references:,} pixels that the model reads as "
                f"references are more than this server's {self.max_pixels:,} pixels. Ask for a "
                "smaller size, or send fewer images."
            )
        self._check(size, start)

    def _check(
        self, size: Sequence[int], start: str = "", remedy: str = "Ask for a smaller size."
    ) -> None:
        if math.prod(size) > self.max_pixels:
            limit = f"this server's {self.max_pixels:,} pixels"
            raise InputError(f"{start}{size_text(size)} is more than {limit}. {remedy}")


def reference_pixels(steps: Stream) -> int:
    return sum(map(math.prod, steps.reference_sizes))


def size_text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


_LEAST_MAX_PIXELS = 1792 * 1024  # the largest of OpenAI's standard sizes


class ServedModel(NamedTuple):
    pipeline: Pipeline
    info: ModelInfo
    limit: SizeLimit

    @property
    def name(self) -> str:
        return self.info.name


class Models:
    """The first is the default."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        max_pixels: int | None,
        safety_filter: Callable[[Image.Image], bool] | None,
    ) -> None:
        if not pipelines:
            raise InputError("A server needs a model. Give it at least one pipeline.")
        infos = [each.info for each in pipelines]
        if max_pixels is None:
            max_pixels = max(*(4 * each.width * each.height for each in infos), _LEAST_MAX_PIXELS)
        check_whole("max_pixels", max_pixels, 64, 2**26)
        self.max_pixels, self._filter = max_pixels, safety_filter
        self._by_name: dict[str, ServedModel] = {}
        for pipeline, info in zip(pipelines, infos, strict=True):
            if info.name in self._by_name:
                raise InputError(
                    f"Two models are named {info.name!r}, so clients couldn't tell them apart. "
                    "Leave out one, or rename its folder."
                )
            limit = SizeLimit(max_pixels, info.width * info.height)
            self._by_name[info.name] = ServedModel(pipeline, info, limit)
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
            raise HttpError(404, "model_not_found", message, param="model")
        return self._by_name[name]

    def stream(self, model: ServedModel, request: Request, job: Job) -> Stream:
        """Start drawing, in the queue's thread. Graphs load as they are needed."""
        pipeline = model.pipeline
        self._by_last_use.append(self._by_last_use.pop(self._by_last_use.index(pipeline)))
        pipeline.make_room(request, self._by_last_use)
        return pipeline.stream(request, cancel=job.cancel, safety_filter=self._filter)
