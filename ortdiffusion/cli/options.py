"""The flags that `generate`, `batch` and `serve` have in common."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ortdiffusion.cli.display import messages

_SAMPLERS = (
    "pndm, ddim, euler, euler-a, heun, lms, dpmpp-2m, dpmpp-2m-sde, unipc or lcm; "
    "or the web UI's name, such as 'DPM++ 2M Karras'."
)
_PROVIDERS = (
    "auto, cpu, cuda, directml, openvino, webgpu, coreml or any other that is installed, "
    "by our name or ONNX Runtime's. `doctor` lists them."
)


Model = Annotated[
    str | None,
    Option("--model", "-m", help="A name, folder, hub id or 'demo'. Default: the newest export."),
]
Refiner = Annotated[str | None, Option(help="A second model for the last steps.")]
Provider = Annotated[str, Option(help=_PROVIDERS)]
Threads = Annotated[int | None, Option(help="CPU threads. Default: one a core.")]
LowMemory = Annotated[
    bool | None, Option(help="Hold one graph at a time. Default: when they don't all fit.")
]

Negative = Annotated[str | None, Option(help="What to steer away from.")]
Steps = Annotated[int | None, Option(help="Denoising steps.")]
Seed = Annotated[int | None, Option(help="Picks the picture. Image i has seed + i.")]
Guidance = Annotated[float | None, Option(help="Prompt strength; off at 1 or less (Z-Image: 0).")]
Side = Annotated[int | None, Option(help="Pixels: a multiple of 8 (Z-Image: 16).")]
Count = Annotated[int | None, Option(help="How many images. Default: 1.")]
Sampler = Annotated[str | None, Option(help=_SAMPLERS)]
Schedule = Annotated[str | None, Option(help="leading, linspace, trailing, karras or exponential.")]
Rng = Annotated[str | None, Option(help="cpu (default): diffusers' noise. cuda: the web UI's.")]
ClipSkip = Annotated[
    int | None, Option(help="Which of CLIP's layers to read, from the end, as in the web UI.")
]
Weighting = Annotated[
    bool | None, Option(help="Whether brackets weigh words, as in (dog:1.3). Default: they do.")
]
Picture = Annotated[Path | None, Option(help="A picture to start from.")]
Mask = Annotated[Path | None, Option(help="White where the picture is to change.")]
Strength = Annotated[
    float | None, Option(help="How much it changes, up to 1. Default: 0.75; with a mask, 1.")
]
Lora = Annotated[list[str] | None, Option(metavar="FILE[:SCALE]", help="A LoRA. Repeatable.")]
Embedding = Annotated[
    list[str] | None, Option(metavar="FILE", help="A textual inversion. Repeatable.")
]
RefinerStart = Annotated[
    float | None, Option(help="Where the refiner takes over, from 0 to 1. Default: 0.8.")
]
GuidanceEnd = Annotated[
    float | None, Option(help="The share of the steps that are guided, from 0 to 1.")
]
Fast = Annotated[
    bool | None, Option(help="Reuse work between steps. Changes the picture a little.")
]


def request_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that were given, and are fields of `Request`."""
    from ortdiffusion import Request

    names = (field.name for field in dataclasses.fields(Request))
    return {name: flags[name] for name in names if flags.get(name) is not None}


def pipeline_options(flags: dict[str, Any]) -> dict[str, Any]:
    from ortdiffusion.runtime.catalog import lora_folder

    options = {name: flags[name] for name in ("provider", "refiner", "threads", "low_memory")}
    model = _default_model() if flags["model"] is None else flags["model"]
    return {"model": model, "lora_folder": lora_folder(), **options}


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
