"""Turning diffusers models into export folders. Needs the [export] extra."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

from ortdiffusion.errors import SetupError, check_choice, install_command
from ortdiffusion.export.options import ExportOptions, PathLike

__all__ = ["export_model", "merge_graphs", "replace_graph"]

LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "onnxslim", "gguf")


def export_model(source: PathLike, output: PathLike | None = None, **options: Any) -> Path:
    """Export, validate and publish a model, and return its folder, or the file of `save_onnx`.

    `source` is a preset, a hub id, a diffusers folder or a checkpoint file. Keywords are the flags
    of `ortdiffusion export`.
    """
    for name in options:
        check_choice("option", name, [field.name for field in dataclasses.fields(ExportOptions)])
    from ortdiffusion.export.job import check_options, run_export

    checked = ExportOptions(**options)
    check_options(checked, output)
    require_libraries()
    return run_export(source, output, checked)


def replace_graph(
    model: PathLike,
    part: str,
    file: PathLike,
    *,
    max_error: float | None = None,
    provider: str = "auto",
) -> Path:
    """Check a graph from another tool, put it in place of a part, and return the export's folder.

    It may differ from the present graph by `max_error`: by default, the bound for its precision.
    """
    require_libraries()
    from ortdiffusion.export.replace import replace_part

    return replace_part(model, part, Path(file), max_error, provider)


def merge_graphs(
    first: PathLike,
    second: PathLike,
    output: PathLike,
    force: bool = False,
    *,
    if_given: str | None = None,
) -> Path:
    """Join two ONNX models under an `If` on a boolean input, `use_first`.

    `if_given` names an input that only one of them has, and replaces `use_first`: that model runs
    when the input is given, and the other when it is left out.
    """
    from ortdiffusion.export.merge import merge

    return merge(Path(first), Path(second), Path(output), force, if_given)


def require_libraries() -> None:
    if missing := [name for name in LIBRARIES if importlib.util.find_spec(name) is None]:
        raise SetupError(f"This needs {', '.join(missing)}. Run {install_command('export')}.")
