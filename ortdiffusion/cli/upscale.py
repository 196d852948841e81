"""`ortdiffusion upscale`."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, progress_bar
from ortdiffusion.errors import ModelError


@flags.with_flags(flags.SHARED, only=("provider", "threads"))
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
    from ortdiffusion import upscale as enlarge
    from ortdiffusion.cli.images import output_file
    from ortdiffusion.runtime.results import write_new_png

    output = output or f"{image.parent}/"
    file, started = output_file(output, 1, [image]), time.monotonic()
    upscaler = _newest_upscaler() if model is None else model
    with progress_bar(title="Upscaling") as show:
        given["image_format"] = file.suffix[1:].lower() if file else "png"
        result = enlarge(image, upscaler, on_progress=show, **given)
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


def _newest_upscaler() -> Path:
    from ortdiffusion.runtime.library import models_folder, newest_export

    if not (newest := newest_export("upscaler")):
        raise ModelError(
            f"There is no upscaler in {models_folder()}. Download one, such as Real-ESRGAN's "
            "RealESRGAN_x4plus.pth, and run `ortdiffusion export RealESRGAN_x4plus.pth`."
        )
    messages().print(f"Model: {newest.name} (the newest upscaler)")
    return newest
