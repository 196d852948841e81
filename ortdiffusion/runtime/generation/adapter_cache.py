"""A pipeline's LoRAs and embeddings: those that it was set to, and those of its last request."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.errors import InputError, about
from ortdiffusion.files import companions, stamp
from ortdiffusion.interop.prompts import Tag, take_tags
from ortdiffusion.messages import option, warn
from ortdiffusion.options import MAX_FILES
from ortdiffusion.request import File, Request, embedding_choices, lora_choices
from ortdiffusion.runtime.adapters import embeddings
from ortdiffusion.runtime.adapters.branches import Adapters
from ortdiffusion.runtime.adapters.embeddings import Embedding, Embeddings
from ortdiffusion.runtime.adapters.lora import Lora, Scaled, read_lora, stack
from ortdiffusion.runtime.library.adapter_files import Library, folder_for_tags, preferred
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import NAMINGS


class _Source(NamedTuple):
    path: str
    rank: int | None = None


class AdapterCache:
    """LoRAs act on the base model alone, and embeddings on its refiner too."""

    def __init__(
        self, models: list[Model], lora_folder: File | None, embedding_folder: File | None
    ) -> None:
        self._models = models
        self.lora_folder, self.embedding_folder = (
            None if folder is None else Path(folder).absolute()
            for folder in (lora_folder, embedding_folder)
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
        with about("prompt"):
            prompt, tags = take_tags(request.prompt)
            tagged = self._tagged(tags) if tags else []
        loras = self.chosen if request.lora is None else lora_choices(request.lora)
        with about("lora" if loras else "prompt"):
            self._stack([(_Source(path), scale, scale) for path, scale in loras] + tagged)
            for warning in self._stacked.warnings:
                warn(warning)
        prompts = (prompt, request.negative or "")
        with about("embedding"):
            given = self._given(embedding_choices(request.embedding or ()), prompts)
        with about("prompt"):
            words = given + self._found(prompts, {embedding.word for embedding in given})
        base, *refiners = self._models
        adapted = [_with_words(base, self._last, words, base.recipe.is_refiner)]
        return prompt, adapted + [_with_words(last, Adapters(), words, True) for last in refiners]

    def _stack(self, wanted: list[tuple[_Source, float, float]]) -> None:
        """Combine the `wanted` LoRAs, each with its scales for the denoiser and the encoders."""
        read = {source: self._held.get(source) or self._read(source) for source, _, _ in wanted}
        self._recent = dict(read.values())
        key = tuple((read[source][0], scale, text_scale) for source, scale, text_scale in wanted)
        if key != self._last.key:
            scaled = (
                Scaled(read[source][1], scale, text_scale) for source, scale, text_scale in wanted
            )
            self._stacked = stack(scaled, self._encoders)
            self._last = Adapters(key, self._stacked.changes)

    def _tagged(self, tags: list[Tag]) -> list[tuple[_Source, float, float]]:
        """Return each file's scales. Repeats add up, so that copies can't fill the memory."""
        if len(tags) > MAX_FILES:
            raise InputError(f"The prompt names over {MAX_FILES} LoRAs. Use fewer.")
        library = Library(Path(folder_for_tags(self.lora_folder, tags)))
        totals: dict[_Source, tuple[float, float]] = {}
        for tag in tags:
            source = _Source(str(library.find(tag.name, "LoRA")), tag.rank)
            if any(other.path == source.path and other != source for other in totals):
                raise InputError(f"The tags give {tag.name[:80]!r} two ranks. Give it one.")
            scale, text_scale = totals.get(source, (0.0, 0.0))
            totals[source] = scale + tag.scale, text_scale + tag.text_scale
            if tag.ignored:
                arguments = ":".join(tag.ignored)[:80]
                warn(f"{arguments!r} has no effect in the tag of {tag.name[:80]!r}.")
        return [(source, *scales) for source, scales in totals.items()]

    def _read(self, source: _Source) -> tuple[object, Lora]:
        path = Path(source.path).absolute()
        state = (path, source.rank, *map(stamp, [path, *companions(path)]))
        if state not in self._recent:
            weights = self._models[0].weights()
            self._recent[state] = read_lora(
                source.path, weights, self._encoders, NAMINGS, source.rank
            )
        return state, self._recent[state]

    def _given(self, paths: Sequence[str], prompts: Sequence[str]) -> list[Embedding]:
        if paths and not _widths(self._models[0]):
            raise InputError(
                f"Embeddings are for CLIP, which this model lacks. Leave out {option('embedding')}."
            )
        given = embeddings.read_embeddings(paths)
        named = {embedding.word for embedding in embeddings.named_in(given, prompts)}
        for embedding in given:
            embedding.fitted(_widths(self._models[0]), self._models[0].recipe.is_refiner)
            if embedding.word not in named:
                warn(f"An embedding has no effect: {embedding.word!r} is in neither prompt.")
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
        for own in embeddings.named_in([*self._stacked.embeddings, *self._baked], prompts):
            try:
                if own.word not in taken and own.word not in found:
                    found[own.word] = self._checked(own)
            except InputError as error:
                faults.setdefault(own.word, error)
        # The name may be an ordinary word, so a file that doesn't suit mustn't stop the prompt.
        for word in sorted(faults.keys() - found.keys()):
            field = "prompt" if word in embeddings.folded(prompts[0]) else "negative"
            warn(f"{word!r} is read as plain words. {faults[word].template}", field)
        return list(found.values())

    def _checked(self, embedding: Embedding) -> Embedding:
        for model in self._models:
            is_refiner = model.recipe.is_refiner or model is not self._models[0]
            for part in embedding.fitted(_widths(model), is_refiner):
                model.check_takes_adapters(part)
        return embedding


def _with_words(
    model: Model, adapters: Adapters, words: list[Embedding], is_refiner: bool
) -> Model:
    if not words:
        return model.adapted(adapters)
    widths = _widths(model)
    fitted = {embedding.word: embedding.fitted(widths, is_refiner) for embedding in words}
    parts = {part: Embeddings({word: fitted[word][part] for word in fitted}) for part in widths}
    return model.adapted(adapters.with_embeddings(_digest(words), parts))


def _widths(model: Model) -> Mapping[str, int]:
    interfaces = {part: model.manifest.parts[part].interface for part in model.recipe.needs}
    return {part: sizes["width"] for part, sizes in interfaces.items() if "width" in sizes}


def _digest(words: Sequence[Embedding]) -> bytes:
    digest = hashlib.sha256()
    for embedding in words:
        for encoder, rows in embedding.vectors:
            digest.update(f"{embedding.word!r} {encoder} {rows.shape}".encode() + rows.tobytes())
    return digest.digest()
