"""Reading users' safetensors files."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ortdiffusion.errors import InputError, first_line, size_text
from ortdiffusion.runtime.arrays import Array, Tensors

SUFFIX = ".safetensors"
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}
_ML_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


class TensorFile:
    """A safetensors file. Opening it reads only the header, which shows most wrong files."""

    def __init__(self, path: str, what: str, most_bytes: int) -> None:
        self.name, self._path = Path(path).name, path
        if not os.path.isfile(path):  # noqa: PTH113 (False for impossible names too)
            raise InputError(f"There is no {what} file {path}. Check the path.")
        if (size := Path(path).stat().st_size) > most_bytes:
            raise InputError(
                f"{self.name} has {size_text(size)}, and the most for one {what} is "
                f"{size_text(most_bytes)}. Check that it is the right file."
            )
        try:
            with safetensors.safe_open(path, framework="np") as file:
                self.keys: list[str] = list(file.keys())
                self.metadata: dict[str, str] = file.metadata() or {}
        except Exception as error:  # safetensors' own, or the system's
            is_pickle = Path(path).suffix.lower() in (".pt", ".pth", ".bin", ".ckpt")
            remedy = f"Only {SUFFIX} files are read" if is_pickle else "Get the file again"
            raise InputError(
                f"Can't read the {what} {self.name}: {first_line(error)}. {remedy}."
            ) from error

    def read(self) -> Tensors:
        """Return the tensors in float32."""
        stored = safetensors.deserialize(Path(self._path).read_bytes())
        tensors = {}
        while stored:
            key, tensor = stored.pop()
            tensors[key] = self._as_float32(key, tensor)
        return tensors

    def _as_float32(self, key: str, tensor: dict[str, Any]) -> Array:
        if (kind := tensor["dtype"]) in _ML_DTYPES:
            import ml_dtypes  # noqa: F401 (it adds those names to numpy, and takes half a second)
        elif kind not in _DTYPES:
            raise InputError(f"{self.name} holds {kind} values. Use its fp16, bf16 or fp32 form.")
        stored = np.frombuffer(tensor["data"], (_DTYPES | _ML_DTYPES)[kind])
        values = stored.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise InputError(f"In {self.name}, {key} holds NaN or infinite values. Get it again.")
        return values.reshape(tensor["shape"])
