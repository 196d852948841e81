"""The commands that need the exporter: `export`, `replace`, `merge` and `compare`."""

import dataclasses
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli.display import messages, report
from ortdiffusion.cli.options import flag, request_options, shared_flags, with_flags
from ortdiffusion.export import export_model, merge_graphs, replace_graph, require_libraries
from ortdiffusion.export.options import ExportOptions

_SAMPLES = Path("samples")
_COMPARE_FLAGS = ("steps", "seed", "guidance", "width", "height", "provider")
# A flag's type, by its keyword's annotation. All others take text.
_KINDS: dict[Any, Any] = {bool: bool, int: int, int | None: int, "LoraChoices | None": list[str]}


def _export_flag(field: dataclasses.Field[Any]) -> Parameter:
    row, kind = field.metadata, _KINDS.get(field.type, str)
    default, metavar = field.default, row.get("metavar")
    return flag(field.name, kind, row["help"], default=default, metavar=metavar, group=row["group"])


@with_flags(map(_export_flag, dataclasses.fields(ExportOptions)))
def export(
    source: Annotated[
        str,
        Argument(
            help="A preset such as sd15, sdxl or flux2-klein (`ortdiffusion models` lists them), a "
            "diffusers folder, a checkpoint file, or the hub's id or address for either."
        ),
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: models/NAME.")] = None,
    **given: Any,
) -> None:
    """Export a model to ONNX, and check it by generating an image."""
    print(export_model(source, output, **given))


def replace(
    model: Annotated[str, Argument(help="An export's name or folder.")],
    part: Annotated[str, Argument(help="The network to replace, such as vae_decoder.")],
    file: Annotated[Path, Argument(help="The .onnx file to take its place.")],
    max_error: Annotated[
        float | None,
        Option(help="The relative error to allow. Default: the bound of the file's precision."),
    ] = None,
    provider: Annotated[str, Option(help="The provider to check it on.")] = "auto",
) -> None:
    """Check a graph that was quantised or optimised elsewhere, and put it in an export."""
    print(replace_graph(model, part, file, max_error=max_error, provider=provider))


def merge(
    first: Annotated[Path, Argument(help="Runs when use_first is true.")],
    second: Annotated[Path, Argument(help="Runs when use_first is false.")],
    output: Annotated[Path, Option("--output", "-o", help="The merged .onnx file.")],
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
    if_given: Annotated[
        str | None,
        Option(
            metavar="INPUT",
            help="In place of use_first: run the graph that has this input when it is given, "
            "and the other when it is left out.",
        ),
    ] = None,
) -> None:
    """Join two ONNX graphs under an If. Equal weights are stored once."""
    print(merge_graphs(first, second, output, force, if_given=if_given))


@with_flags(shared_flags(_COMPARE_FLAGS, seed=1))
def compare(
    source: Annotated[str, Argument(help="A preset, a hub id or a diffusers folder.")],
    prompt: Annotated[str, Argument(help="What the image should show.")] = "Draw a dog",
    model: Annotated[
        str | None,
        Option("--model", "-m", help="Its export. Default: models/NAME, exported if need be."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="An image file. Default: a new one in samples/.")
    ] = None,
    offline: Annotated[bool, Option("--offline", help="Use only the download cache.")] = False,
    **given: Any,
) -> None:
    """Generate one seed with an export and with diffusers, side by side."""
    from ortdiffusion import Request
    from ortdiffusion.runtime.library import is_export, locate
    from ortdiffusion.runtime.results import check_image_path, save_as_new_png, save_image

    request = Request(prompt, **request_options(given), weighting=False)
    provider = given["provider"]
    check_image_path(output or _SAMPLES / "comparison.png")
    require_libraries()
    from ortdiffusion.export.job import default_destination
    from ortdiffusion.export.sources.source import open_source
    from ortdiffusion.export.validate import comparison

    opened = open_source(source, None, offline)
    comparison.check_source(opened)
    folder = default_destination(source) if model is None else locate(model)
    if model is None and not is_export(folder):
        export_model(source, provider=provider, offline=offline)
    sheet, psnr, expected = comparison.compare(opened, folder, request, provider)
    if output:
        save_image(sheet, output)
    else:
        output = save_as_new_png(sheet, _SAMPLES, "comparison")
    print(output)
    messages().print(f"The two match at {psnr:.1f} dB; {expected:g} or more is expected.")
    if psnr < expected:
        report("Warning", f"They differ more than they should. Look at {output}.")
        raise Exit(1)
