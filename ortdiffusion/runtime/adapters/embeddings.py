"""Textual inversions (Gal et al. 2022): new words, as vectors for each CLIP."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError
from ortdiffusion.messages import option
from ortdiffusion.options import MAX_FILES
from ortdiffusion.runtime.adapters.keys import BUNDLED, EMBEDDING_KEYS
from ortdiffusion.weights import TensorFile

MAX_EMBEDDING_BYTES = 10**7
MAX_VECTORS = 75
_WIDTHS = "768 for SD 1.x, 1024 for SD 2, or 768 and 1280 for SDXL"
_WEB_UI = "string_to_param."
_IN_BUNDLE = re.compile(rf"(.+?)\.({'|'.join(EMBEDDING_KEYS)}|{_WEB_UI}.*|string_to_token\..*)")
_UNNAMED = re.compile(rf"(?<![^.])({'|'.join(EMBEDDING_KEYS)}|{_WEB_UI}.*)$")
_WORD = re.compile(r"\w+")
_SPACES = re.compile(r"\s{2,}|[^\S ]")
_ESCAPED = re.compile(r"\\([][()\\])")


class Vocabulary:
    """Folded names to find in prompts, which takes no longer for thousands than for a few."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, names):
            self._by_word[max(_WORD.findall(name), key=len, default="")].append(name)

    def found_in(self, prompt: str) -> list[str]:
        """Return the names that the prompt holds, in order. Their brackets may be escaped."""
        if not self._by_word:
            return []
        text = _ESCAPED.sub(r"\1", folded(prompt))
        words = self._by_word.keys() & {"", *_WORD.findall(text)}
        names = sorted(name for word in words for name in self._by_word[word] if name in text)
        return list(dict.fromkeys(_pattern_of(names).findall(text))) if names else []


class Vectors(NamedTuple):
    encoder: str | None  # if the file states it
    values: Array


class Embedding(NamedTuple):
    file: str  # its name
    word: str
    vectors: Sequence[Vectors]

    def fitted(self, widths: Mapping[str, int], is_refiner: bool = False) -> Tensors:
        """Return the vectors for each encoder. A refiner ignores those of other widths."""
        if not widths:
            raise InputError(f"{self.file} is an embedding for CLIP, which this model lacks.")
        parts: Tensors = {}
        for named, values in self.vectors:
            free = (part for part in widths if named in (None, part) and part not in parts)
            if encoder := next((part for part in free if widths[part] == values.shape[1]), None):
                parts[encoder] = values
            elif not is_refiner:
                raise InputError(
                    f"{self.file} doesn't fit this model: it has vectors of width "
                    f"{values.shape[1]} for {self.word!r}, which no text encoder can take. "
                    f"Widths are {_WIDTHS}."
                )
        if parts.keys() != widths.keys() or len(set(map(len, parts.values()))) > 1:
            raise InputError(
                f"The embedding {self.word!r} needs as many vectors for each of this model's text "
                "encoders. Use one made for the model's own family."
            )
        return parts


class Embeddings:
    """One encoder's new words. Row `n` of `vectors` has the token id `-1 - n`."""

    def __init__(self, words: Mapping[str, Array]) -> None:
        self.vectors = np.concatenate(list(words.values()))
        rows = iter(range(len(self.vectors)))
        self._ids = {word: [-1 - next(rows) for _ in block] for word, block in words.items()}
        self._pattern = _pattern_of(words)

    @property
    def words(self) -> list[str]:
        return list(self._ids)

    def split(self, text: str) -> Iterator[str | list[int]]:
        """Yield plain text and the ids of new words in turn. CLIP ignores letter case."""
        for place, piece in enumerate(self._pattern.split(folded(text))):
            yield self._ids[piece] if place % 2 else piece


