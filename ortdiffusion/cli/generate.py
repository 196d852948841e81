"""`ortdiffusion generate`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import FLAGGED_STATUS, messages, report
from ortdiffusion.errors import FlaggedError, InputError


@flags.with_flags(flags.SHARED)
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
    from ortdiffusion.cli.from_image import ImageSettings
    from ortdiffusion.cli.images import output_file, save_result, show_progress
    from ortdiffusion.runtime.request.request import as_request, plain_fields
    from ortdiffusion.runtime.results.images import check_image_path

    options = flags.request_options(given | {"prompt": prompt})
    settings = source and ImageSettings(source, options, model, given["refiner"])
    if settings:
        model, given["refiner"] = settings.model, settings.refiner
    elif prompt is None:
        raise InputError(
            'Give a prompt, as in `ortdiffusion generate "Draw a dog"`, or --from IMAGE.'
        )
    request = as_request(Request(""), options)
    file = output_file(output, request.count)
    if preview:
        check_image_path(preview)
        lists = (value for value in given.values() if isinstance(value, list))
        named = (source, *given.values(), *(each for listed in lists for each in listed))
        inputs = (path for path in named if isinstance(path, Path))
        if preview.resolve() in map(Path.resolve, inputs):
            raise InputError(f"The preview would overwrite {preview}. Give --preview another file.")
    setup = flags.pipeline_options(model, given)
    paths, seeds, timings = [], [], {}
    try:
        with Pipeline(**setup) as pipeline:
            if settings:
                request = settings.request_for(pipeline.info.folder)
            steps = pipeline.stream(request)
            result = show_progress(steps, preview)
    except FlaggedError as error:
        report("Error", str(error))
        flagged = list(error.seeds)
    else:
        if settings:
            settings.check_embeddings(result)
        paths = save_result(result, file, file.parent if file else Path(output), grid)
        seeds, flagged, timings = result.seeds, result.flagged_seeds, result.timings
        messages().print(f"Done in {timings['total']:.1f} s, with seed {seeds[0]}.")
    if as_json:
        summary = {
            "images": list(map(str, paths[: len(seeds)])),
            "grid": str(paths[-1]) if grid and paths else None,
            "seeds": seeds,
            "model": str(setup["model"]),
            "provider": pipeline.provider,
            "request": plain_fields(steps.request),
            "timings": timings,
        }
        print(json.dumps(summary | ({"flagged_seeds": flagged} if flagged else {})))
    elif paths:
        print(*paths, sep="\n")
    if flagged:
        raise Exit(FLAGGED_STATUS)
