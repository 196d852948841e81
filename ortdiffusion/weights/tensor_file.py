"""Reading users' files of tensors, as safetensors or as torch's pickles."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError, first_line, size_text
from ortdiffusion.files import ADAPTER_FILES
from ortdiffusion.weights.pickles import PickleFile, UnsafeError

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}
_ML_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_LFS_POINTER = b"version https://git-lfs"


class TensorFile:
    """A file of tensors. Opening it reads only its index, which shows most wrong files."""

    def __init__(self, path: str, what: str, most_bytes: int) -> None:
        self.path, self._what = Path(path), what
        self.name = self.path.name
        if self.name in ADAPTER_FILES:
            self.name = f"{self.path.absolute().parent.name}/{self.name}"
        if os.path.isdir(path):  # noqa: PTH112 (False for impossible names too)
            raise InputError(f"{self.name} is a folder with no {what} of its own. Give a file.")
        if not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"There is no {what} file {path}. Check the path.")
        self._check_size(self.path.stat().st_size, most_bytes)
        self.metadata: dict[str, str] = {}
        self.wrapper = ""  # how all keys start, if a pickle has them in one inner dictionary
        self._pickle = None
        with self._reading():
            with self.path.open("rb") as opened:
                start = opened.read(len(_LFS_POINTER))
            if start == _LFS_POINTER:
                raise ValueError("it is only a git-lfs pointer")
            # By content, since downloads often have the wrong suffix.
            if start.startswith((b"PK\3\4", b"\x80")) and start[8:9] != b"{":
                self._pickle = PickleFile(self.path)
                self._check_size(self._pickle.size, most_bytes)
                self.keys, self.wrapper = list(self._pickle.views), self._pickle.wrapper
            else:
                with safetensors.safe_open(path, framework="np") as file:
                    self.keys, self.metadata = list(file.keys()), file.metadata() or {}

    def read(self) -> Tensors:
        """Return the tensors in float32."""
        with self._reading(), np.errstate(all="ignore"):
            return {key: self._finite(key, values) for key, values in self._stored()}

    def _stored(self) -> Iterator[tuple[str, Array]]:
        if self._pickle:
            for key, view, data in self._pickle.read():
                start, *strides = (n * view.item_size for n in (view.offset, *view.strides))
                place = (data, start, strides) if math.prod(view.shape) else ()
                yield key, np.ndarray(view.shape, self._dtype(view.kind), *place)
            return
        stored = safetensors.deserialize(self.path.read_bytes())
        while stored:
            key, each = stored.pop()
            yield (
                key,
                np.frombuffer(each["data"], self._dtype(each["dtype"])).reshape(each["shape"]),
            )

    def _dtype(self, kind: str) -> str:
        if kind in _ML_DTYPES:
            import ml_dtypes  # noqa: F401 (it adds those names to numpy, and takes half a second)
        elif kind not in _DTYPES:
            raise InputError(f"{self.name} holds {kind} values. Use its fp16, bf16 or fp32 form.")
        return (_DTYPES | _ML_DTYPES)[kind]

    def _finite(self, key: str, stored: Array) -> Array:
        values = np.asarray(stored, np.float32, order="C")
        if not np.isfinite(values).all():
            raise InputError(f"In {self.name}, {key} holds NaN or infinite values. Get it again.")
        return values

    def _check_size(self, size: int, most: int) -> None:
        if size > most:
            raise InputError(
                f"{self.name} has {size_text(size)}, and the most for one {self._what} is "
                f"{size_text(most)}. Check that it is the right file."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except UnsafeError as error:
            raise InputError(
                f"{self.name} isn't a plain file of tensors: {error}, and loading that could run "
                "code. Use a .safetensors file."
            ) from error
        except Exception as error:  # safetensors' own, the system's, or a malformed pickle's
            is_obscure = isinstance(error, LookupError | TypeError | AttributeError)
            cause = "its index is damaged" if is_obscure else first_line(error)
            raise InputError(
                f"Can't read the {self._what} {self.name}: {cause}. Get the file again."
            ) from error
