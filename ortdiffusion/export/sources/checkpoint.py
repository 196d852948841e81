"""The tensors of some weight files, each read only when it is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.export.sources.formats import read_file
from ortdiffusion.export.sources.quantisation import with_scales
from ortdiffusion.export.sources.tensors import Shape, StoredTensor


@dataclass(frozen=True)
class Checkpoint:
    label: str
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str] = field(default_factory=dict)
    path: Path | None = None  # of its first file

    @classmethod
    def open(cls, label: str, files: Sequence[Path]) -> "Checkpoint":
        """Map the files. Quantised weights come out as floats, and their scales aren't listed."""
        tensors: dict[str, StoredTensor] = {}
        metadata: dict[str, str] = {}
        for path in files:
            stored, stated = read_file(path)
            if twice := [tensor.key for tensor in stored if tensor.key in tensors]:
                raise ModelError(
                    f"{path} holds {twice[0]}, and so does another shard. They come from "
                    "different saves: get the whole set again."
                )
            tensors |= {tensor.key: tensor for tensor in stored}
            metadata |= stated
        return cls(label, with_scales(label, tensors, metadata), metadata, next(iter(files), None))

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.tensors)

    def shape_of(self, *layers: str) -> Shape:
        """Return the shape of a layer's weight under any of these names, or () if there is none."""
        found = filter(None, (self.tensors.get(f"{layer}.weight") for layer in layers))
        return next((each.shape for each in found), ())

    def size_of(self, *layers: str) -> int:
        """Return the number of values in a layer's weight, which no reshaping changes, or 0."""
        return math.prod(self.shape_of(*layers) or [0])

    def unwrappings(self) -> Iterator["Checkpoint"]:
        """Yield the file, and then the file without each further word that all names start with.

        Only a reader can tell a trainer's wrapper from a network's own module, so it stops at the
        first that it recognises. Past the last, this raises if the file has copies of a network.
        """
        yield self
        groups = defaultdict(set)
        for key in self.tensors:
            first, _, rest = key.partition(".")
            groups[first].add(rest)
        names = next(iter(groups.values()), set())
        if any(map(str.isdigit, groups)) or not any("." in name for name in names):
            return
        if len(groups) == 1:
            yield from self.under(f"{min(groups)}.").unwrappings()
        # A LoRA's layers are alike too, but each has only a few tensors.
        elif len(names) > 2 * len(groups) and all(each == names for each in groups.values()):
            raise self.ambiguity(groups)

    def ambiguity(self, keys: Iterable[str]) -> ModelError:
        return ModelError(
            f"{self.label} has several sets of weights, under {' and '.join(sorted(keys)[:4])}, "
            "and doesn't say which to use. Save the one that you want in a file of its own."
        )

    def under(self, prefix: str) -> "Checkpoint":
        """Return the tensors that have this prefix, listed without it."""
        inside = {k[len(prefix) :]: t for k, t in self.tensors.items() if k.startswith(prefix)}
        return replace(self, tensors=inside)

    def without(self, prefixes: tuple[str, ...]) -> "Checkpoint":
        others = {key: each for key, each in self.tensors.items() if not key.startswith(prefixes)}
        return replace(self, tensors=others)
