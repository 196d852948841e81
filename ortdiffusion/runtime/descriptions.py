"""What an application may want to know of a model, without loading it."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.manifest import VALIDATION_IMAGE, Manifest
from ortdiffusion.runtime.catalog import locate, read_manifest


@dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path
    family: str
    # Its defaults.
    width: int
    height: int
    steps: int
    guidance: float
    fingerprint: str  # changes with its graphs, weights, tokenizers or defaults


def model_info(model: str | os.PathLike[str]) -> ModelInfo:
    """`model` is as for `Pipeline`."""
    folder = locate(model)
    return info_of(folder, read_manifest(folder))


def info_of(folder: Path, manifest: Manifest) -> ModelInfo:
    recipe = manifest.recipe_to_draw(folder)
    defaults, files = recipe.defaults, manifest.files.items()
    content = [f"{name} {record.sha256}" for name, record in files if name != VALIDATION_IMAGE]
    stated = (defaults.width, defaults.height, defaults.steps, defaults.guidance)
    training = recipe.training
    schedule = (training.prediction, training.spacing, training.flow_shift, training.sigmas)
    if training.dynamic_shift:  # left out otherwise, since batches' file names hold fingerprints
        content.append(repr(dataclasses.astuple(training.dynamic_shift)))
    facts = (sorted(content), stated, defaults.sampler, defaults.schedule, schedule)
    fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()
    return ModelInfo(
        folder.absolute().name, folder.absolute(), str(manifest.family), *stated, fingerprint
    )
