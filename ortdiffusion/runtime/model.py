"""An export folder, opened for running."""

from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.manifest import GRAPH_FILE, TOKENIZER_FILE, Manifest, Recipe
from ortdiffusion.runtime.arrays import Tensors
from ortdiffusion.runtime.graphs import Graphs
from ortdiffusion.runtime.prompts import PromptTokenizer


class Model:
    def __init__(self, folder: Path, graphs: Graphs) -> None:
        self.folder = folder.absolute()  # graphs load late, perhaps after a change of directory
        self.graphs = graphs
        self.manifest = Manifest.read(folder)
        self.manifest.check_files(folder)
        self._tokenizers: dict[str, PromptTokenizer] = {}

    @property
    def recipe(self) -> Recipe:
        if self.manifest.recipe is None or self.manifest.kind == "part":
            raise ModelError(
                f"{self.folder} holds only {', '.join(self.manifest.parts)}, so it can't draw. "
                "Export the model without --only."
            )
        return self.manifest.recipe

    def run(self, part: str, inputs: Tensors, file: str = GRAPH_FILE) -> Tensors:
        return self.graphs.run(self.folder / part / file, inputs)

    def encode_prompts(self, part: str, prompts: list[str]) -> Tensors:
        if part not in self._tokenizers:
            tokenization = self.manifest.parts[part].tokenization
            if tokenization is None:
                raise ModelError(f"{self.folder / part} has no tokenizer. Export the model again.")
            path = self.folder / tokenization.folder / TOKENIZER_FILE
            self._tokenizers[part] = PromptTokenizer(path, tokenization)
        return self.run(part, {"input_ids": self._tokenizers[part](prompts)})

    def weight_bytes(self) -> int:
        """About what its graphs take once loaded. The CPU provider widens fp16 to fp32."""
        total = 0
        for name, record in self.manifest.files.items():
            part = name.partition("/")[0]
            if part in self.recipe.needs:
                is_half = self.manifest.parts[part].precision == "fp16"
                total += record.size * (2 if is_half and not self.graphs.provider.is_gpu else 1)
        return total
