"""The formats of weight files: telling them apart, and the headers of safetensors and GGUF."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors

from ortdiffusion.arrays import Array
from ortdiffusion.errors import InputError, ModelError, SetupError, first_line, install_command

Shape: TypeAlias = tuple[int, ...]

# By the name in numpy and torch: the size, the name in a header, and torch's class of storage.
DTYPES = {
    "float64": (8, "F64", "Double"),
    "float32": (4, "F32", "Float"),
    "float16": (2, "F16", "Half"),
    "bfloat16": (2, "BF16", "BFloat16"),
    "float8_e4m3fn": (1, "F8_E4M3", None),
    "float8_e5m2": (1, "F8_E5M2", None),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ", None),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ", None),
    "float8_e8m0fnu": (1, "F8_E8M0", None),
    "complex128": (16, None, "ComplexDouble"),
    "complex64": (8, "C64", "ComplexFloat"),
    "int64": (8, "I64", "Long"),
    "int32": (4, "I32", "Int"),
    "int16": (2, "I16", "Short"),
    "int8": (1, "I8", "Char"),
    "uint8": (1, "U8", "Byte"),
    "bool": (1, "BOOL", "Bool"),
}
_BY_HEADER_NAME = {code: dtype for dtype, (_, code, _) in DTYPES.items()}
_GGUF_ROW = 256  # the values in a block of the K types
_OTHER_RELEASE = "Use its fp16, bf16, fp8 or GGUF (Q4 to Q8) release."


class WeightFileError(Exception):
    """A file can't be read. `reading` puts the file's name before the cause."""

    def __init__(self, cause: str, remedy: str = "Get the file again.") -> None:
        super().__init__(f"{cause}. {remedy}")


@dataclass(eq=False)
class Storage:
    """A stretch of a file's bytes, which several tensors may share."""

    size: int
    start: int = 0
    deflated_size: int | None = None
    crc: int | None = None
    is_big_endian: bool = False


class View(NamedTuple):
    """A tensor in a storage. The offset and the strides count bytes."""

    storage: Storage
    dtype: str  # of the values as they are read, so float32 for GGUF's blocks
    shape: Shape
    offset: int = 0
    strides: Shape | None = None
    block_type: str | None = None  # GGUF's name for its quantisation
    may_be_reshaped: bool = False  # by a converter that didn't record the true shape


def require(condition: object, cause: str = "its index is damaged") -> None:
    if not condition:
        raise WeightFileError(cause)


@contextmanager
def reading(label: str, error_class: type[InputError] = ModelError) -> Iterator[None]:
    """Turn any failure to read a file into one of our errors. `label` names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except WeightFileError as error:
        raise error_class(f"Can't read {label}: {error}") from error
    except Exception as error:  # a library's own, the system's, or a malformed index's
        is_obscure = isinstance(error, LookupError | TypeError | AttributeError)
        cause = "its index is damaged" if is_obscure else first_line(error)
        raise error_class(f"Can't read {label}: {cause}. Get the file again.") from error


def first_bytes(path: Path) -> bytes:
    """Return the start of any file of a model, unless a failed download left that."""
    with reading(str(path)):
        return _first_bytes(path)


def usual_suffix(path: Path) -> str:
    """Return the suffix that the file's format has in a diffusers folder."""
    start = _first_bytes(path)
    if start.startswith(b"GGUF"):
        return ".gguf"
    if start[8:].lstrip()[:1] == b"{" and 0 in start[:8]:  # a header's length, then its JSON
        return ".safetensors"
    if start.startswith((b"PK", b"\x80")):
        return ".bin"
    raise WeightFileError(
        "it isn't a safetensors, GGUF or torch file",
        "Give a file of weights, or for a diffusers model its folder; if it is a download, get the "
        "file again.",
    )


