"""A pipeline's LoRAs: those that it was set to, and those of its last request."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.files import adapter_file
from ortdiffusion.runtime.adapters.active import Adapters
from ortdiffusion.runtime.adapters.choices import (
    MAX_FILES,
    File,
    Tag,
    embedding_choices,
    lora_choices,
    take_tags,
)
from ortdiffusion.runtime.adapters.embeddings import Embeddings, read_embeddings
from ortdiffusion.runtime.adapters.files import Library, recent_library
from ortdiffusion.runtime.adapters.lora import Lora, Scaled, read_lora, stack
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import Request

log = logging.getLogger(__name__)


def named_files(
    request: Request, *, lora_folder: File | None = None, embedding_folder: File | None = None
) -> list[Path]:
    """Return the files that a request's prompts call up by name: LoRAs, and then embeddings.

    They are found as a `Pipeline` with these folders finds them, with the same errors.
    """
    prompt, tags = take_tags(request.prompt)
    loras = recent_library(lora_folder) if tags and lora_folder is not None else None
    paths = [_find(tag, loras) for tag in tags]
    if embedding_folder is not None:
        named = recent_library(embedding_folder).named_in(prompt, request.negative or "")
        paths += [path for each in named.values() for path in each]
    return list(dict.fromkeys(path if path.is_file() else adapter_file(path) for path in paths))


class AdapterCache:
    """LoRAs act on the base model alone, and embeddings on its refiner too."""

    def __init__(
        self, models: list[Model], lora_folder: File | None, embedding_folder: File | None
    ) -> None:
        self._models = models
        self._lora_folder, self._embedding_folder = (
            None if each is None else Path(each).absolute()
            for each in (lora_folder, embedding_folder)
        )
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
        library = Library(self._lora_folder) if tags and self._lora_folder else None
        for tag in tags:
            scale, text_scale = totals.get(path := str(_find(tag, library)), (0.0, 0.0))
            totals[path] = scale + tag.scale, text_scale + tag.text_scale
        return [(path, *scales) for path, scales in totals.items()]

    def _read(self, path: str) -> tuple[object, Lora]:
        stamp = _stamp(path)
        if stamp not in self._recent:
            self._recent[stamp] = read_lora(path, self._models[0].layer_shapes(), self._encoders)
        return stamp, self._recent[stamp]


def _find(tag: Tag, library: Library | None) -> Path:
    if library is None:
        raise InputError(
            f"The prompt asks for the LoRA {tag.name[:80]!r}, and there is no folder to look "
            "in. Remove the tag, or open the pipeline with lora_folder."
        )
    return library.find(tag.name, "LoRA")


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
