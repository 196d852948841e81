"""`ortdiffusion generate`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, progress_bar
from ortdiffusion.errors import InputError

if TYPE_CHECKING:
    from ortdiffusion import Result, Step


def generate(
    prompt: Annotated[str | None, Argument(help="What to draw.")] = None,
    model: flags.Model = None,
    output: Annotated[
        str, Option("--output", "-o", help="An image file, or a folder for new files.")
    ] = "samples/",
    negative: flags.Negative = None,
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    guidance: flags.Guidance = None,
    width: flags.Side = None,
    height: flags.Side = None,
    count: flags.Count = None,
    sampler: flags.Sampler = None,
    schedule: flags.Schedule = None,
    rng: flags.Rng = None,
    clip_skip: flags.ClipSkip = None,
    weighting: flags.Weighting = None,
    image: flags.Picture = None,
    mask: flags.Mask = None,
    strength: flags.Strength = None,
    lora: flags.Lora = None,
    embedding: flags.Embedding = None,
    refiner: flags.Refiner = None,
    refiner_start: flags.RefinerStart = None,
    guidance_end: flags.GuidanceEnd = None,
    fast: flags.Fast = None,
    source: Annotated[
        Path | None, Option("--from", help="Repeat an image's settings. Other flags override them.")
    ] = None,
    grid: Annotated[bool, Option("--grid", help="Also save a contact sheet.")] = False,
    preview: Annotated[
        Path | None, Option(help="An image file that shows each step, roughly.")
    ] = None,
    provider: flags.Provider = "auto",
    threads: flags.Threads = None,
    low_memory: flags.LowMemory = None,
    as_json: Annotated[bool, Option("--json", help="Print paths and settings as JSON.")] = False,
) -> None:
    """Draw an image. Settings left out come from the model."""
    given = dict(locals())
    from ortdiffusion import Pipeline, Request
    from ortdiffusion.cli.repeat import read_settings
    from ortdiffusion.runtime.request.request import as_request, plain_fields
    from ortdiffusion.runtime.results.images import check_image_path

    options = flags.request_options(given)
    request = Request("")
    if source:
        request, model, refiner = read_settings(source, options, model, refiner)
    elif prompt is None:
        raise InputError(
            'Give a prompt, as in `ortdiffusion generate "Draw a dog"`, or --from IMAGE.'
        )
    request = as_request(request, options)
    file = _output_file(output, request.count)
    if preview:
        check_image_path(preview)
        if preview.resolve() in (path.resolve() for path in (image, mask, source) if path):
            raise InputError(f"The preview would overwrite {preview}. Give --preview another file.")
    opening = flags.pipeline_options(given | {"model": model, "refiner": refiner})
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
    """The file that `-o` names, or None for a folder. Either way it can be written."""
    from ortdiffusion.files import check_writable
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
