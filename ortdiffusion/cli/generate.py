"""`ortdiffusion generate`."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ortdiffusion.cli.display import messages
from ortdiffusion.errors import InputError

if TYPE_CHECKING:
    from ortdiffusion import Result, Step

_SAMPLERS = (
    "pndm, ddim, euler, euler-a, heun, lms, dpmpp-2m, dpmpp-2m-sde, unipc or lcm; "
    "or the web UI's name, such as 'DPM++ 2M Karras'."
)
_PROVIDERS = "auto, cpu, cuda, tensorrt, openvino, webgpu, directml or coreml."


def generate(
    prompt: Annotated[str | None, Argument(help="What to draw.")] = None,
    model: Annotated[
        str | None,
        Option(
            "--model", "-m", help="A name, folder, hub id or 'demo'. Default: the newest export."
        ),
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", help="An image file, or a folder for new files.")
    ] = "samples/",
    negative: Annotated[str | None, Option(help="What to steer away from.")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    seed: Annotated[int | None, Option(help="Default: random. Image i has seed + i.")] = None,
    guidance: Annotated[
        float | None, Option(help="Prompt strength; off at 1 or less (Z-Image: 0).")
    ] = None,
    width: Annotated[int | None, Option(help="Pixels: a multiple of 8 (Z-Image: 16).")] = None,
    height: Annotated[int | None, Option(help="Pixels: a multiple of 8 (Z-Image: 16).")] = None,
    count: Annotated[int | None, Option(help="How many images. Default: 1.")] = None,
    sampler: Annotated[str | None, Option(help=_SAMPLERS)] = None,
    schedule: Annotated[
        str | None, Option(help="leading, linspace, trailing, karras or exponential.")
    ] = None,
    rng: Annotated[
        str | None, Option(help="cpu (default): diffusers' noise. cuda: the web UI's.")
    ] = None,
    clip_skip: Annotated[
        int | None, Option(help="Which of CLIP's layers to read, from the end, as in the web UI.")
    ] = None,
    weighting: Annotated[
        bool | None, Option(help="Whether brackets weigh words, as in (dog:1.3). Default: they do.")
    ] = None,
    image: Annotated[Path | None, Option(help="A picture to start from.")] = None,
    mask: Annotated[Path | None, Option(help="White where the picture is to change.")] = None,
    strength: Annotated[
        float | None, Option(help="How much it changes, up to 1. Default: 0.75; with a mask, 1.")
    ] = None,
    refiner: Annotated[str | None, Option(help="A second model for the last steps.")] = None,
    refiner_start: Annotated[
        float | None, Option(help="Where the refiner takes over, from 0 to 1. Default: 0.8.")
    ] = None,
    guidance_end: Annotated[
        float | None, Option(help="The share of the steps that are guided, from 0 to 1.")
    ] = None,
    fast: Annotated[
        bool | None, Option(help="Reuse work between steps. Changes the picture a little.")
    ] = None,
    source: Annotated[
        Path | None, Option("--from", help="Repeat an image's settings. Other flags override them.")
    ] = None,
    grid: Annotated[bool, Option("--grid", help="Also save a contact sheet.")] = False,
    preview: Annotated[
        Path | None, Option(help="An image file that shows each step, roughly.")
    ] = None,
    provider: Annotated[str, Option(help=_PROVIDERS)] = "auto",
    threads: Annotated[int | None, Option(help="CPU threads. Default: one a core.")] = None,
    low_memory: Annotated[
        bool | None, Option(help="Hold one graph at a time. Default: when they don't all fit.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print paths and settings as JSON.")] = False,
) -> None:
    """Draw an image. Settings left out come from the model."""
    given = locals()
    from ortdiffusion import Pipeline, Request
    from ortdiffusion.cli.repeat import recall
    from ortdiffusion.runtime.images import check_image_path
    from ortdiffusion.runtime.request import as_request, plain_fields

    names = (field.name for field in dataclasses.fields(Request))
    options = {name: given[name] for name in names if given[name] is not None}
    request = Request("")
    if source:
        request, model, refiner = recall(source, options, model, refiner)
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
    chosen = _default_model() if model is None else model
    with Pipeline(
        chosen, provider=provider, refiner=refiner, threads=threads, low_memory=low_memory
    ) as pipeline:
        result = _show_progress(pipeline.stream(request), preview)
    paths = _save(result, file, file.parent if file else Path(output), grid)
    messages().print(f"Done in {result.timings['total']:.1f} s, with seed {result.request.seed}.")
    if as_json:
        summary = {
            "images": list(map(str, paths[: request.count])),
            "grid": str(paths[-1]) if grid else None,
            "seeds": result.seeds,
            "model": str(chosen),
            "provider": pipeline.provider,
            "request": plain_fields(result.request),
            "timings": result.timings,
        }
        print(json.dumps(summary))
    else:
        print(*paths, sep="\n")


def _save(result: "Result", file: Path | None, folder: Path, grid: bool) -> list[Path]:
    from ortdiffusion.runtime.images import contact_sheet, save_under_new_name
    from ortdiffusion.runtime.results import record_of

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
    from ortdiffusion.runtime.images import check_image_path, check_writable

    path = Path(output)
    if output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix:  # noqa: PTH112
        check_writable(path)
        return None
    if count > 1:
        raise InputError(f"{count} images don't fit in the one file {path}. Give -o a folder.")
    check_image_path(path)
    return path


def _default_model() -> Path | str:
    from ortdiffusion.runtime.catalog import DEMO, newest_export

    newest = newest_export()
    if newest:
        messages().print(f"Model: {newest.name} (the newest export)")
    else:
        messages().print(
            "No export found, so this is the demo model, which knows only a few subjects "
            "(`ortdiffusion info demo`).\nFor Stable Diffusion 1.5, run `ortdiffusion export sd15`."
        )
    return newest or DEMO


def _show_progress(steps: "Iterator[Step]", preview: Path | None) -> "Result":
    from rich import progress

    from ortdiffusion.runtime.images import save_image

    columns = (
        progress.TextColumn("Drawing"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    # rich estimates from the last 30 s by default, and one step on a CPU can take longer.
    with progress.Progress(
        *columns,
        console=messages(),
        transient=True,
        speed_estimate_period=3600,
        disable=not messages().is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        for step in steps:
            bar.update(task, completed=step.index, total=step.total)
            if preview:
                save_image(step.preview(quick=True), preview)
    assert step.result is not None
    return step.result
