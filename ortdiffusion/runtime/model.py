"""An export folder, opened for running."""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.manifest import (
    DATA_FILE,
    GRAPH_FILE,
    TOKENIZER_FILE,
    Manifest,
    Recipe,
    variant_of,
)
from ortdiffusion.runtime.arrays import Array, Tensors, Values
from ortdiffusion.runtime.graphs import Graphs
from ortdiffusion.runtime.prompts import PromptTokenizer
from ortdiffusion.runtime.tuning import GraphFile

_CACHED_PROMPTS = 16  # Z-Image's longest takes 5 MB


class Layer(NamedTuple):
    """One of CLIP's hidden states. The last is 1 from the end."""

    from_end: int
    is_normed: bool


class Model:
    def __init__(self, folder: Path, graphs: Graphs) -> None:
        self.folder = folder.absolute()  # graphs load late, perhaps after a change of directory
        self.graphs = graphs
        self.manifest = Manifest.read(folder)
        self.manifest.check_files(folder)
        self._tokenizers: dict[str, PromptTokenizer] = {}
        self.palette: Array | None = None  # for sketches, once one is asked for
        self._files: dict[tuple[str, str], GraphFile] = {}
        self.encode = functools.lru_cache(_CACHED_PROMPTS)(self._run_encoder)

    @property
    def recipe(self) -> Recipe:
        if self.manifest.recipe is None or self.manifest.kind == "part":
            raise ModelError(
                f"{self.folder} holds only {', '.join(self.manifest.parts)}, so it can't draw. "
                "Export the model without --only."
            )
        return self.manifest.recipe

    def run(self, part: str, inputs: Values, file: str = GRAPH_FILE, keep: bool = False) -> Values:
        """Outputs are finite float32 arrays, unless they are to `keep` for another graph."""
        if (part, file) not in self._files:
            self._files[part, file] = self._describe(part, file)
        return self.graphs.run(self._files[part, file], inputs, keep)

    def tokenizer(self, part: str) -> PromptTokenizer:
        if part not in self._tokenizers:
            tokenization = self.manifest.parts[part].tokenization
            if tokenization is None:
                raise ModelError(f"{self.folder / part} has no tokenizer. Export the model again.")
            path = self.folder / tokenization.folder / TOKENIZER_FILE
            self._tokenizers[part] = PromptTokenizer(path, tokenization)
        return self._tokenizers[part]

    def close(self) -> None:
        self.encode.cache_clear()
        self._tokenizers.clear()

    def _describe(self, part: str, file: str) -> GraphFile:
        files, variant = self.manifest.files, self.graphs.provider.variant
        if variant and f"{part}/{variant_of(file, variant)}" in files:
            file = variant_of(file, variant)
        records = (files.get(f"{part}/{name}") for name in (file, DATA_FILE))
        digest = hashlib.sha256(" ".join(r.sha256 for r in records if r).encode()).hexdigest()
        return GraphFile(self.folder / part / file, self.manifest.parts[part], digest[:32])

    def _run_encoder(self, part: str, ids: tuple[int, ...], layer: Layer | None) -> Tensors:
        """Of the outputs that hold every layer, only the one asked for is kept, as `states`."""
        every = self.run(part, {"input_ids": np.array([ids], np.int32)})
        outputs = {name: values for name, values in every.items() if values.ndim < 4}
        if layer:
            stack = every["normed_hidden_states" if layer.is_normed else "hidden_states"]
            if (excess := layer.from_end - stack.shape[1]) > 0:
                raise InputError(
                    f"The clip skip is more than this model's layers. Lower it by {excess}."
                )
            outputs["states"] = stack[:, -layer.from_end].copy()
        for values in outputs.values():
            values.flags.writeable = False  # later requests get these same arrays
        return outputs
