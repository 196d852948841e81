"""The tensors of some weight files, each read only when it is asked for."""

import dataclasses
import functools
import json
import math
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
import torch
from safetensors import safe_open

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.sources.source import first_bytes

Shape: TypeAlias = tuple[int, ...]
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class StoredTensor:
    key: str  # its name in the file
    shape: Shape
    dtype: str  # as torch names it; float32 for GGUF's blocks, and once it is scaled
    read_rows: Callable[[slice], torch.Tensor]  # in float32
    quantisation: str | None = None
    may_be_reshaped: bool = False  # by a converter that didn't record the true shape

    @classmethod
    def of(cls, key: str, mapped: torch.Tensor) -> "StoredTensor":
        def read_rows(rows: slice) -> torch.Tensor:
            return torch.atleast_1d(mapped.detach())[rows].float()

        return cls(key, tuple(mapped.shape), str(mapped.dtype).removeprefix("torch."), read_rows)

    def read(self) -> torch.Tensor:
        return self.read_rows(ALL_ROWS).reshape(self.shape)

    def third(self, index: int) -> "StoredTensor | None":
        """Return the query, key or value out of a fused projection, or None if it isn't one."""
        return self.part([self.shape[0] // 3] * 3, index) if self.shape else None

    def part(self, outputs: Sequence[int], index: int) -> "StoredTensor | None":
        """Return one of the layers that are fused in it, or None if they have other `outputs`."""
        if self.shape[:1] != (sum(outputs),):
            return None
        start, count = sum(outputs[:index]), outputs[index]

        def read_rows(rows: slice) -> torch.Tensor:
            return self.read_rows(slice(start, start + count))[rows]

        return replace(self, shape=(count, *self.shape[1:]), read_rows=read_rows)

    def swapped(self) -> "StoredTensor":
        """Return it with the two halves of its rows in each other's place."""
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
        """Return it multiplied by one scale, or by one for each row."""

        def read_rows(rows: slice) -> torch.Tensor:
            factors = scale.read().flatten().expand(self.shape[0])[rows]
            return self.read_rows(rows) * factors.reshape(-1, *[1] * (len(self.shape) - 1))

        return replace(self, read_rows=read_rows)


_SCALES = ("scale_weight", "weight_scale")
# These say how another engine rounds activations, or mark the file. They don't change a weight.
_BOOKKEEPING = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PLAIN = ("float16", "bfloat16", "float32", "float64")
_INT8 = "int8_tensorwise"  # ComfyUI's, whose scales may be for each row too
# What its description of such a layer may say. Anything else might change the weight.
_INT8_DETAILS = {"format", "convrot", "convrot_groupsize", "per_row", "full_precision_matrix_mult"}
_ROTATED_GROUPS = (4, 16, 64, 256, 1024)
# A key that tells each, the more specific first.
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


def unsupported_quantisation(label: object, name: str) -> ModelError:
    return ModelError(
        f"{label} is quantised with {name}, which can't be read. Use the model's fp16, bf16, fp8 "
        "or GGUF (Q4 to Q8) release; --precision can make the export small again."
    )


def check_config(label: str, config: Mapping[str, Any]) -> None:
    """Refuse a network that a library saved in a quantised form of its own."""
    if stated := config.get("quantization_config") or config.get("quantization"):
        details = stated if isinstance(stated, dict) else {}
        name = str(details.get("quant_method", stated))
        if details.get("load_in_4bit"):
            name += f" {details.get('bnb_4bit_quant_type', 'fp4')}"
        raise unsupported_quantisation(label, f"{name} (its config has a quantization_config)")


def check_is_float(label: str, tensor: StoredTensor) -> None:
    if tensor.dtype not in (*_PLAIN, *_FP8):
        raise unsupported_quantisation(label, f"{tensor.dtype} values (in {tensor.key})")


def check_scales_known(label: str, used: Iterable[StoredTensor], unexpected: Iterable[str]) -> None:
    """Refuse an unknown tensor in a quantised layer: without it the weight would be wrong."""
    layers = tuple(each.key.removesuffix("weight") for each in used if each.quantisation)
    for key in unexpected:
        if key.startswith(layers):
            raise unsupported_quantisation(label, f"an unknown method (it has {key})")


def with_scales(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Fold each scale into its weight, for when that is read."""
    described = _described_layers(label, tensors, metadata)
    for details in described.values():
        _check_format(label, details)
    for mark, name in _OTHER_FORMATS.items():
        if any(re.search(mark, key) for key in tensors):
            raise unsupported_quantisation(label, name)
    result = {
        key: dataclasses.replace(tensor, quantisation="fp8") if tensor.dtype in _FP8 else tensor
        for key, tensor in tensors.items()
        if key.rpartition(".")[2] not in _BOOKKEEPING
    }
    for key, scale in tensors.items():
        layer, _, last = key.rpartition(".")
        if last in _SCALES and (weight := result.get(f"{layer}.weight")):
            result[weight.key] = _scaled(label, weight, scale, described.pop(layer, {}))
            del result[key]
    for layer, details in described.items():
        if details["format"] == _INT8 and f"{layer}.weight" in tensors:
            raise unsupported_quantisation(label, f"{_name_of(details)} with no scale (in {layer})")
    return result


def _name_of(details: Mapping[str, Any]) -> str:
    return f"{details['format']}{' and convrot' if details.get('convrot') else ''}"


def _check_format(label: str, details: Mapping[str, Any]) -> None:
    name = _name_of(details)
    if details["format"] != _INT8 and name not in _FP8:
        raise unsupported_quantisation(label, name)
    if details["format"] == _INT8 and (unknown := sorted(details.keys() - _INT8_DETAILS)):
        raise unsupported_quantisation(label, f"{name} and {unknown[0]}")


def _scaled(
    label: str, weight: StoredTensor, scale: StoredTensor, details: Mapping[str, Any]
) -> StoredTensor:
    if details.get("format") != _INT8:
        check_is_float(label, weight)
    elif weight.dtype != "int8":
        raise unsupported_quantisation(label, f"{_INT8} as {weight.dtype} (in {weight.key})")
    if scale.dtype not in _PLAIN:
        raise unsupported_quantisation(label, f"scales in {scale.dtype} (in {scale.key})")
    count = math.prod(scale.shape)
    if count != 1 and not count == scale.shape[0] == weight.shape[0]:
        raise unsupported_quantisation(label, f"a scale for each block (in {scale.key})")
    if weight.quantisation not in (None, "fp8"):
        raise unsupported_quantisation(label, f"a second scale (in {scale.key})")
    kind = f"scaled {'fp8' if weight.dtype in _FP8 else weight.dtype}"
    weight = dataclasses.replace(weight.times(scale), dtype="float32", quantisation=kind)
    return _rotated_back(label, weight, details) if details.get("convrot") else weight


def _rotated_back(label: str, weight: StoredTensor, details: Mapping[str, Any]) -> StoredTensor:
    """Undo convrot, which multiplies each group of inputs by a matrix that is its own inverse."""
    size = details.get("convrot_groupsize")
    if size not in _ROTATED_GROUPS or len(weight.shape) != 2 or weight.shape[1] % size:
        raise unsupported_quantisation(label, f"convrot in groups of {size} (in {weight.key})")

    def read_rows(rows: slice) -> torch.Tensor:
        values = weight.read_rows(rows)
        return (values.reshape(-1, int(size)) @ _regular_hadamard(size)).reshape(values.shape)

    return dataclasses.replace(weight, read_rows=read_rows, quantisation="int8 with convrot")


@functools.cache
def _regular_hadamard(size: int) -> torch.Tensor:
    smallest = 0.5 - torch.eye(4).flip(0)
    return smallest if size == len(smallest) else torch.kron(_regular_hadamard(size // 4), smallest)


def _described_layers(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Return ComfyUI's JSON for each layer, from the metadata or from a tensor of bytes."""
    try:
        stated = json.loads(metadata.get("_quantization_metadata", "{}"))
        layers = dict(stated.get("layers", {}).items())
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant"):
                layers[key.rpartition(".")[0]] = json.loads(bytes(tensor.read().byte().tolist()))
    except (ValueError, AttributeError) as error:
        cause = f"a format whose description is damaged ({first_line(error)})"
        raise unsupported_quantisation(label, cause) from error
    return {
        layer: {"format": None, **details} if isinstance(details, dict) else {"format": details}
        for layer, details in layers.items()
    }


# What training leaves beside the weights, by how its class's name starts.
_TRAINING_STATE = (
    "argparse.Namespace",
    "builtins.dict",
    "builtins.float",
    "builtins.int",
    "builtins.list",
    "builtins.long",
    "builtins.object",
    "builtins.str",
    "collections.defaultdict",
    "lightning.",
    "lightning_fabric.",
    "numpy.",
    "omegaconf.",
    "pathlib.",
    "pytorch_lightning.",
    "torch.nn.modules.",
    "typing.Any",
)
_MAPPINGS = ("defaultdict", "AttributeDict")
# Only a zip archive's classes can be listed. These are in the files from before that format.
_IN_OLD_FILES = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)
# Where a file has several sets of weights, the first of these counts. Averages are the better.
_WEIGHTS_UNDER = (
    *("state_dict", "model", "module"),
    *("params_ema", "params-ema", "params", "model_state_dict", "net"),
)
_MAX_DEPTH = 4  # of dictionaries inside each other


class _Ignored:
    """A stand-in for training's classes, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _IgnoredMapping:
    """A stand-in for a mapping: torch's safe loader fills only the dictionaries that it knows."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load_pickle(path: Path) -> dict[str, torch.Tensor]:
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _IN_OLD_FILES
    if unknown := sorted(name for name in names if not name.startswith(_TRAINING_STATE)):
        raise _unsafe(path, f"it names {unknown[0]}")
    stand_ins = [(_IgnoredMapping if n.endswith(_MAPPINGS) else _Ignored, n) for n in names]
    try:
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            # torch can map only a path, and takes one that ends in .safetensors at its word.
            is_mapped = is_zip and path.suffix != ".safetensors"
            content: Any = torch.load(
                path if is_mapped else file, map_location="cpu", weights_only=True, mmap=is_mapped
            )
    except pickle.UnpicklingError as error:
        raise _unsafe(path, "it holds objects") from error
    if not isinstance(content, dict):
        raise ModelError(f"Can't read the weights in {path}: it has no state dict. Save one.")
    content = _state_dict(content, _MAX_DEPTH)
    for name, value in content.items():
        if isinstance(value, _Ignored) and str(name).endswith((".weight", ".bias")):
            raise _unsafe(path, f"{name} is an object")
    return {str(name): v for name, v in content.items() if isinstance(v, torch.Tensor)}


def _state_dict(content: dict[Any, Any], depth: int) -> dict[Any, Any]:
    """Return the weights. Those under unknown keys have these before their names, with dots."""
    if not depth:
        return content
    for inner in map(content.get, _WEIGHTS_UNDER):
        if isinstance(inner, dict) and _has_weights(found := _state_dict(inner, depth - 1)):
            return found
    if _has_weights(content):
        return content
    nested = {k: _state_dict(v, depth - 1) for k, v in content.items() if isinstance(v, dict)}
    held = ((key, each) for key, each in nested.items() if _has_weights(each))
    return {f"{key}.{name}": value for key, each in held for name, value in each.items()} or content


def _has_weights(content: dict[Any, Any]) -> bool:
    """Return whether a dictionary has layers' tensors, and not only an optimiser's state."""
    return any("." in str(name) and torch.is_tensor(value) for name, value in content.items())


def _unsafe(path: Path, cause: str) -> ModelError:
    return ModelError(
        f"{path} isn't a plain file of weights ({cause}), and loading it could run code. "
        "Use a .safetensors file."
    )


Content: TypeAlias = tuple[list[StoredTensor], dict[str, str]]  # and the file's metadata
_GGUF_ROW = 256  # the values in a block of the K types


def usual_suffix(path: Path) -> str:
    """Return the suffix that the file's format has in a diffusers folder."""
    start = first_bytes(path)
    if start.startswith(b"GGUF"):
        return ".gguf"
    if start[8:9] == b"{" and 0 in start[:8]:  # a header's length, then its JSON
        return ".safetensors"
    if start.startswith((b"PK", b"\x80")):
        return ".bin"
    raise ModelError(
        f"{path} isn't a safetensors, GGUF or torch file. Give a file of weights, or for a "
        "diffusers model its folder; if it is a download, get the file again."
    )


def read_file(path: Path) -> Content:
    """Map the file, and read only its header."""
    try:
        match usual_suffix(path):
            case ".gguf":
                return _read_gguf(path)
            case ".safetensors":
                file = safe_open(path, framework="pt")
                tensors = [StoredTensor.of(key, file.get_tensor(key)) for key in file.keys()]  # noqa: SIM118
                return tensors, file.metadata() or {}
            case _:
                return [StoredTensor.of(*pair) for pair in load_pickle(path).items()], {}
    except ModelError:
        raise
    except Exception as error:  # each library has its own for a damaged file
        raise ModelError(
            f"Can't read the weights in {path}: {first_line(error)}. Get the file again."
        ) from error


def _read_gguf(path: Path) -> Content:
    try:
        reader = gguf.GGUFReader(path)
    except ValueError as error:
        if gguf.GGMLQuantizationType.__name__ not in str(error):
            raise
        raise unsupported_quantisation(path, f"a newer GGUF type ({error})") from error
    if not reader.tensors:
        raise ModelError(f"{path} is a GGUF file with no tensors in it. Get the file again.")
    for kind in {each.tensor_type for each in reader.tensors if each.data.dtype == np.uint8}:
        _check_gguf_type(path, kind)
    stored, tensors = {each.name: _gguf_tensor(each) for each in reader.tensors}, []
    for name, tensor in stored.items():
        # ComfyUI-GGUF reshapes a tensor whose rows aren't whole blocks. Quantising that file
        # again may drop its record of the shape.
        if field := reader.get_field(f"comfy.gguf.orig_shape.{name}"):
            tensor = tensor.reshaped(tuple(field.contents()))
        elif tensor.shape[1:] == (_GGUF_ROW,):
            tensor = _likely_shaped(tensor, stored.get(f"{name.removesuffix('weight')}bias"))
        tensors.append(tensor)
    general = (each for name, each in reader.fields.items() if name.startswith("general."))
    return tensors, {each.name: str(each.contents()) for each in general}


def _likely_shaped(tensor: StoredTensor, bias: StoredTensor | None) -> StoredTensor:
    """Return the tensor with a row for each value of its bias, as a 3 x 3 convolution if that fits.

    This shape tells which model a file is. The model's config then settles the true one.
    """
    tensor, size = replace(tensor, may_be_reshaped=True), math.prod(tensor.shape)
    if bias is None or size % (outputs := math.prod(bias.shape)):
        return tensor
    inputs = size // outputs
    return tensor.with_rows((inputs,) if inputs % 9 else (inputs // 9, 3, 3))


def _check_gguf_type(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise unsupported_quantisation(path, f"GGUF's {kind.name}") from None


def _gguf_tensor(tensor: gguf.ReaderTensor) -> StoredTensor:
    kind, shape = tensor.tensor_type, tuple(map(int, reversed(tensor.shape)))
    is_packed = tensor.data.dtype == np.uint8

    def read_rows(rows: slice) -> torch.Tensor:
        # A vector's blocks can't be cut by element.
        before, after = (rows, slice(None)) if len(shape) > 1 else (slice(None), rows)
        data = tensor.data[before]
        values = gguf.dequantize(data, kind) if is_packed else data.astype(np.float32)
        return torch.from_numpy(np.asarray(values[after]))

    dtype = "float32" if is_packed else str(tensor.data.dtype)
    quantisation = f"GGUF's {kind.name}" if is_packed and kind.name != "BF16" else None
    return StoredTensor(tensor.name, shape, dtype, read_rows, quantisation)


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
