"""`ortdiffusion batch`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import FLAGGED_STATUS, messages, progress_bar

_ray = partial(Option, rich_help_panel="Running on Ray")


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


@flags.with_flags(flags.SHARED)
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
    """Draw a file of prompts. Run it again to resume.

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
