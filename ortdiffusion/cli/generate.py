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

_SAMPLERS = "pndm, ddim, euler, euler-a, heun, lms, dpmpp-2m, dpmpp-2m-sde, unipc or lcm."
_PROVIDERS = "auto, cpu, cuda, tensorrt, openvino, webgpu, directml or coreml."


def generate(
    prompt: Annotated[str, Argument(help="What to draw.")],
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
    count: Annotated[int, Option(help="How many images.")] = 1,
    sampler: Annotated[str | None, Option(help=_SAMPLERS)] = None,
    schedule: Annotated[
        str | None, Option(help="leading, linspace, trailing, karras or exponential.")
    ] = None,
    rng: Annotated[str, Option(help="cpu: the noise of torch's CPU generator.")] = "cpu",
    refiner: Annotated[str | None, Option(help="A second model for the last steps.")] = None,
    refiner_start: Annotated[
        float | None, Option(help="Where the refiner takes over, from 0 to 1. Default: 0.8.")
    ] = None,
    guidance_end: Annotated[
        float | None, Option(help="The share of the steps that are guided, from 0 to 1.")
    ] = None,
    fast: Annotated[
        bool, Option("--fast", help="Reuse work between steps. Changes the picture a little.")
    ] = False,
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
    from ortdiffusion.runtime.images import save_under_new_name

    request = Request(**{field.name: given[field.name] for field in dataclasses.fields(Request)})
    file = _output_file(output, count)
    chosen = _default_model() if model is None else model
    with Pipeline(
        chosen, provider=provider, refiner=refiner, threads=threads, low_memory=low_memory
    ) as pipeline:
        result = _show_progress(pipeline.stream(request))
    if file:
        paths = [result.save(file)]
    else:
        paths = [
            save_under_new_name(image, Path(output), prompt, image_seed)
            for image, image_seed in zip(result.images, result.seeds, strict=True)
        ]
    messages().print(f"Done in {result.timings['total']:.1f} s, with seed {result.request.seed}.")
    if as_json:
        summary = {
            "images": list(map(str, paths)),
            "seeds": result.seeds,
            "model": str(chosen),
            "provider": pipeline.provider,
            "request": dataclasses.asdict(result.request),
            "timings": result.timings,
        }
        print(json.dumps(summary))
    else:
        print(*paths, sep="\n")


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


def _show_progress(steps: "Iterator[Step]") -> "Result":
    from rich import progress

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
    assert step.result is not None
    return step.result
