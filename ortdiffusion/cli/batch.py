"""`ortdiffusion batch`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, progress_bar


class BatchCommand(TyperCommand):
    """Lets `--ray` stand without an address."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--ray" in args:
            after = args.index("--ray") + 1
            following = "".join(args[after : after + 1])
            is_address = following in ("auto", "local") or following.rpartition(":")[2].isdigit()
            if not (is_address or "://" in following):
                args = [*args[:after], "local", *args[after:]]
        return super().parse_args(ctx, args)


def batch(
    file: Annotated[Path, Argument(help="Prompts, in a .txt, .csv, .tsv or .jsonl file.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the results.")],
    model: flags.Model = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The file's encoding, such as cp1251. Default: detected."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Run on Ray: a cluster's HOST:PORT, or one started here."),
    ] = None,
    workers: Annotated[
        int | None, Option(help="Pipelines on Ray. Default: one a GPU, or one for 8 cores.")
    ] = None,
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
    provider: flags.Provider = "auto",
    threads: flags.Threads = None,
    low_memory: flags.LowMemory = None,
) -> None:
    """Draw a file of prompts. Run it again to resume.

    generate's options are the defaults for the rows.
    """
    given = dict(locals())
    from ortdiffusion.batch import run_batch

    defaults, options = flags.request_options(given), flags.pipeline_options(given)
    options |= {"encoding": encoding, "ray": ray, "workers": workers}
    with progress_bar(log_seconds=60) as show:
        summary = run_batch(file, output, defaults=defaults, progress=show, **options)
    failed = len(summary.failures)
    messages().print(f"{summary.drawn} drawn, {summary.skipped} already done, {failed} failed.")
    print(output / "index.html")
    if failed:
        raise Exit(1)
