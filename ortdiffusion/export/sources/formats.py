"""Weight files, told apart by their first bytes, since downloads often have the wrong suffix."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np
import torch
from safetensors import safe_open

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.sources.pickles import load_pickle
from ortdiffusion.export.sources.quantisation import unsupported_quantisation
from ortdiffusion.export.sources.selection import first_bytes
from ortdiffusion.export.sources.tensors import StoredTensor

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
