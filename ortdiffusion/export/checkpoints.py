"""Reading tensors from weight files, one at a time."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.runtime.arrays import Array

# What training leaves in the published .ckpt files, beside the weights.
_TRAINING_STATE = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)


class _Ignored:
    """Stands in for those, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class Checkpoint:
    """safetensors or torch files, mapped and not loaded."""

    def __init__(self, files: list[Path], tensors: Mapping[str, torch.Tensor] = {}) -> None:
        self.stored = dict(tensors)
        self.metadata: dict[str, str] = {}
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
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.stored.items()}

    def tensor(self, name: str) -> torch.Tensor:
        return self.stored[name].detach().float()

    def read(self, name: str) -> Array:
        values: Array = self.tensor(name).numpy()
        return values

    def _open(self, path: Path) -> None:
        if path.suffix.lower() == ".safetensors":
            file = safe_open(path, framework="pt")
            self.metadata |= file.metadata() or {}
            self.stored |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return
        with torch.serialization.safe_globals([(_Ignored, name) for name in _TRAINING_STATE]):
            content: Any = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
        content = content.get("state_dict", content)
        self.stored |= {name: v for name, v in content.items() if isinstance(v, torch.Tensor)}
