"""A part's parameters, read back from its files. A DoRA needs them for the lengths of its rows."""

import functools
import json
from pathlib import Path

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import GRAPH_FILE, LAYERS_FILE, Manifest
from ortdiffusion.onnxgraph import layouts, reading
from ortdiffusion.runtime.adapters.lora import Shapes


class StoredWeights:
    """The parameters of one part of an export, under torch's names."""

    def __init__(self, folder: Path, manifest: Manifest, part: str) -> None:
        self._folder = folder / part
        self._bits = 4 if manifest.parts[part].precision == "int4" else 8
        files = [folder / name for name in manifest.files if name.startswith(f"{part}/")]
        graphs = [path for path in files if path.suffix == ".onnx"]
        # A packed export may have only stages.
        self._graphs = [path for path in graphs if path.name == GRAPH_FILE] or graphs

    def layer_shapes(self) -> Shapes:
        """Return the shape of each layer's weight, in the order of the network's modules."""
        return self._layers

    def shapes(self) -> Shapes:
        """Return the shape of each weight and bias that the graphs hold."""
        shapes = {}
        for name, piece in self._pieces.items():
            if match := layouts.PIECE.fullmatch(name):
                layer, _, attribute = match[1].rpartition(".")
                shape = self._layers.get(layer) or [n for n in piece.shape if n != 1] or [1]
                shapes[match[1]] = shape[:1] if attribute == "bias" else shape
        return shapes

    def read(self, name: str) -> Array:
        """Return a layer's weight or bias, in float32 and in torch's layout."""
        layer = name.rpartition(".")[0]
        shape, pieces = self._layers[layer], self._pieces
        try:
            return layouts.restored(pieces, name, shape, self._bits)
        except (LookupError, OSError, ValueError, OverflowError) as error:
            raise ModelError(
                f"A DoRA needs the weights of {layer}, and those in {self._folder} can't be read: "
                f"{first_line(error)}. Export the model again, or merge the DoRA in with "
                "`ortdiffusion export --lora`."
            ) from error

    @functools.cached_property
    def _layers(self) -> dict[str, list[int]]:
        try:
            return dict(json.loads((self._folder / LAYERS_FILE).read_bytes()))
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{self._folder.parent.name} doesn't list its layers, as a LoRA needs: "
                f"{first_line(error)}. Export the model with ortdiffusion."
            ) from error

    @functools.cached_property
    def _pieces(self) -> layouts.StoredPieces:
        pieces = {}
        for path in self._graphs:
            with reading(path) as file:
                pieces.update(file.weights())
        return pieces
