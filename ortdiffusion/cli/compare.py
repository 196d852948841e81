"""`ortdiffusion compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, report

_SAMPLES = Path("samples")
_FLAGS = ("steps", "seed", "guidance", "width", "height", "provider")


@flags.with_flags(flags.SHARED, only=_FLAGS, seed=1)
def compare(
    source: Annotated[str, Argument(help="A preset, a hub id or a diffusers folder.")],
    prompt: Annotated[str, Argument(help="What to draw.")] = "Draw a dog",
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
    """Draw one seed with an export and with diffusers, side by side."""
    from ortdiffusion import Request
    from ortdiffusion.export import export_model, require_libraries
    from ortdiffusion.runtime.library import is_export, locate
    from ortdiffusion.runtime.results import check_image_path, save_as_new_png, save_image

    request = Request(prompt, **flags.request_options(given), weighting=False)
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
