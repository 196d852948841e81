"""`ortdiffusion generate`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, progress_bar
from ortdiffusion.errors import InputError
from ortdiffusion.files import check_writable

if TYPE_CHECKING:
    from ortdiffusion import Result, Step


@flags.with_flags(*flags.ALL)
def generate(
    prompt: Annotated[str | None, Argument(help="What to draw.")] = None,
    model: flags.Model = None,
    output: Annotated[
        str, Option("--output", "-o", help="An image file, or a folder for new files.")
    ] = "samples/",
    source: Annotated[
        Path | None, Option("--from", help="Repeat an image's settings. Other flags override them.")
    ] = None,
    grid: Annotated[bool, Option("--grid", help="Also save the images side by side.")] = False,
    preview: Annotated[
        Path | None, Option(help="An image file to update with a rough view of each step.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print paths and settings as JSON.")] = False,
    **given: Any,
) -> None:
    """Draw an image. Settings that you leave out come from the model."""
    from ortdiffusion import Pipeline, Request
    from ortdiffusion.cli.repeat import read_settings
    from ortdiffusion.runtime.request.request import as_request, plain_fields
    from ortdiffusion.runtime.results.images import check_image_path

    options = flags.request_options(given | {"prompt": prompt})
    request = Request("")
    if source:
        request, model, given["refiner"] = read_settings(source, options, model, given["refiner"])
    elif prompt is None:
        raise InputError(
            'Give a prompt, as in `ortdiffusion generate "Draw a dog"`, or --from IMAGE.'
        )
    request = as_request(request, options)
    file = _output_file(output, request.count)
    if preview:
        check_image_path(preview)
        inputs = (path for path in (source, *given.values()) if isinstance(path, Path))
        if preview.resolve() in map(Path.resolve, inputs):
            raise InputError(f"The preview would overwrite {preview}. Give --preview another file.")
    opening = flags.pipeline_options(model, given)
    with Pipeline(**opening) as pipeline:
        result = _show_progress(pipeline.stream(request), preview)
    paths = _save(result, file, file.parent if file else Path(output), grid)
    messages().print(f"Done in {result.timings['total']:.1f} s, with seed {result.request.seed}.")
    if as_json:
        summary = {
            "images": list(map(str, paths[: request.count])),
            "grid": str(paths[-1]) if grid else None,
            "seeds": result.seeds,
            "model": str(opening["model"]),
            "provider": pipeline.provider,
            "request": plain_fields(result.request),
            "timings": result.timings,
        }
        print(json.dumps(summary))
    else:
        print(*paths, sep="\n")


def _save(result: "Result", file: Path | None, folder: Path, grid: bool) -> list[Path]:
    from ortdiffusion.runtime.results.images import contact_sheet, save_under_new_name
    from ortdiffusion.runtime.results.result import record_of

    paths = [
        result.save(file) if file else save_under_new_name(image, folder, record_of(result, index))
        for index, image in enumerate(result.images)
    ]
    if grid:
        sheet = contact_sheet(result.images)
        paths.append(save_under_new_name(sheet, folder, record_of(result, 0), "-grid"))
    return paths


def _output_file(output: str, count: int) -> Path | None:
    """Return the file that `-o` names, or None for a folder. Raise if it can't be written."""
    from ortdiffusion.runtime.results.images import check_image_path

    path = Path(output)
    if output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix:  # noqa: PTH112
        check_writable(path)
        return None
    if count > 1:
        raise InputError(f"{count} images don't fit in the one file {path}. Give -o a folder.")
    check_image_path(path)
    return path


def _show_progress(steps: "Iterator[Step]", preview: Path | None) -> "Result":
    from ortdiffusion.runtime.results.images import save_image

    with progress_bar() as show:
        for step in steps:
            show(step.index, step.total)
            if preview:
                save_image(step.preview(quick=True), preview)
    assert step.result is not None
    return step.result
