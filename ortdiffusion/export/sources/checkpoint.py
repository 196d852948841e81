"""The tensors of some weight files, each read and dequantised only when it is asked for."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.messages import option
from ortdiffusion.weights import ALL_ROWS, ModelFile
from ortdiffusion.weights.formats import Shape, View

_SCALES = ("scale_weight", "weight_scale")
# These say how another engine rounds activations, or mark the file. They don't change a weight.
_BOOKKEEPING = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PLAIN = ("float16", "bfloat16", "float32", "float64")
_INT8 = "int8_tensorwise"  # ComfyUI's, whose scales may be for each row too
# What its description of such a layer may say. Anything else might change the weight.
_INT8_DETAILS = {"format", "convrot", "convrot_groupsize", "per_row", "full_precision_matrix_mult"}
_ROTATED_GROUPS = (4, 16, 64, 256, 1024)
# Other quantisations, by a pattern for a key that shows them. The more specific come first.
_OTHER_FORMATS = {
    r"bitsandbytes__nf4$": "bitsandbytes' nf4",
    r"bitsandbytes__fp4$": "bitsandbytes' fp4",
    r"\.(absmax|SCB)$": "bitsandbytes",
    r"\.(weight_scale_2|weight_global_scale)$": "nvfp4",
    r"\.weight_scale_inv$": "fp8 with a scale for each block",
    r"\.wscales$": "SVDQuant",
    r"\.qweight$": "GPTQ or AWQ",
    r"\.weight\._data": "quanto",
    r"\.encoded_exponent$": "DFloat11",
    r"\.biases$": "MLX",
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that stays in its file until it is read."""

    key: str  # its name in the file
    shape: Shape
    dtype: str  # as torch names it; float32 for GGUF's blocks, and once it is scaled
    read_rows: Callable[[slice], torch.Tensor]  # in float32
    quantisation: str | None = None
    may_be_reshaped: bool = False  # by a converter that didn't record the true shape

    def read(self) -> torch.Tensor:
        return self.read_rows(ALL_ROWS).reshape(self.shape)

    def share(self, count: int, index: int) -> "StoredTensor | None":
        """Return one of `count` equal layers that are fused here, or None if they can't be."""
        return self.part([self.shape[0] // count] * count, index) if self.shape else None

    def part(self, outputs: Sequence[int], index: int) -> "StoredTensor | None":
        """Return one of the layers that are fused here, or None if they have other `outputs`."""
        if self.shape[:1] != (sum(outputs),):
            return None
        start, count = sum(outputs[:index]), outputs[index]
        own, shape = slice(start, start + count), (count, *self.shape[1:])
        return replace(self, shape=shape, read_rows=lambda rows: self.read_rows(own)[rows])

    def swapped(self) -> "StoredTensor":
        """Return the tensor with the two halves of its rows in each other's place."""
        return replace(self, read_rows=lambda rows: self.read().roll(self.shape[0] // 2, 0)[rows])

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], read_rows=lambda rows: self.read().T[rows])

    def reshaped(self, shape: Shape) -> "StoredTensor":
        return replace(self, shape=shape, read_rows=lambda rows: self.read().reshape(shape)[rows])

    def with_rows(self, row: Shape) -> "StoredTensor":
        """Return the tensor with rows of this shape, if it may be reshaped and fills them."""
        count, rest = divmod(math.prod(self.shape), math.prod(row))
        is_changed = self.may_be_reshaped and not rest and self.shape[1:] != row
        return self.reshaped((count, *row)) if is_changed else self

    def times(self, scale: "StoredTensor") -> "StoredTensor":
        """Return the tensor multiplied by one scale, or by one for each row."""

        def read_rows(rows: slice) -> torch.Tensor:
            factors = scale.read().flatten().expand(self.shape[0])[rows]
            return self.read_rows(rows) * factors.reshape(-1, *[1] * (len(self.shape) - 1))

        return replace(self, read_rows=read_rows)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a file or of a set of shards, by name."""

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
            file = ModelFile(path)
            if twice := [key for key in file.views if key in tensors]:
                raise ModelError(
                    f"{path} holds {twice[0]}, and so does another shard. They come from "
                    "different saves: get the whole set again."
                )
            tensors |= {tensor.key: tensor for tensor in _tensors_in(file)}
            metadata |= file.metadata
        return cls(label, _with_scales(label, tensors, metadata), metadata, next(iter(files), None))

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.tensors)

    def count(self, stack: str) -> int:
        """Return the number of modules in the list with this name."""
        return len({key.partition(".")[0] for key in self.under(f"{stack}.").tensors})

    def shape_of(self, *layers: str) -> Shape:
        """Return the shape of a layer's weight under any of these names, or () if there is none."""
        found = filter(None, (self.tensors.get(f"{layer}.weight") for layer in layers))
        return next((tensor.shape for tensor in found), ())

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
        elif len(names) > 2 * len(groups) and all(group == names for group in groups.values()):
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
        others = {k: t for k, t in self.tensors.items() if not k.startswith(prefixes)}
        return replace(self, tensors=others)


def kind_among(names: Collection[str], kinds: Mapping[str, str]) -> str | None:
    """Return the first of these kinds whose pattern one of the names has. Patterns are the keys."""
    marks = (mark for mark in kinds if any(re.search(mark, name) for name in names))
    return next((kinds[mark] for mark in marks), None)


def check_config(label: str, config: Mapping[str, Any]) -> None:
    """Refuse a network that a library saved in a quantised form of its own."""
    if settings := config.get("quantization_config") or config.get("quantization"):
        details = settings if isinstance(settings, dict) else {}
        name = str(details.get("quant_method", settings))
        if details.get("load_in_4bit"):
            name += f" {details.get('bnb_4bit_quant_type', 'fp4')}"
        raise _unsupported(label, f"{name} (its config has a quantization_config)")


def check_is_float(label: str, tensor: StoredTensor) -> None:
    if tensor.dtype not in (*_PLAIN, *_FP8):
        raise _unsupported(label, f"{tensor.dtype} values (in {tensor.key})")


def check_scales_known(label: str, used: Iterable[StoredTensor], unexpected: Iterable[str]) -> None:
    """Refuse an unknown tensor in a quantised layer: without it the weight would be wrong."""
    layers = tuple(tensor.key.removesuffix("weight") for tensor in used if tensor.quantisation)
    for key in unexpected:
        if key.startswith(layers):
            raise _unsupported(label, f"an unknown method (it has {key})")


def _tensors_in(file: ModelFile) -> Iterator[StoredTensor]:
    for key, view in file.views.items():
        quantisation = view.block_type and f"GGUF's {view.block_type}"
        tensor = StoredTensor(
            key=key,
            shape=view.shape,
            dtype=view.dtype,
            read_rows=functools.partial(_in_float32, file, view),
            quantisation="fp8" if view.dtype in _FP8 else quantisation,
            may_be_reshaped=view.may_be_reshaped,
        )
        bias = file.views.get(f"{key.removesuffix('weight')}bias")
        if view.may_be_reshaped and bias:
            # A row for each value of its bias, as a 3 x 3 convolution if that fits. This shape
            # tells which model a file is. The model's config then settles the true one.
            inputs, rest = divmod(math.prod(view.shape), math.prod(bias.shape))
            if not rest:
                tensor = tensor.with_rows((inputs,) if inputs % 9 else (inputs // 9, 3, 3))
        yield tensor


def _in_float32(file: ModelFile, view: View, rows: slice) -> torch.Tensor:
    """Return some rows as a torch tensor. torch converts them several times faster than numpy."""
    values = np.require(file.read_rows(view, rows), requirements=["ALIGNED", "WRITEABLE"])
    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))  # it refuses numpy's bf16 and fp8
    return bits.view(getattr(torch, view.dtype)).float()


def _with_scales(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Fold each scale into its weight, for when that is read."""
    described = _described_layers(label, tensors, metadata)
    for details in described.values():
        _check_format(label, details)
    if name := kind_among(tensors, _OTHER_FORMATS):
        raise _unsupported(label, name)
    result = {k: v for k, v in tensors.items() if k.rpartition(".")[2] not in _BOOKKEEPING}
    for key, scale in tensors.items():
        layer, _, last = key.rpartition(".")
        if last in _SCALES and (weight := result.get(f"{layer}.weight")):
            result[weight.key] = _scaled(label, weight, scale, described.pop(layer, {}))
            del result[key]
    for layer, details in described.items():
        if details["format"] == _INT8 and f"{layer}.weight" in tensors:
            raise _unsupported(label, f"{_name_of(details)} with no scale (in {layer})")
    return result


def _name_of(details: Mapping[str, Any]) -> str:
    return f"{details['format']}{' and convrot' if details.get('convrot') else ''}"


def _check_format(label: str, details: Mapping[str, Any]) -> None:
    name = _name_of(details)
    if details["format"] != _INT8 and name not in _FP8:
        raise _unsupported(label, name)
    if details["format"] == _INT8 and (unknown := sorted(details.keys() - _INT8_DETAILS)):
        raise _unsupported(label, f"{name} and {unknown[0]}")


def _scaled(
    label: str, weight: StoredTensor, scale: StoredTensor, details: Mapping[str, Any]
) -> StoredTensor:
    if details.get("format") != _INT8:
        check_is_float(label, weight)
    elif weight.dtype != "int8":
        raise _unsupported(label, f"{_INT8} as {weight.dtype} (in {weight.key})")
    if scale.dtype not in _PLAIN:
        raise _unsupported(label, f"scales in {scale.dtype} (in {scale.key})")
    count = math.prod(scale.shape)
    if count != 1 and not count == scale.shape[0] == weight.shape[0]:
        raise _unsupported(label, f"a scale for each block (in {scale.key})")
    if weight.quantisation not in (None, "fp8"):
        raise _unsupported(label, f"a second scale (in {scale.key})")
    kind = f"scaled {'fp8' if weight.dtype in _FP8 else weight.dtype}"
    weight = replace(weight.times(scale), dtype="float32", quantisation=kind)
    return _rotated_back(label, weight, details) if details.get("convrot") else weight


def _rotated_back(label: str, weight: StoredTensor, details: Mapping[str, Any]) -> StoredTensor:
    """Undo convrot, which multiplies each group of inputs by a matrix that is its own inverse."""
    size = details.get("convrot_groupsize")
    if size not in _ROTATED_GROUPS or len(weight.shape) != 2 or weight.shape[1] % size:
        raise _unsupported(label, f"convrot in groups of {size} (in {weight.key})")

    def read_rows(rows: slice) -> torch.Tensor:
        values = weight.read_rows(rows)
        return (values.reshape(-1, int(size)) @ _regular_hadamard(size)).reshape(values.shape)

    return replace(weight, read_rows=read_rows, quantisation="int8 with convrot")


@functools.cache
def _regular_hadamard(size: int) -> torch.Tensor:
    smallest = 0.5 - torch.eye(4).flip(0)
    return smallest if size == len(smallest) else torch.kron(_regular_hadamard(size // 4), smallest)


def _described_layers(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Return ComfyUI's JSON for each layer, from the metadata or from a tensor of bytes."""
    try:
        header = json.loads(metadata.get("_quantization_metadata", "{}"))
        layers = dict(header.get("layers", {}).items())
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant"):
                layers[key.rpartition(".")[0]] = json.loads(bytes(tensor.read().byte().tolist()))
    except (ValueError, AttributeError) as error:
        cause = f"a format whose description is damaged ({first_line(error)})"
        raise _unsupported(label, cause) from error
    return {
        layer: {"format": None, **details} if isinstance(details, dict) else {"format": details}
        for layer, details in layers.items()
    }


def _unsupported(label: str, name: str) -> ModelError:
    return ModelError(
        f"{label} is quantised with {name}, which can't be read. Use the model's fp16, bf16, fp8 "
        f"or GGUF (Q4 to Q8) release; {option('precision')} can make the export small again."
    )
