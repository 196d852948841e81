"""One reader of safetensors, torch's pickles and GGUF, which gives numpy arrays.

Opening a file reads only its index. Its first bytes tell its format, since downloads often have
the wrong suffix.
"""

import math
import os
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError, ModelError, size_text
from ortdiffusion.files import ADAPTER_FILES
from ortdiffusion.weights import formats, pickles
from ortdiffusion.weights.formats import DTYPES, Storage, View, WeightFileError, require

ALL_ROWS = slice(None)
# An adapter may come from a server's client, and is read whole.
MAX_DEPTH = 8  # of dictionaries inside each other
MAX_EXPANSION = 8  # how many times its own size a file's tensors may take
# Where a file has several sets of weights, the first of these counts. Averages are the better.
_WEIGHTS_UNDER = (
    *("state_dict", "model", "module"),
    *("params_ema", "params-ema", "params", "model_state_dict", "net"),
)


class _WeightFile:
    """A file's index, and the reading of one tensor. `label` names the file in errors."""

    _error_class: type[InputError]
    _max_instructions: int  # in a pickle's index, where a tensor takes about 30

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.metadata = path, dict[str, str]()
        self._reading = partial(formats.reading, label, self._error_class)
        self._last: tuple[Storage, Array] | None = None  # its bytes may serve the next tensor too
        with self._reading():
            self._suffix, limit = formats.usual_suffix(path), self._max_instructions
            if self._suffix == ".gguf":
                content, self.metadata = formats.index_gguf(path, max_values=limit // 4)
            elif self._suffix == ".safetensors":
                content, self.metadata = formats.index_safetensors(path)
            else:
                content = pickles.index_pickle(path, limit)
        self._content: Any = content

    def read_rows(self, view: View, rows: slice = ALL_ROWS) -> Array:
        """Return some rows of a tensor, in its own dtype. A scalar has one row."""
        with self._reading():
            data = self._bytes_of(view.storage)
            if view.block_type:
                return formats.dequantised(view, data, rows)
            if view.dtype.startswith(("bfloat", "float8")):
                import ml_dtypes  # noqa: F401 (it adds those names to numpy, in half a second)
            whole = np.ndarray(view.shape, view.dtype, data, view.offset, view.strides)
        values: Array = np.atleast_1d(whole)[rows]
        return values.byteswap() if view.storage.is_big_endian else values

    def _bytes_of(self, storage: Storage) -> Array:
        if (last := self._last) and last[0] is storage:
            return last[1]
        with self.path.open("rb") as file:
            file.seek(storage.start)
            data = file.read(storage.deflated_size or storage.size)
        if storage.deflated_size and storage.size:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, storage.size)
        require(len(data) >= storage.size, "it is cut short")
        require(storage.crc is None or zlib.crc32(data) == storage.crc, "its data is damaged")
        self._last = last = storage, np.frombuffer(data, np.uint8)
        return last[1]


class ModelFile(_WeightFile):
    """A model's file, which is mapped so that memory doesn't grow with it.

    `views` has the tensors of its state dict, without those that training left beside that.
    """

    _error_class = ModelError
    _max_instructions = 16_000_000  # for an optimiser's state, or a tokenizer's words

    def __init__(self, path: Path) -> None:
        super().__init__(path, f"the weights in {path}")
        with self._reading():
            if not isinstance(self._content, dict):
                raise WeightFileError("it has no state dict", "Save one.")
            weights = _state_dict(self._content)
            for name, value in weights.items():
                if value is pickles.FOREIGN and name.endswith((".weight", ".bias")):
                    raise pickles.unsafe(f"{name} is an object")
            self.views = {name: view for name, view in weights.items() if isinstance(view, View)}
            # torch takes a writable array without a copy. But the system may refuse to map a
            # file in that way if it exceeds the memory, and GGUF's blocks are copied anyhow.
            self._map = np.asarray(np.memmap(path, mode="r" if self._suffix == ".gguf" else "c"))

    def _bytes_of(self, storage: Storage) -> Array:
        if storage.deflated_size:
            return super()._bytes_of(storage)
        return self._map[storage.start : storage.start + storage.size]


