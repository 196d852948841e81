"""A pipeline's LoRAs: those that it was set to, and those of its last request."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.active import Adapters
from ortdiffusion.runtime.adapters.choices import (
    MAX_FILES,
    Tag,
    embedding_choices,
    lora_choices,
    take_tags,
)
from ortdiffusion.runtime.adapters.embeddings import Embeddings, read_embeddings
from ortdiffusion.runtime.adapters.files import find_by_name
from ortdiffusion.runtime.adapters.lora import Lora, Scaled, read_lora, stack
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import Request

log = logging.getLogger(__name__)


class AdapterCache:
    """LoRAs act on the base model alone, and embeddings on its refiner too."""

    def __init__(self, models: list[Model], folder: Path | None) -> None:
        self._models, self._folder = models, folder
        self._encoders = models[0].manifest.with_role("prompt")
        self.chosen: tuple[tuple[str, float], ...] = ()
        self._held: dict[str, tuple[object, Lora]] = {}  # the chosen ones, as they were then
        self._recent: dict[object, Lora] = {}
        self._last = Adapters()

    def choose(self, choices: Sequence[tuple[str, float]]) -> None:
        chosen = tuple((str(Path(path).absolute()), scale) for path, scale in choices)
        self._held = {path: self._read(path) for path, _ in chosen}
        self.chosen, self._recent, self._last = chosen, {}, Adapters()

    def adapt(self, request: Request) -> tuple[str, list[Model]]:
        """Return the prompt without its tags, and the models with this request's adapters."""
        prompt, tags = take_tags(request.prompt)
        loras = self.chosen if request.lora is None else lora_choices(request.lora)
        embeddings = embedding_choices(request.embedding or ())
        if len(tags) > MAX_FILES:
            raise InputError(f"The prompt names over {MAX_FILES} LoRAs. Use fewer.")
        wanted = [(path, scale, scale) for path, scale in loras]
        wanted += self._tagged(tags)
        read = {path: self._held.get(path) or self._read(path) for path, _, _ in wanted}
        self._recent = dict(read.values())
        key = tuple((read[path][0], *scales) for path, *scales in wanted)
        if key != self._last.key:
            scaled = (Scaled(read[path][1], *scales) for path, *scales in wanted)
            self._last = Adapters(key, stack(scaled, self._encoders))
        adapted: list[Model] = []
        for model in self._models:
            adapters = Adapters() if adapted else self._last
            if embeddings:
                words = _words(model, embeddings, is_refiner=bool(adapted))
                stamps = (adapters.key, *map(_stamp, embeddings))
                adapters = Adapters(stamps, adapters.lora, words)
            adapted.append(model.adapted(adapters))
        for each in list(adapted[0].adapters.embeddings.values())[:1]:
            for word in each.absent_from(f"{prompt} {request.negative or ''}"):
                log.warning("An embedding has no effect: %r is in neither prompt.", word)
        return prompt, adapted

    def _tagged(self, tags: list[Tag]) -> list[tuple[str, float, float]]:
        """Return each file's scales. Repeats add up, so that copies can't fill the memory."""
        totals: dict[str, tuple[float, float]] = {}
        for tag in tags:
            scale, text_scale = totals.get(path := self._find(tag), (0.0, 0.0))
            totals[path] = scale + tag.scale, text_scale + tag.text_scale
        return [(path, *scales) for path, scales in totals.items()]

    def _find(self, tag: Tag) -> str:
        if self._folder is None:
            raise InputError(
                f"The prompt asks for the LoRA {tag.name[:80]!r}, and there is no folder to look "
                "in. Remove the tag, or open the pipeline with lora_folder."
            )
        return str(find_by_name(tag.name, self._folder, "LoRA"))

    def _read(self, path: str) -> tuple[object, Lora]:
        stamp = _stamp(path)
        if stamp not in self._recent:
            self._recent[stamp] = read_lora(path, self._models[0].layer_shapes(), self._encoders)
        return stamp, self._recent[stamp]


def _words(model: Model, paths: Sequence[str], is_refiner: bool) -> dict[str, Embeddings]:
    interfaces = {part: model.manifest.parts[part].interface for part in model.recipe.needs}
    widths = {part: each["width"] for part, each in interfaces.items() if "width" in each}
    if not widths:
        raise InputError("Embeddings are for CLIP, which this model lacks. Leave out --embedding.")
    return read_embeddings(paths, widths, is_refiner or model.recipe.is_refiner)


def _stamp(path: str) -> object:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return object()  # reading it says what is wrong
    return Path(path).absolute(), status.st_ino, status.st_size, status.st_mtime_ns
