"""The flags that several commands have in common, and the groups that `--help` shows them in."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option
from typer.core import TyperCommand

from ortdiffusion import aliases
from ortdiffusion.cli.display import messages
from ortdiffusion.errors import flag_text


class Flag(NamedTuple):
    kind: Any
    help: str
    default: Any = None
    metavar: str | None = None


# By their group in the help. Each is a key of `aliases.OPTIONS`, or a keyword of `Pipeline`.
SHARED = {
    "Image": {
        "negative": Flag(str, "What the image shouldn't show. It needs guidance."),
        "seed": Flag(int, "Which noise to start from. The same seed repeats an image. -1: any."),
        "width": Flag(int, "In pixels: a multiple of 8 (Z-Image and FLUX: 16, Qwen-Image: 32)."),
        "height": Flag(int, "In pixels, like the width."),
        "size": Flag(str, "The width and the height at once.", metavar="WxH"),
        "count": Flag(int, "How many images to draw, each with the next seed. Default: 1."),
        "batch_count": Flag(int, "How many times --count images to draw, as in the web UI."),
    },
    "Sampling": {
        "steps": Flag(int, "How many denoising steps to take."),
        "guidance": Flag(
            float,
            "How closely to follow the prompt. Off at 1 (Z-Image: at 0). Models that were "
            "distilled to need none, such as FLUX.2-klein, ignore it.",
        ),
        "guidance_end": Flag(float, "The share of the steps that are guided, from 0 to 1."),
        "guidance_rescale": Flag(
            float, "How far to undo the contrast that guidance adds, from 0 to 1. Try 0.7."
        ),
        "sampler": Flag(
            str,
            f"{', '.join(aliases.SAMPLERS)}; or another program's name, such as 'DPM++ 2M Karras'.",
        ),
        "schedule": Flag(str, f"{', '.join(aliases.SCHEDULES)}."),
        "scheduler": Flag(str, "A sampler or a schedule, since other programs use it for both."),
        "rng": Flag(str, "Whose noise a seed gives: cpu (diffusers', default) or cuda (web UI)."),
        "fast": Flag(
            bool, "Compute only some steps, and forecast the rest. This changes the image."
        ),
    },
    "Prompt and adapters": {
        "weighting": Flag(bool, "Whether brackets weigh words, as in (dog:1.3). Default: yes."),
        "clip_skip": Flag(int, "Which CLIP layer to read, from the end, as in the web UI."),
        "lora": Flag(list[str], "A LoRA to apply. Repeatable.", metavar="FILE[:SCALE]"),
        "embedding": Flag(list[str], "A textual inversion to load. Repeatable.", metavar="FILE"),
    },
    "Image to image": {
        "image": Flag(Path, "An image to start from."),
        "mask": Flag(Path, "An image that is white where --image is to be repainted."),
        "strength": Flag(float, "How much to change, up to 1. Default: 0.75, or 1 to inpaint."),
        "mask_blur": Flag(int, "How far to soften the edge of what is repainted, in pixels."),
        "mask_padding": Flag(
            int,
            "Draw only the masked region and this many pixels around it, at the model's own size.",
        ),
        "outpaint": Flag(
            str,
            "Extend --image by these margins, in pixels, and paint them.",
            metavar="LEFT,TOP,RIGHT,BOTTOM",
        ),
        "reference": Flag(
            list[Path],
            "An image for an editing model to work from. Repeat it for several.",
            metavar="FILE",
        ),
    },
    "ControlNet and IP-Adapter": {
        "controlnet": Flag(
            list[str],
            "An exported ControlNet's name, folder or hub id. Repeatable.",
            metavar="MODEL[:SCALE]",
        ),
        "control_image": Flag(
            list[Path], "The edges, depth or pose for each ControlNet, in order.", metavar="FILE"
        ),
        "control_prep": Flag(
            list[str],
            "canny or canny:LOW:HIGH finds a photo's edges, and none (default) takes the image as "
            "it is. Give this and the next three once, or once for each ControlNet.",
            metavar="NAME",
        ),
        "control_mode": Flag(
            list[str],
            "What a union ControlNet's image shows: pose, depth, soft-edge, canny, normal, "
            "segment, tile or repaint. none stands for a ControlNet that has no modes.",
            metavar="NAME",
        ),
        "control_start": Flag(
            list[float],
            "The share of the steps before a ControlNet acts. Default: 0.",
            metavar="SHARE",
        ),
        "control_end": Flag(
            list[float], "The share of the steps after which it stops. Default: 1.", metavar="SHARE"
        ),
        "ip_adapter": Flag(
            list[str],
            "An exported IP-Adapter's name, folder or hub id. Repeatable.",
            metavar="MODEL[:SCALE]",
        ),
        "ip_image": Flag(
            list[Path],
            "The picture that each IP-Adapter takes as a prompt, in order.",
            metavar="FILE",
        ),
    },
    "Hires": {
        "hires": Flag(
            float,
            "Enlarge the image by this factor, and redraw it. Try 1.5. 0 turns it off.",
            metavar="SCALE",
        ),
        "hires_strength": Flag(
            float, "How much the second pass changes, up to 1. Default: 0.5, or 0.7 with latent."
        ),
        "hires_steps": Flag(int, "The second pass's --steps. Default: the first's."),
        "upscaler": Flag(
            str,
            "What enlarges it: lanczos (default), latent or an exported upscaler.",
            metavar="NAME",
        ),
    },
    "Refiner": {
        "refiner": Flag(str, "A second model, for the last steps."),
        "refiner_start": Flag(float, "Where the refiner takes over, from 0 to 1. Default: 0.8."),
    },
    "Hardware": {
        "provider": Flag(
            str,
            "What runs the model: auto, cpu, cuda, directml, openvino, webgpu, coreml, or another "
            "that `ortdiffusion doctor` lists. ONNX Runtime's names work too.",
            default="auto",
        ),
        "threads": Flag(int, "How many CPU threads to use. Default: one for each core."),
        "low_memory": Flag(bool, "Load one network at a time. Default: if they don't all fit."),
    },
}
PIPELINE = ("refiner", *SHARED["Hardware"])
Model = Annotated[
    str | None,
    Option("--model", "-m", help="A name, folder, hub id or 'demo'. Default: the newest export."),
]


def with_flags(
    groups: dict[str, dict[str, Flag]], only: Collection[str] | None = None, **defaults: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command these flags. They arrive in its `**given`."""

    def add(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group, flags in groups.items():
            for name in (name for name in flags if only is None or name in only):
                kind, text, default, metavar = flags[name]
                # What is off by default needs no --no- form.
                spelling = [flag_text(name)] if default is False else []
                option = Option(*spelling, help=text, metavar=metavar, rich_help_panel=group)
                parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                default, kind = defaults.get(name, default), Annotated[kind, option]
                parameters.append(parameter.replace(default=default, annotation=kind))
        command.__signature__ = inspect.Signature(parameters)
        return command

    return add


class GroupedCommand(TyperCommand):
    """A command whose plain help has groups. Typer shows those only in rich's tables."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            title = getattr(each, "rich_help_panel", None) or f"{each.param_type_name.title()}s"
            groups.setdefault(title, []).extend(filter(None, [each.get_help_record(ctx)]))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def request_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given, as fields of `Request`."""
    return aliases.own_options({n: given[n] for n in aliases.OPTIONS if given.get(n) is not None})


def own_flag(given: str) -> str:
    """Return our spelling of another program's flag, without its hyphens in front."""
    name = aliases.option_name(given)
    return name.replace("_", "-") if name else given


def pipeline_options(model: str | None, given: dict[str, Any]) -> dict[str, Any]:
    from ortdiffusion.runtime.library import embedding_folder, lora_folder

    folders = {"lora_folder": lora_folder(), "embedding_folder": embedding_folder()}
    options = {"model": _default_model() if model is None else model, **folders}
    return options | {name: given[name] for name in PIPELINE}


def _default_model() -> Path | str:
    from ortdiffusion.runtime.library import DEMO, newest_export

    newest = newest_export()
    if newest:
        messages().print(f"Model: {newest.name} (the newest export)")
    else:
        messages().print(
            "No export found, so this is the demo model, which knows only a few subjects "
            "(`ortdiffusion info demo`).\nFor Stable Diffusion 1.5, run `ortdiffusion export sd15`."
        )
    return newest or DEMO