def folded(text: str) -> str:
    """Return the form in which names are compared. CLIP's tokenizer reads both forms alike."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text).lower())


def read_embeddings(paths: Iterable[str]) -> list[Embedding]:
    """Return each word's embedding. One word's vectors may come from a file for each encoder."""
    words: dict[str, Embedding] = {}
    for path in dict.fromkeys(paths):
        file, tensors = _tensors(path)
        for key, values in tensors.items():
            is_unnamed = key in EMBEDDING_KEYS or key.startswith(_WEB_UI) or not key
            word = folded(Path(path).stem if is_unnamed else key).strip()
            earlier = words[word].vectors if word in words else ()
            words[word] = Embedding(file, word, [*earlier, _vectors(file, word, key, values)])
    return list(words.values())


def read_named(path: Path, word: str) -> Embedding:
    """Return a file's embedding under this word, whatever the file calls it."""
    file, tensors = _tensors(str(path))
    return Embedding(file, word, [_vectors(file, word, key, tensors[key]) for key in tensors])


def bundled_embeddings(file: str, tensors: Tensors) -> list[Embedding]:
    """Return the embeddings that a LoRA's file holds, in the web UI's layout."""
    words = defaultdict(list)
    for name in sorted(name for name in tensors if BUNDLED in name):
        if (match := _IN_BUNDLE.fullmatch(name.partition(BUNDLED)[2][:400])) is None:
            raise InputError(f"{file} has an embedding of no known layout: {name[:200]}. Check it.")
        if not match[2].startswith("string_to_token"):
            word = folded(match[1]).strip()
            words[word].append(_vectors(file, word, match[2], tensors[name]))
    return [Embedding(file, word, vectors) for word, vectors in words.items()]


def write_bundle(path: Path, encoder: str, words: Mapping[str, Array]) -> None:
    """Write one encoder's vectors for each word."""
    key = next(key for key, part in EMBEDDING_KEYS.items() if part == encoder)
    tensors = {f"{BUNDLED}{word}.{key}": values for word, values in words.items()}
    path.write_bytes(safetensors.numpy.save(tensors))


def read_bundles(paths: Iterable[Path]) -> list[Embedding]:
    """Return the embeddings that `write_bundle` wrote, in a file for each encoder."""
    files = [TensorFile(str(path), "embedding", MAX_FILES * MAX_EMBEDDING_BYTES) for path in paths]
    tensors = {key: values for file in files for key, values in file.read().items()}
    return bundled_embeddings("The export's embedding", tensors)


def named_in(embeddings: Iterable[Embedding], prompts: Iterable[str]) -> list[Embedding]:
    """Return the embeddings that the prompts name. Of two for one word, the first counts."""
    by_word = {embedding.word: embedding for embedding in reversed(list(embeddings))}
    vocabulary = Vocabulary(by_word)
    words = dict.fromkeys(word for prompt in prompts for word in vocabulary.found_in(prompt))
    return [by_word[word] for word in words]


def _tensors(path: str) -> tuple[str, Tensors]:
    file = TensorFile(path, "embedding", MAX_EMBEDDING_BYTES)
    # The web UI's own files have notes on their training beside the vectors.
    keys = [key for key in file.views if _WEB_UI in key] or file.views
    tensors = file.read() if len(keys) <= 2 else {}
    if not tensors or not all(tensors[key].ndim in (1, 2) and tensors[key].size for key in keys):
        raise InputError(
            f"{file.name} holds no textual inversion. A LoRA goes to {option('lora')}."
        )
    # A word may have dots in it, so what wraps one is known only in a pickle.
    names = {key: _UNNAMED.search(key) for key in sorted(keys)}
    return file.name, {
        known[0] if known else key.removeprefix(file.wrapper): tensors[key]
        for key, known in names.items()
    }


def _vectors(file: str, word: str, key: str, values: Array) -> Vectors:
    values = np.atleast_2d(values)
    if values.ndim > 2 or not 0 < len(values) <= MAX_VECTORS or not word:
        raise InputError(f"{file} needs a name, and at most {MAX_VECTORS} vectors. Check the file.")
    return Vectors(EMBEDDING_KEYS.get(key.removeprefix(f"{_WEB_UI}*.")), values)


def _pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of these names as a whole word. The longest one wins."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)({longest_first})(?!\w)")
