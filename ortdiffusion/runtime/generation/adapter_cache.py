"""A pipeline's LoRAs and embeddings: those that it was set to, and those of its last request."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import InputError
from ortdiffusion.files import companions
from ortdiffusion.interop.prompts import Tag, take_tags
from ortdiffusion.options import MAX_FILES
from ortdiffusion.request import File, Request, embedding_choices, lora_choices
from ortdiffusion.runtime.adapters import embeddings
from ortdiffusion.runtime.adapters.active import Adapters
from ortdiffusion.runtime.adapters.embeddings import Embedding, Embeddings
from ortdiffusion.runtime.adapters.lora import Lora, Scaled, read_lora, stack
from ortdiffusion.runtime.library.adapter_files import Library, preferred, recent_library, stamp
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import NAMINGS

log = logging.getLogger(__name__)


class _Source(NamedTuple):
    path: str
    rank: int | None = None


def named_files(
    request: Request, *, lora_folder: File | None = None, embedding_folder: File | None = None
) -> list[Path]:
    """Return the files that a request's prompts call up by name: LoRAs, and then embeddings.

    They are found as a `Pipeline` with these folders finds them, with the same errors. Embeddings
    for other models are among them, though a pipeline passes over those.
    """
    prompt, tags = take_tags(request.prompt)
    paths = []
    if tags:
        loras = recent_library(_needed(lora_folder, tags))
        paths += [loras.file_of(loras.find(tag.name, "LoRA")) for tag in tags]
    if embedding_folder is not None:
        words = recent_library(embedding_folder)
        named = words.named_in(prompt, request.negative or "").values()
        paths += [words.file_of(path) for each in named for path in each]
    return list(dict.fromkeys(paths))


class AdapterCache:
    """LoRAs act on the base model alone, and embeddings on its refiner too."""

    def __init__(
        self, models: list[Model], lora_folder: File | None, embedding_folder: File | None
    ) -> None:
        self._models = models
        self.lora_folder, self.embedding_folder = (
            None if each is None else Path(each).absolute()
            for each in (lora_folder, embedding_folder)
        )
        self._encoders = models[0].manifest.with_role("prompt")
        self._baked = embeddings.read_bundles(
            models[0].folder / name for name in models[0].manifest.embedding_files
        )
        self.chosen: tuple[tuple[str, float], ...] = ()
        self._held: dict[_Source, tuple[object, Lora]] = {}  # the chosen ones, as they were then
        self._recent: dict[object, Lora] = {}
        self._stacked, self._last = Lora({}), Adapters()

    def choose(self, choices: Sequence[tuple[str, float]]) -> None:
        chosen = tuple((str(Path(path).absolute()), scale) for path, scale in choices)
        self._held = {_Source(path): self._read(_Source(path)) for path, _ in chosen}
        self.chosen, self._recent = chosen, {}
        self._stacked, self._last = Lora({}), Adapters()

    def adapt(self, request: Request) -> tuple[str, list[Model]]:
        """Return the prompt without its tags, and the models with this request's adapters."""
        prompt, tags = take_tags(request.prompt)
        self._stack(self.chosen if request.lora is None else lora_choices(request.lora), tags)
        for warning in self._stacked.warnings:
            log.warning("%s", warning)
        prompts = (prompt, request.negative or "")
        given = self._given(embedding_choices(request.embedding or ()), prompts)
        words = given + self._found(prompts, {each.word for each in given})
        base, *refiners = self._models
        adapted = [_with_words(base, self._last, words, base.recipe.is_refiner)]
        return prompt, adapted + [_with_words(each, Adapters(), words, True) for each in refiners]

    def _stack(self, loras: Sequence[tuple[str, float]], tags: list[Tag]) -> None:
        wanted = [(_Source(path), scale, scale) for path, scale in loras]
        wanted += self._tagged(tags) if tags else []
        read = {source: self._held.get(source) or self._read(source) for source, _, _ in wanted}
        self._recent = dict(read.values())
        key = tuple((read[source][0], *scales) for source, *scales in wanted)
        if key != self._last.key:
            scaled = (Scaled(read[source][1], *scales) for source, *scales in wanted)
            self._stacked = stack(scaled, self._encoders)
            self._last = Adapters(key, self._stacked.changes)

    def _tagged(self, tags: list[Tag]) -> list[tuple[_Source, float, float]]:
        """Return each file's scales. Repeats add up, so that copies can't fill the memory."""
        if len(tags) > MAX_FILES:
            raise InputError(f"The prompt names over {MAX_FILES} LoRAs. Use fewer.")
        library = Library(Path(_needed(self.lora_folder, tags)))
        totals: dict[_Source, tuple[float, float]] = {}
        for tag in tags:
            source = _Source(str(library.find(tag.name, "LoRA")), tag.rank)
            if any(each.path == source.path and each != source for each in totals):
                raise InputError(f"The tags give {tag.name[:80]!r} two ranks. Give it one.")
            scale, text_scale = totals.get(source, (0.0, 0.0))
            totals[source] = scale + tag.scale, text_scale + tag.text_scale
            if tag.ignored:
                arguments = ":".join(tag.ignored)[:80]
                log.warning("%r has no effect in the tag of %r.", arguments, tag.name[:80])
        return [(source, *scales) for source, scales in totals.items()]

    def _read(self, source: _Source) -> tuple[object, Lora]:
        files = (Path(source.path), *companions(source.path))
        state = (Path(source.path).absolute(), source.rank, *map(stamp, files))
        if state not in self._recent:
            weights = self._models[0].weights()
            self._recent[state] = read_lora(
                source.path, weights, self._encoders, NAMINGS, source.rank
            )
        return state, self._recent[state]

    def _given(self, paths: Sequence[str], prompts: Sequence[str]) -> list[Embedding]:
        if paths and not _widths(self._models[0]):
            raise InputError(
                "Embeddings are for CLIP, which this model lacks. Leave out --embedding."
            )
        given = embeddings.read_embeddings(paths)
        named = {each.word for each in embeddings.named_in(given, prompts)}
        for each in given:
            each.fitted(_widths(self._models[0]), self._models[0].recipe.is_refiner)
            if each.word not in named:
                log.warning("An embedding has no effect: %r is in neither prompt.", each.word)
        return given

    def _found(self, prompts: Sequence[str], taken: set[str]) -> list[Embedding]:
        """Return the embeddings that the prompts name: the folder's, or else a LoRA's own."""
        found: dict[str, Embedding] = {}
        faults: dict[str, InputError] = {}
        if self.embedding_folder:
            library = Library(self.embedding_folder)
            named = {w: paths for w, paths in library.named_in(*prompts).items() if w not in taken}
            if len(named) > MAX_FILES:
                raise InputError(f"The prompts name over {MAX_FILES} embeddings. Use fewer.")
            for word, paths in named.items():
                usable = {}
                for path in paths:
                    try:
                        usable[path] = self._checked(embeddings.read_named(path, word))
                    except InputError as error:
                        faults.setdefault(word, error)
                if best := preferred(usable):
                    if len({_digest([usable[path]]) for path in best}) > 1:
                        raise library.ambiguity(word, best)
                    found[word] = usable[best[0]]
        for each in embeddings.named_in([*self._stacked.embeddings, *self._baked], prompts):
            try:
                if each.word not in taken and each.word not in found:
                    found[each.word] = self._checked(each)
            except InputError as error:
                faults.setdefault(each.word, error)
        # The name may be an ordinary word, so a file that doesn't suit mustn't stop the prompt.
        for word in sorted(faults.keys() - found.keys()):
            log.warning("%r is read as plain words. %s", word, faults[word])
        return list(found.values())

    def _checked(self, embedding: Embedding) -> Embedding:
        for model in self._models:
            is_refiner = model.recipe.is_refiner or model is not self._models[0]
            for part in embedding.fitted(_widths(model), is_refiner):
                model.check_takes_adapters(part)
        return embedding


def _needed(lora_folder: File | None, tags: list[Tag]) -> File:
    if lora_folder is None:
        raise InputError(
            f"The prompt asks for the LoRA {tags[0].name[:80]!r}, and there is no folder to look "
            "in. Remove the tag, or open the pipeline with lora_folder."
        )
    return lora_folder


def _with_words(
    model: Model, adapters: Adapters, words: list[Embedding], is_refiner: bool
) -> Model:
    if not words:
        return model.adapted(adapters)
    fitted = {each.word: each.fitted(_widths(model), is_refiner) for each in words}
    parts = {
        p: Embeddings({word: each[p] for word, each in fitted.items()}) for p in _widths(model)
    }
    return model.adapted(adapters.with_embeddings(_digest(words), parts))


def _widths(model: Model) -> Mapping[str, int]:
    interfaces = {part: model.manifest.parts[part].interface for part in model.recipe.needs}
    return {part: each["width"] for part, each in interfaces.items() if "width" in each}


def _digest(words: Sequence[Embedding]) -> bytes:
    digest = hashlib.sha256()
    for each in words:
        for encoder, values in each.vectors:
            digest.update(f"{each.word!r} {encoder} {values.shape}".encode() + values.tobytes())
    return digest.digest()
