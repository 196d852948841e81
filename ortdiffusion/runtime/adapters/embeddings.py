"""Textual inversions (Gal et al. 2022): new words, as vectors for each CLIP."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.keys import EMBEDDING_KEYS
from ortdiffusion.runtime.adapters.tensor_file import TensorFile
from ortdiffusion.runtime.arrays import Array

MAX_EMBEDDING_BYTES = 10**7
MAX_VECTORS = 75
_WIDTHS = "768 for SD 1.x, 1024 for SD 2, or 768 and 1280 for SDXL"


class Embeddings:
    """One encoder's new words. Row `n` of `vectors` has the token id `-1 - n`."""

    def __init__(self, words: Mapping[str, Array]) -> None:
        self.vectors = np.concatenate(list(words.values()))
        rows = iter(range(len(self.vectors)))
        self._ids = {word: [-1 - next(rows) for _ in each] for word, each in words.items()}
        longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<!\w)({longest_first})(?!\w)")

    def split(self, text: str) -> Iterator[str | list[int]]:
        """Yield plain text and the ids of new words in turn. CLIP ignores letter case."""
        for place, piece in enumerate(self._pattern.split(text.lower())):
            yield self._ids[piece] if place % 2 else piece

    def absent_from(self, text: str) -> list[str]:
        return sorted(self._ids.keys() - self._pattern.findall(text.lower()))


def read_embeddings(
    paths: Sequence[str], widths: Mapping[str, int], is_refiner: bool = False
) -> dict[str, Embeddings]:
    """Return each encoder's embeddings. A refiner ignores vectors of other widths."""
    words: dict[str, dict[str, Array]] = defaultdict(dict)
    for file, word, part, vectors in _entries(dict.fromkeys(paths)):
        free = (p for p in widths if part in (None, p) and p not in words[word])
        if encoder := next((p for p in free if widths[p] == vectors.shape[1]), None):
            words[word][encoder] = vectors
        elif not is_refiner:
            raise InputError(
                f"{file} doesn't fit this model: it has vectors of width {vectors.shape[1]} for "
                f"{word!r}, which no text encoder can take. Widths are {_WIDTHS}."
            )
    for word, parts in words.items():
        if parts.keys() != widths.keys() or len(set(map(len, parts.values()))) > 1:
            raise InputError(
                f"The embedding {word!r} needs as many vectors for each of this model's text "
                "encoders. Use one made for the model's own family."
            )
    return {p: Embeddings({word: words[word][p] for word in words}) for p in widths if words}


def _entries(paths: Iterable[str]) -> Iterator[tuple[str, str, str | None, Array]]:
    """Yield each tensor's file name, word, encoder if the file states it, and vectors."""
    for path in paths:
        file = TensorFile(path, "embedding", MAX_EMBEDDING_BYTES)
        tensors = file.read() if len(file.keys) <= 2 else {}
        if not tensors or not all(t.ndim in (1, 2) and t.size for t in tensors.values()):
            raise InputError(f"{file.name} holds no textual inversion. A LoRA goes to --lora.")
        for key, vectors in sorted(tensors.items()):
            word = (Path(path).stem if key in EMBEDDING_KEYS else key).strip().lower()
            if len(vectors := np.atleast_2d(vectors)) > MAX_VECTORS or not word:
                raise InputError(
                    f"{file.name} needs a name, and at most {MAX_VECTORS} vectors. Check the file."
                )
            yield file.name, word, EMBEDDING_KEYS.get(key), vectors
