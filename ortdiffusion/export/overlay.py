"""Fine-tuned denoiser weights, laid over the base model's."""

import logging
from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.export.checkpoints import Checkpoint
from ortdiffusion.runtime.arrays import Array

log = logging.getLogger(__name__)

# What training wrappers put before a parameter's name, in any order.
_WRAPPERS = ("module", "_orig_mod", "model", "unet", "transformer", "diffusion_model")


class Overlay:
    def __init__(self, path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
        self._checkpoint = Checkpoint([path])
        self._stored: dict[str, str] = {}
        unexpected = []
        for stored, shape in self._checkpoint.shapes.items():
            name = stored
            while name.partition(".")[0] in _WRAPPERS:
                name = name.partition(".")[2]
            if name not in shapes:
                unexpected.append(stored)
            elif shape != shapes[name]:
                raise ModelError(
                    f"In {path}, {stored} has the shape {list(shape)}, and the base model's has "
                    f"{list(shapes[name])}. Export from the model that it was fine-tuned from."
                )
            else:
                self._stored[name] = stored
        if not self._stored:
            raise ModelError(
                f"No key in {path} matches the denoiser. It needs diffusers' names, such as "
                f"{next(iter(shapes))}, and has {_examples(unexpected) or 'no tensors'}."
            )
        log.info(
            "%s replaces %d of the denoiser's %d tensors.", path, len(self._stored), len(shapes)
        )
        if missing := [name for name in shapes if name not in self._stored]:
            log.warning(
                "%d missing keys keep the base weights: %s", len(missing), _examples(missing)
            )
        if unexpected:
            log.warning(
                "%d unexpected keys are ignored: %s", len(unexpected), _examples(unexpected)
            )

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str) -> Array:
        return self._checkpoint.read(self._stored[name])


def _examples(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
