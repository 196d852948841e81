"""Turning diffusers models into export folders. Needs the [export] extra."""

import dataclasses
from pathlib import Path
from typing import Any

from ortdiffusion.errors import check_choice
from ortdiffusion.export.libraries import require
from ortdiffusion.export.options import ExportOptions, PathLike

__all__ = ["export_model", "merge_graphs"]


def export_model(source: PathLike, output: PathLike | None = None, **options: Any) -> Path:
    """Export, validate and publish a model, and return its folder.

    `source` is a preset, a hub id, a diffusers folder or a checkpoint file. Keywords are the flags
    of `ortdiffusion export`.
    """
    for name in options:
        check_choice("option", name, [field.name for field in dataclasses.fields(ExportOptions)])
    checked = ExportOptions(**options)
    require()
    from ortdiffusion.export.job import run_export

    return run_export(source, output, checked)


def merge_graphs(first: PathLike, second: PathLike, output: PathLike, force: bool = False) -> Path:
    """Join two ONNX models under an `If` on a boolean input, `use_first`."""
    require(["onnx"])
    from ortdiffusion.export.merge import merge

    return merge(Path(first), Path(second), Path(output), force)
