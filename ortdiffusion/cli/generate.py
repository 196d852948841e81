"""`ortdiffusion generate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import FLAGGED_STATUS, messages, report
from ortdiffusion.errors import FlaggedError, InputError

if TYPE_CHECKING:
    from ortdiffusion import Request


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
    from ortdiffusion.cli.images import SavedImages, check_output, output_file
    from ortdiffusion.request import as_request, plain_fields

    options = flags.request_options(given | {"prompt": prompt})
    settings = source and ImageSettings(source, options, model, given["refiner"])
    if settings:
        model, given["refiner"] = settings.model, settings.refiner
    elif prompt is None:
        raise InputError(
            'Give a prompt, as in `ortdiffusion generate "Draw a dog"`, or --from IMAGE.'
        )
    request = as_request(Request(""), options)
    inputs = [source, *given.values()]
    file = output_file(output, request.count, inputs)
    if preview:
        check_output("--preview", preview, inputs)
    saved = SavedImages(file, file.parent if file else Path(output), prints_paths=not as_json)
    setup = flags.pipeline_options(model, given)
    flagged: list[int] = []
    try:
        with Pipeline(**setup) as pipeline:
            if settings:
                request = settings.request_for(pipeline.info.folder)
            steps = pipeline.stream(request)
            if settings:
                settings.check_exports(steps.fingerprints)
            result = saved.save_each(steps, preview)
    except FlaggedError as error:
        report("Error", str(error))
        flagged = list(error.seeds)
    except BaseException:
        if 0 < len(saved.paths) < request.count:
            messages().print(_how_to_go_on(steps.request, saved.seeds))
        raise
    else:
        flagged = result.flagged_seeds
        if settings:
            settings.check_embeddings(result)
        if grid:
            saved.save_grid(result)
        messages().print(f"Done in {result.timings['total']:.1f} s, with seed {result.seeds[0]}.")
    finally:
        if as_json and (saved.paths or flagged):
            summary = {
                "images": list(map(str, saved.paths)),
                "grid": saved.grid and str(saved.grid),
                "seeds": saved.seeds,
                "model": str(setup["model"]),
                "provider": pipeline.provider,
                "request": plain_fields(steps.request),
                "timings": saved.timings,
            }
            print(json.dumps(summary | ({"flagged_seeds": flagged} if flagged else {})))
    if flagged:
        raise Exit(FLAGGED_STATUS)


def _how_to_go_on(request: "Request", saved_seeds: list[int]) -> str:
    seed = (saved_seeds[-1] + 1) % 2**64
    left = request.count - (seed - (request.seed or 0)) % 2**64
    kept = f"Saved {len(saved_seeds)} of {request.count} images."
    return f"{kept} For the rest, give --seed {seed} --count {left}." if left else kept
