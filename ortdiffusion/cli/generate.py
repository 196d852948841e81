"""The commands that make images: `ortdiffusion generate`, `upscale` and `batch`."""

import json
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import FLAGGED_STATUS, messages, progress_bar, report
from ortdiffusion.errors import FlaggedError, InputError, ModelError

if TYPE_CHECKING:
    from ortdiffusion import Request

_ray = partial(Option, rich_help_panel="Running on Ray")


@flags.with_flags(flags.shared_flags())
def generate(
    prompt: Annotated[str | None, Argument(help="What the image should show.")] = None,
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
    """Generate an image. Settings that you leave out come from the model."""
    from ortdiffusion import Pipeline, Request
    from ortdiffusion.cli.images import FromImage, SavedImages, check_output, output_file
    from ortdiffusion.request import as_request, plain_fields

    options = flags.request_options(given | {"prompt": prompt})
    recorded = source and FromImage(source, options)
    if recorded:
        model, given["refiner"] = recorded.models(model, given["refiner"])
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
            steps = recorded.stream(pipeline) if recorded else pipeline.stream(request)
            result = saved.save_each(steps, preview)
    except FlaggedError as error:
        report("Error", error.template)
        flagged = list(error.seeds)
    except BaseException:
        if 0 < len(saved.paths) < request.count:
            messages().print(_how_to_go_on(steps.request, saved.seeds))
        raise
    else:
        flagged = result.flagged_seeds
        if recorded:
            recorded.warn_of_lost_embeddings(result)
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


@flags.with_flags(flags.shared_flags(["provider", "threads", "kernels"]))
def upscale(
    image: Annotated[Path, Argument(help="The image to enlarge.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", help="An upscaler's name, folder or hub id. Default: the newest."),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", help="An image file, or a folder. Default: a new PNG beside IMAGE."
        ),
    ] = None,
    **given: Any,
) -> None:
    """Enlarge an image with an exported upscaler, such as Real-ESRGAN."""
    from ortdiffusion.cli.images import output_file
    from ortdiffusion.runtime import upscaling
    from ortdiffusion.runtime.results import write_new_png

    output = output or f"{image.parent}/"
    file, started = output_file(output, 1, [image]), time.monotonic()
    upscaler = _newest_upscaler() if model is None else model
    with progress_bar(title="Upscaling") as show:
        given["image_format"] = file.suffix[1:].lower() if file else "png"
        result = upscaling.upscale(image, upscaler, on_progress=show, **given)
        if file:
            result.save(file)
        else:
            # Cut, so that the name stays within what a disk allows.
            stem = image.stem.encode(errors="ignore")[:200].decode(errors="ignore")
            stem += f"-x{result.scale}"
            file = write_new_png(result.to_bytes(), Path(output), stem)
    width, height = result.image.size
    messages().print(f"Done in {time.monotonic() - started:.1f} s, at {width} x {height}.")
    print(file)


class BatchCommand(flags.GroupedCommand):
    """A command whose `--ray` may stand without an address."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--ray" in args:
            after = args.index("--ray") + 1
            following = "".join(args[after : after + 1])
            is_address = following in ("auto", "local") or following.rpartition(":")[2].isdigit()
            if not (is_address or "://" in following):
                args = [*args[:after], "local", *args[after:]]
        return super().parse_args(ctx, args)


@flags.with_flags(flags.shared_flags())
def batch(
    file: Annotated[Path, Argument(help="Prompts, in a .txt, .csv, .tsv, .jsonl or .xlsx file.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the results.")],
    model: flags.Model = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The file's encoding, such as cp1251. Default: detected."),
    ] = None,
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="The workbook's sheet, if several have prompts.")
    ] = None,
    prompt_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column or key that holds the prompts. Default: prompt."),
    ] = None,
    ray: Annotated[
        str | None, _ray(metavar="[ADDRESS]", help="A cluster's HOST:PORT. Alone, it starts one.")
    ] = None,
    workers: Annotated[
        int | None, _ray(help="How many pipelines. Default: one for each GPU, or for 8 cores.")
    ] = None,
    **given: Any,
) -> None:
    """Generate the images for a file of prompts. Run it again to resume.

    The options that `generate` has too are the defaults for the rows.
    """
    from ortdiffusion.batch import run_batch

    defaults, options = flags.request_options(given), flags.pipeline_options(model, given)
    options |= {"encoding": encoding, "sheet": sheet, "prompt_column": prompt_column}
    options |= {"ray": ray, "workers": workers}
    with progress_bar(log_seconds=60) as show:
        summary = run_batch(file, output, defaults=defaults, progress=show, **options)
    failed = len(summary.failures)
    messages().print(f"{summary.drawn} drawn, {summary.skipped} already done, {failed} failed.")
    if withheld := sum(map(len, summary.flagged.values())):
        messages().print(f"Images flagged and withheld: {withheld}.")
    print(output / "index.html")
    if failed or withheld:
        raise Exit(1 if failed else FLAGGED_STATUS)


def _how_to_go_on(request: "Request", saved_seeds: list[int]) -> str:
    seed = (saved_seeds[-1] + 1) % 2**64
    left = request.count - (seed - (request.seed or 0)) % 2**64
    kept = f"Saved {len(saved_seeds)} of {request.count} images."
    return f"{kept} For the rest, give --seed {seed} --count {left}." if left else kept


def _newest_upscaler() -> Path:
    from ortdiffusion.runtime.library import models_folder, newest_export

    if not (newest := newest_export("upscaler")):
        raise ModelError(
            f"There is no upscaler in {models_folder()}. Download one, such as Real-ESRGAN's "
            "RealESRGAN_x4plus.pth, and run `ortdiffusion export RealESRGAN_x4plus.pth`."
        )
    messages().print(f"Model: {newest.name} (the newest upscaler)")
    return newest