def safetensors_metadata(path: Path) -> dict[str, str]:
    """Return a safetensors file's metadata. A folder, or any other file, has none."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def index_safetensors(path: Path) -> tuple[dict[str, View], dict[str, str]]:
    """Return the tensors and the metadata. The library checks the header, but hides its offsets."""
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    metadata, views = header.pop("__metadata__", None) or {}, {}
    for key, entry in sorted(header.items()):
        start, end = entry["data_offsets"]
        dtype = _BY_HEADER_NAME.get(entry["dtype"], entry["dtype"])
        views[key] = View(Storage(end - start, data_start + start), dtype, tuple(entry["shape"]))
    return views, metadata


def index_gguf(path: Path, max_values: int) -> tuple[dict[str, View], dict[str, str]]:
    """Return the tensors and the general metadata, from a header of at most `max_values` values."""
    reader, views = _gguf_reader(path, max_values), {}
    require(reader.tensors, "it is a GGUF file with no tensors in it")
    for tensor in reader.tensors:
        storage = Storage(tensor.n_bytes, tensor.data_offset)
        storage.is_big_endian = reader.byte_order == "S"
        kind, shape = tensor.tensor_type.name, tuple(map(int, reversed(tensor.shape)))
        # ComfyUI-GGUF reshapes a tensor whose rows aren't whole blocks. Quantising that file
        # again may drop its record of the shape.
        if recorded := reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}"):
            shape = tuple(map(int, recorded.contents()))
            require(len(shape) <= 8 and math.prod(shape) == tensor.n_elements and min(shape) >= 0)
        views[tensor.name] = View(
            storage,
            _BY_HEADER_NAME.get(kind, "float32"),
            shape,
            block_type=None if kind in _BY_HEADER_NAME else kind,
            may_be_reshaped=not recorded and shape[1:] == (_GGUF_ROW,),
        )
    general = (field for name, field in reader.fields.items() if name.startswith("general."))
    return views, {field.name: str(field.contents()) for field in general}


def dequantised(view: View, data: Array, rows: slice) -> Array:
    """Return some rows of a tensor of GGUF's blocks, in float32."""
    import gguf

    kind = gguf.GGMLQuantizationType[str(view.block_type)]
    if math.prod(view.shape[1:]) % gguf.GGML_QUANT_SIZES[kind][0]:  # blocks straddle the rows
        return gguf.dequantize(data, kind).reshape(view.shape)[rows]
    blocks = data.reshape(view.shape[0], -1)[rows]
    return gguf.dequantize(blocks, kind).reshape(-1, *view.shape[1:])


def _first_bytes(path: Path) -> bytes:
    """Return a file's start, and refuse what a failed download leaves in its place."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise WeightFileError(
            "it is a Git LFS pointer, not the file itself",
            "Get Git LFS from git-lfs.com and run `git lfs install && git lfs pull` in that clone, "
            "or get the file from the hub.",
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise WeightFileError(
            "it is a web page, saved in the file's place",
            "Download the file with that page's download button, logged in if the site asks.",
        )
    require(start, "it is empty")
    return start


def _gguf_reader(path: Path, max_values: int) -> Any:
    try:
        import gguf
    except ImportError as error:
        raise SetupError(
            f"{path.name} is a GGUF file, which needs the gguf package. Run `pip install gguf`, "
            f"or {install_command('export')}."
        ) from error

    class BoundedReader(gguf.GGUFReader):
        """The library's reader believes any length in a header, even one past the file's end."""

        values_read = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.values_read += int(count) if dtype is np.uint64 else 1  # a shape is read at once
            require(self.values_read <= max_values, f"its index has over {max_values:,} values")
            values = super()._get(offset, dtype, count, override_order)
            require(len(values) == count, "it is cut short")
            return values

        def _build_tensors(self, start_offs: int, fields: Any) -> None:
            for number in {int(field.parts[4][0]) for field in fields} - {*gguf.GGML_QUANT_SIZES}:
                cause = f"it is quantised with a newer GGUF type ({number})"
                raise WeightFileError(cause, _OTHER_RELEASE)
            super()._build_tensors(start_offs, fields)

    reader = BoundedReader(path)
    for kind in {tensor.tensor_type for tensor in reader.tensors}:
        try:
            if kind.name not in _BY_HEADER_NAME:
                gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            cause = f"it is quantised with GGUF's {kind.name}"
            raise WeightFileError(cause, _OTHER_RELEASE) from None
    return reader
