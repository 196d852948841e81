"""Reading tensors from weight files, one at a time."""

import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.runtime.arrays import Array


class Checkpoint:
    """safetensors or torch files, mapped and not loaded."""

    def __init__(self, files: list[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        for path in files:
            try:
                self._open(path)
            except pickle.UnpicklingError as error:
                raise ModelError(
                    f"{path} isn't a plain file of weights, and loading it could run code. "
                    "Use a .safetensors file."
                ) from error
            except Exception as error:  # each library has its own for a damaged file
                raise ModelError(
                    f"Can't read the weights in {path}: {first_line(error)}. Get the file again."
                ) from error

    def tensor(self, name: str) -> torch.Tensor:
        return self._readers[name]().detach().float()

    def read(self, name: str) -> Array:
        values: Array = self.tensor(name).numpy()
        return values

    def _open(self, path: Path) -> None:
        if path.suffix.lower() == ".safetensors":
            file = safe_open(path, framework="pt")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                self.shapes[name] = tuple(file.get_slice(name).get_shape())
                self._readers[name] = partial(file.get_tensor, name)
            return
        content: Any = torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
        content = content.get("state_dict", content)
        for name, value in content.items():
            if isinstance(value, torch.Tensor):
                self.shapes[name] = tuple(value.shape)
                self._readers[name] = partial(content.get, name)
