"""`ortdiffusion merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def merge(
    first: Annotated[Path, Argument(help="Runs when use_first is true.")],
    second: Annotated[Path, Argument(help="Runs when use_first is false.")],
    output: Annotated[Path, Option("--output", "-o", help="The merged .onnx file.")],
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
) -> None:
    """Join two ONNX graphs under an If. Equal weights are stored once."""
    from ortdiffusion.export import merge_graphs

    print(merge_graphs(first, second, output, force))
