"""torch's pickled files, loaded without running any of their code."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ortdiffusion.errors import ModelError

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