class TensorFile(_WeightFile):
    """A LoRA's or an embedding's file. It isn't mapped, since a trainer may write over it.

    In `views`, tensors in nested dictionaries are named by their keys, joined with dots.
    """

    _error_class = InputError
    _max_instructions = 500_000

    def __init__(self, path: str, what: str, max_bytes: int) -> None:
        self._what, self._max_bytes, self.name = what, max_bytes, Path(path).name
        if self.name in ADAPTER_FILES:
            self.name = f"{Path(path).absolute().parent.name}/{self.name}"
        if os.path.isdir(path):  # noqa: PTH112 (False for impossible names too)
            raise InputError(f"{self.name} is a folder with no {what} of its own. Give a file.")
        if not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"There is no {what} file {path}. Check the path.")
        self._check_size(file_size := Path(path).stat().st_size)
        super().__init__(Path(path), f"the {what} {self.name}")
        self.views: dict[str, View] = {}
        with self._reading():
            found = dict(_flattened(self._content, (), set()))
            for keys, view in found.items():
                name = ".".join(filter(None, keys))
                require(name not in self.views, f"it has two tensors named {name[:80]}")
                self.views[name] = view
            size = _size_of(found.values())
            is_bounded = size <= MAX_EXPANSION * file_size + 2**20
            require(is_bounded, f"its tensors would take over {MAX_EXPANSION} times its size")
        self._check_size(size)
        # How all names start, if a pickle has the tensors in one inner dictionary.
        parents = os.path.commonprefix([keys[:-1] for keys in found])  # noqa: RUF071
        self.wrapper = "".join(f"{key}." for key in parents if key)

    def read(self) -> Tensors:
        """Return all the tensors, in float32."""
        tensors = {}
        with self._reading(), np.errstate(all="ignore"):
            for name, view in sorted(self.views.items(), key=lambda item: item[1].storage.start):
                if "float" not in view.dtype and view.dtype not in ("int64", "int32"):
                    remedy = "Use its fp16, bf16 or fp32 form."
                    raise WeightFileError(f"it holds {view.dtype} values", remedy)
                values = np.asarray(self.read_rows(view), np.float32, order="C")
                require(np.isfinite(values).all(), f"{name} holds NaN or infinite values")
                tensors[name] = values.reshape(view.shape)
        return tensors

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise InputError(
                f"{self.name} has {size_text(size)}, and the most for one {self._what} is "
                f"{size_text(self._max_bytes)}. Check that it is the right file."
            )


def _size_of(views: Collection[View]) -> int:
    """Return the bytes of the storages, or of the tensors if those repeat values and take more."""
    stored = sum(storage.size for storage in {view.storage for view in views})
    strided = (view for view in views if view.strides)
    return max(stored, sum(math.prod(view.shape) * DTYPES[view.dtype][0] for view in strided))


def _flattened(
    value: Any, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], View]]:
    """Yield each tensor in nested dictionaries, after the keys that lead to it."""
    if isinstance(value, View):
        require(sum(map(len, keys)) <= pickles.MAX_KEY_LENGTH, "a tensor's name is too long")
        yield keys, value
    elif isinstance(value, dict) and value and id(value) not in seen:
        require(len(keys) < MAX_DEPTH, f"its dictionaries nest over {MAX_DEPTH} deep")
        seen.add(id(value))
        for key, inner in value.items():
            yield from _flattened(inner, (*keys, key), seen)


def _state_dict(content: dict[str, Any], depth: int = 4) -> dict[str, Any]:
    """Return the weights. Those under unknown keys have these before their names, with dots."""
    if not depth:
        return content
    for inner in map(content.get, _WEIGHTS_UNDER):
        if isinstance(inner, dict) and _has_weights(found := _state_dict(inner, depth - 1)):
            return found
    if _has_weights(content):
        return content
    nested = {k: _state_dict(v, depth - 1) for k, v in content.items() if isinstance(v, dict)}
    sets = {key: weights for key, weights in nested.items() if _has_weights(weights)}
    return {f"{key}.{name}": sets[key][name] for key in sets for name in sets[key]} or content


def _has_weights(content: dict[str, Any]) -> bool:
    """Return whether a dictionary has layers' tensors, and not only an optimiser's state."""
    return any("." in name and isinstance(value, View) for name, value in content.items())
