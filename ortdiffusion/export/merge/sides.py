"""The two models to be merged."""

from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.export.graph.reader import OnnxFile


@dataclass(frozen=True)
class Side(OnnxFile):
    label: str


def open_side(label: str, path: Path) -> Side:
    return Side(path, OnnxFile.open(path).model, label)


def conflict(reason: str, remedy: str) -> InputError:
    return InputError(f"The graphs can't be merged: {reason}. {remedy}.")
