"""A part's parameters, read back from its files. A DoRA needs them for the lengths of its rows."""

import functools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, hadamard
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import DATA_FILE, GRAPH_FILE, LAYERS_FILE, Manifest
from ortdiffusion.onnxgraph.protobuf import Message, mapped
from ortdiffusion.runtime.adapters.lora import Shapes
from ortdiffusion.runtime.adapters.splice import reading_graph

# Field numbers and types, from onnx.proto.
_GRAPH, _INITIALIZER = 7, 5
_DIMENSION, _TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA = 1, 2, 8, 9, 13
_DTYPES = {1: "<f4", 2: "u1", 3: "i1", 10: "<f2", 16: "<u2"}
_UINT8, _BFLOAT16 = 2, 16
# A parameter's name, and what follows it in that of one of its pieces.
_PIECE = re.compile(r"(.+\.(?:weight|bias))(\.values|\.gate|\.\d+)?")
_HALVES = (".values", ".gate")


class _Tensor(NamedTuple):
    path: Path
    offset: int
    dtype: int
    shape: tuple[int, ...]


class StoredWeights:
    """It undoes each way that the export stores a weight, which leaves only the rounding."""

    def __init__(self, folder: Path, manifest: Manifest, part: str) -> None:
        self._folder = folder / part
        files = [folder / name for name in manifest.files if name.startswith(f"{part}/")]
        graphs = [path for path in files if path.suffix == ".onnx"]
        # A packed export may have only stages.
        self._graphs = [path for path in graphs if path.name == GRAPH_FILE] or graphs

    def layer_shapes(self) -> Shapes:
        return self._layers

    def shapes(self) -> Shapes:
        shapes = {}
        for name, tensor in self._tensors.items():
            if match := _PIECE.fullmatch(name):
                layer, _, attribute = match[1].rpartition(".")
                shape = self._layers.get(layer) or [n for n in tensor.shape if n != 1] or [1]
                shapes[match[1]] = shape[:1] if attribute == "bias" else shape
        return shapes

    def read(self, name: str) -> Array:
        """Return a layer's weight or bias, in float32 and in torch's layout."""
        layer, _, attribute = name.rpartition(".")
        shape = self._layers[layer]
        try:
            suffixes = _HALVES if name + _HALVES[0] in self._tensors else ("",)
            if attribute == "bias":
                return np.concatenate([self._load(name + each).ravel() for each in suffixes])
            halves = [self._weight(layer, suffix, shape[1]) for suffix in suffixes]
            return (np.concatenate(halves) if halves[1:] else halves[0]).reshape(shape)
        except (KeyError, OSError, ValueError) as error:
            raise ModelError(
                f"A DoRA needs the weights of {layer}, and those in {self._folder} can't be read: "
                f"{first_line(error)}. Export the model again, or merge the DoRA in with "
                "`ortdiffusion export --lora`."
            ) from error

    def _weight(self, layer: str, suffix: str, inputs: int) -> Array:
        """Return a weight whose first two axes are its outputs and its inputs."""
        name = f"{layer}.weight"
        if f"{name}.00" in self._tensors:  # an upsampler, tap by tap
            taps = [
                self._load(f"{name}.{row}{column}").T for row in range(3) for column in range(3)
            ]
            return np.stack(taps, axis=-1)
        if f"{name}.0" in self._tensors:
            return self._rotated(name, inputs)
        if self._tensors[name + suffix].dtype == _UINT8:
            weight = self._in_blocks(name, inputs)
        elif (weight := self._load(name + suffix)).ndim == 2:
            weight = weight.T
        elif weight.shape[1] != inputs:  # channels last, for CUDA
            weight = weight.transpose(0, 3, 1, 2)
        trailing = [1] * (weight.ndim - 2)
        for label in (f"weight_steps{suffix}", "weight.scale", "output_steps", "output_ranges"):
            if f"{layer}.{label}" in self._tensors:
                weight *= self._load(f"{layer}.{label}").reshape(-1, 1, *trailing)
        for label, power in (("balance", 1), ("weight.balance", 1), ("input_steps", -1)):
            if f"{layer}.{label}" in self._tensors:
                weight *= self._load(f"{layer}.{label}").reshape(-1, *trailing) ** power
        return weight

    def _in_blocks(self, name: str, inputs: int) -> Array:
        levels, middle = self._stored(name), 128
        if levels.shape[-1] == 16:  # 32 weights of four bits
            levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(*levels.shape[:2], -1)
            middle = 8
        blocks = (levels.astype(np.float32) - middle) * self._load(f"{name}.scales")[..., None]
        weight: Array = blocks.reshape(len(blocks), -1)[:, :inputs]
        return weight

    def _rotated(self, name: str, inputs: int) -> Array:
        pieces, at = [], 0
        while f"{name}.{at}" in self._tensors:
            pieces.append(self._load(f"{name}.{at}") * self._load(f"{name}.{at}.scales"))
            at += pieces[-1].shape[1]
        rotation = hadamard().astype(np.float32)
        groups = np.hstack(pieces).reshape(-1, len(rotation), at)
        columns = (rotation @ groups).reshape(-1, at)[:inputs]
        # Layers that read one value share the balance of the first of them.
        names = list(self._tensors)
        earlier = reversed(names[: names.index(f"{name}.0")])
        balance = next((each for each in earlier if each.endswith(".balance")), f"{name}.balance")
        weight: Array = columns.T * self._load(balance)
        return weight

    def _load(self, name: str) -> Array:
        values = self._stored(name)
        if self._tensors[name].dtype == _BFLOAT16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _stored(self, name: str) -> Array:
        path, offset, dtype, shape = self._tensors[name]
        return np.fromfile(path, _DTYPES[dtype], math.prod(shape), offset=offset).reshape(shape)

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
    def _tensors(self) -> dict[str, _Tensor]:
        tensors = {}
        for path in self._graphs:
            with reading_graph(path), mapped(path) as model:
                for each in model.first(_GRAPH).all(_INITIALIZER):
                    tensors[each.first(_NAME).text()] = _tensor(each, path)
        return tensors


def _tensor(tensor: Message, path: Path) -> _Tensor:
    offset = tensor.first(_RAW_DATA).start
    if place := {e.first(1).text(): e.first(2).text() for e in tensor.all(_EXTERNAL_DATA)}:
        path, offset = path.with_name(DATA_FILE), int(place.get("offset", 0))
    shape = tuple(each.integer() for each in tensor.all(_DIMENSION))
    return _Tensor(path, offset, tensor.first(_TYPE).integer(), shape)
