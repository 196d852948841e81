"""The table of options. Flags, batch columns, the HTTP APIs and the page all derive from it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.messages import option

MAX_SIDE = 8192
MAX_STEPS = 500  # beyond that, `leading` would repeat timesteps
MAX_GUIDANCE = 1000
MAX_HIRES = 8
MAX_CLIP_SKIP = 12
MAX_FILES = 64
MAX_SCALE = 100  # of a LoRA or an add-on
MAX_ADD_ONS = 8  # of one kind
NONE = "none"  # holds the place of a ControlNet that needs no mode or preparation
PREPARATIONS = ("canny", NONE)
# The modes of a union ControlNet, in its own order.
MODES = ("pose", "depth", "soft-edge", "canny", "normal", "segment", "tile", "repaint")
_SIZE = re.compile(r"\s*\(?([0-9]{1,6})\s*[x\xd7*,]\s*([0-9]{1,6})\)?\s*", re.IGNORECASE)

# What a model must have for an option to take effect. `runtime/capabilities.py` tests each.
Feature: TypeAlias = Literal[
    "any steps",
    "any size",
    "guidance",
    "negative pass",
    "refiner",
    "prompt syntax",
    "VAE encoder",
    "references",
    "LoRAs",
    "controlnet",
    "ip-adapter",
]


class Need(NamedTuple):
    """Something that an option can't act without. Any one of `options` provides it."""

    what: str
    options: tuple[str, ...]
    example: float | None = None  # a value to suggest for the first


@dataclass(frozen=True)
class Option:
    """One row of the table."""

    label: str  # on the page
    kind: type  # of one value, as it is typed on the command line
    help: str
    _: KW_ONLY
    limits: tuple[float, float] | None = None  # the lowest and the highest value
    choices: Collection[str] = ()
    aliases: tuple[str, ...] = ()  # other programs' names for it
    metavar: str | None = None
    needs: tuple[Need, ...] = ()
    feature: Feature | None = None  # besides those of the options that it needs
    is_list: bool = False  # whether it takes several values
    # If it has one value for each ControlNet, or one for all: what a blank among them stands for.
    blank: str | float | None = None
    file: str | None = None  # if it names a file or an export: what that holds
    folder: str | None = None  # where its files are found by name, in the models' folder
    add_on: str | None = None  # the kind of export that it names
    # A field of `Request`, a shorthand that `request_fields` turns into some, or a keyword of
    # `Pipeline`.
    scope: Literal["request", "shorthand", "pipeline"] = "request"


_IMAGE = Need("an image to start from", ("image",))
_MASK = Need("a part to repaint", ("mask", "outpaint"))
_HIRES = Need("a second pass", ("hires",), example=2)
_CONTROLNET = Need("a model to act on", ("controlnet",))
_IP_ADAPTER = Need("a model to act on", ("ip_adapter",))

PROMPT = Option(
    "Prompt", str, "What the image should show.", aliases=("positive", "positive_prompt")
)
# By their group in --help and on the page.
GROUPS = {
    "Image": {
        "negative": Option(
            "Negative prompt",
            str,
            "What the image shouldn't show. It needs guidance.",
            aliases=("neg", "negative_prompt", "negative_prompts", "neg_prompt"),
            feature="negative pass",
        ),
        "seed": Option(
            "Seed",
            int,
            "Which noise to start from. The same seed repeats an image. -1: any.",
            limits=(0, 2**64 - 1),
            aliases=("noise_seed",),
        ),
        "width": Option(
            "Width",
            int,
            "In pixels: a multiple of 8 (Z-Image and FLUX: 16, Qwen-Image: 32).",
            limits=(1, MAX_SIDE),
            feature="any size",
        ),
        "height": Option(
            "Height", int, "In pixels, like the width.", limits=(1, MAX_SIDE), feature="any size"
        ),
        "size": Option(
            "Size",
            str,
            "The width and the height at once.",
            aliases=("resolution",),
            metavar="WxH",
            scope="shorthand",
        ),
        "count": Option(
            "Count",
            int,
            "How many images to generate, each with the next seed. Default: 1.",
            limits=(1, 1000),
            aliases=("n", "batch_size", "num_images", "num_images_per_prompt"),
        ),
        "batch_count": Option(
            "Batch count",
            int,
            f"How many times {option('count')} images to generate, as in the web UI.",
            aliases=("n_iter",),
            scope="shorthand",
        ),
    },
    "Sampling": {
        "steps": Option(
            "Steps",
            int,
            "How many denoising steps to take.",
            limits=(1, MAX_STEPS),
            aliases=("num_inference_steps", "sampling_steps", "sample_steps"),
            feature="any steps",
        ),
        "guidance": Option(
            "Guidance",
            float,
            "How closely to follow the prompt. Off at 1 (Z-Image: at 0). Models that were "
            "distilled to need none, such as FLUX.2-klein, ignore it.",
            limits=(0, MAX_GUIDANCE),
            aliases=("cfg", "cfg_scale", "guidance_scale", "txt_cfg"),
            feature="guidance",
        ),
        "guidance_end": Option(
            "Guidance end",
            float,
            "The share of the steps that are guided, from 0 to 1.",
            limits=(0, 1),
            feature="negative pass",
        ),
        "guidance_rescale": Option(
            "Guidance rescale",
            float,
            "How far to undo the contrast that guidance adds, from 0 to 1. Try 0.7.",
            limits=(0, 1),
            aliases=("cfg_rescale", "rescale_cfg", "cfg_rescale_multiplier"),
            feature="negative pass",
        ),
        "sampler": Option(
            "Sampler",
            str,
            f"{', '.join(aliases.SAMPLERS)}; or another program's name, such as 'DPM++ 2M Karras'.",
            choices=aliases.SAMPLERS,
            aliases=("sampler_name", "sampler_index", "sampling_method", "sample_method"),
        ),
        "schedule": Option(
            "Schedule",
            str,
            f"{', '.join(aliases.SCHEDULES)}.",
            choices=aliases.SCHEDULES,
            aliases=("schedule_type",),
        ),
        "scheduler": Option(
            "Scheduler",
            str,
            "A sampler or a schedule, since other programs use it for both.",
            scope="shorthand",
        ),
        "rng": Option(
            "Noise",
            str,
            "Whose noise a seed gives: cpu (diffusers', default) or cuda (web UI).",
            choices=aliases.RNGS,
            aliases=("randn_source",),
        ),
        "fast": Option(
            "Fast", bool, "Compute only some steps, and forecast the rest. This changes the image."
        ),
    },
    "Prompt and adapters": {
        "weighting": Option(
            "Brackets set weights",
            bool,
            "Whether brackets weigh words, as in (dog:1.3). Default: yes.",
            feature="prompt syntax",
        ),
        "clip_skip": Option(
            "Clip skip",
            int,
            "Which CLIP layer to read, from the end, as in the web UI.",
            limits=(1, MAX_CLIP_SKIP),
            aliases=("CLIP_stop_at_last_layers",),
            feature="prompt syntax",
        ),
        "lora": Option(
            "LoRAs",
            str,
            "A LoRA to apply. Repeatable.",
            aliases=("loras",),
            metavar="FILE[:SCALE]",
            feature="LoRAs",
            is_list=True,
            file="LoRA",
            folder="loras",
        ),
        "embedding": Option(
            "Embeddings",
            str,
            "A textual inversion to load. Repeatable.",
            aliases=("embeddings",),
            metavar="FILE",
            feature="prompt syntax",
            is_list=True,
            file="embedding",
            folder="embeddings",
        ),
    },
    "Image to image": {
        "image": Option(
            "Start image",
            Path,
            "An image to start from.",
            aliases=("init_image", "init_img"),
            feature="VAE encoder",
            file="image",
        ),
        "mask": Option(
            "Mask",
            Path,
            f"An image that is white where {option('image')} is to be repainted.",
            aliases=("mask_image",),
            needs=(_IMAGE,),
            file="image",
        ),
        "strength": Option(
            "Strength",
            float,
            "How much to change, up to 1. Default: 0.75, or 1 to inpaint.",
            limits=(0, 1),
            aliases=("denoise", "denoising_strength"),
            needs=(_IMAGE,),
        ),
        "mask_blur": Option(
            "Mask blur",
            int,
            "How far to soften the edge of what is repainted, in pixels.",
            limits=(0, 256),
            needs=(_IMAGE, _MASK),
        ),
        "mask_padding": Option(
            "Mask padding",
            int,
            "Generate only the masked region and this many pixels around it, at the model's size.",
            limits=(0, MAX_SIDE),
            aliases=("padding_mask_crop", "masked_area_padding"),
            needs=(_IMAGE, _MASK),
        ),
        "outpaint": Option(
            "Outpaint",
            str,
            f"Extend {option('image')} by these margins, in pixels, and paint them.",
            metavar="LEFT,TOP,RIGHT,BOTTOM",
            needs=(_IMAGE,),
        ),
        "reference": Option(
            "Reference",
            Path,
            "An image for an editing model to work from. Repeat it for several.",
            aliases=("references", "ref_image", "reference_image", "reference_images"),
            metavar="FILE",
            feature="references",
            is_list=True,
            file="image",
        ),
    },
    "ControlNet and IP-Adapter": {
        "controlnet": Option(
            "ControlNet",
            str,
            "An exported ControlNet's name, folder or hub id. Repeatable.",
            aliases=("controlnets", "controlnet_model", "control_net_name"),
            metavar="MODEL[:SCALE]",
            feature="controlnet",
            is_list=True,
            file="ControlNet",
            add_on="controlnet",
        ),
        "control_image": Option(
            "Control image",
            Path,
            "The edges, depth or pose for each ControlNet, in order.",
            aliases=("control_images", "controlnet_image"),
            metavar="FILE",
            needs=(_CONTROLNET,),
            is_list=True,
            file="image",
        ),
        "control_prep": Option(
            "Preparation",
            str,
            "canny or canny:LOW:HIGH finds a photo's edges, and none (default) takes the image as "
            "it is. Give this and the next three once, or once for each ControlNet.",
            aliases=("control_preprocessor", "controlnet_preprocessor", "controlnet_module"),
            metavar="NAME",
            needs=(_CONTROLNET,),
            is_list=True,
            blank=NONE,
        ),
        "control_mode": Option(
            "Mode",
            str,
            f"What a union ControlNet's image shows: {', '.join(MODES)}. none stands for a "
            "ControlNet that has no modes.",
            choices=(*MODES, NONE),
            aliases=("controlnet_mode", "union_control_type"),
            metavar="NAME",
            needs=(_CONTROLNET,),
            is_list=True,
            blank=NONE,
        ),
        "control_start": Option(
            "Starts at",
            float,
            "The share of the steps before a ControlNet acts. Default: 0.",
            limits=(0, 1),
            aliases=("control_guidance_start", "controlnet_start"),
            metavar="SHARE",
            needs=(_CONTROLNET,),
            is_list=True,
            blank=0,
        ),
        "control_end": Option(
            "Ends at",
            float,
            "The share of the steps after which it stops. Default: 1.",
            limits=(0, 1),
            aliases=("control_guidance_end", "controlnet_end"),
            metavar="SHARE",
            needs=(_CONTROLNET,),
            is_list=True,
            blank=1,
        ),
        "ip_adapter": Option(
            "IP-Adapter",
            str,
            "An exported IP-Adapter's name, folder or hub id. Repeatable.",
            aliases=("ip_adapters", "ip_adapter_model"),
            metavar="MODEL[:SCALE]",
            feature="ip-adapter",
            is_list=True,
            file="IP-Adapter",
            add_on="ip-adapter",
        ),
        "ip_image": Option(
            "IP-Adapter image",
            Path,
            "The image that each IP-Adapter takes as a prompt, in order.",
            aliases=("ip_images", "ip_adapter_image"),
            metavar="FILE",
            needs=(_IP_ADAPTER,),
            is_list=True,
            file="image",
        ),
    },
    # The web UI's hr_scale and the like are no aliases: its API sends them while they are off.
    "Hires": {
        "hires": Option(
            "Hires scale",
            float,
            "Enlarge the image by this factor, and refine it. Try 1.5. 0 turns it off.",
            limits=(0, MAX_HIRES),
            aliases=("hires_scale", "hires_upscale"),
            metavar="SCALE",
            feature="any size",
        ),
        "hires_strength": Option(
            "Hires strength",
            float,
            "How much the second pass changes, up to 1. Default: 0.5, or 0.7 with latent.",
            limits=(0, 1),
            aliases=("hires_denoising_strength", "hires_denoise"),
            needs=(_HIRES,),
        ),
        "hires_steps": Option(
            "Hires steps",
            int,
            "The second pass's steps. Default: the first's.",
            limits=(1, MAX_STEPS),
            needs=(_HIRES,),
            feature="any steps",
        ),
        "upscaler": Option(
            "Hires upscaler",
            str,
            "What enlarges it: lanczos (default), latent or an exported upscaler.",
            aliases=("hires_upscaler",),
            metavar="NAME",
            needs=(_HIRES,),
            file="upscaler",
            add_on="upscaler",
        ),
    },
    "Refiner": {
        "refiner": Option("Refiner", str, "A second model, for the last steps.", scope="pipeline"),
        "refiner_start": Option(
            "Refiner start",
            float,
            "Where the refiner takes over, from 0 to 1. Default: 0.8.",
            limits=(0, 1),
            aliases=("refiner_switch_at",),
            feature="refiner",
        ),
    },
    "Hardware": {
        "provider": Option(
            "Provider",
            str,
            "What runs the model: auto, cpu, cuda, directml, openvino, webgpu, coreml, or another "
            "that `ortdiffusion doctor` lists. ONNX Runtime's names work too.",
            scope="pipeline",
        ),
        "threads": Option(
            "Threads",
            int,
            "How many CPU threads to use. Default: one for each core.",
            scope="pipeline",
        ),
        "low_memory": Option(
            "Low memory",
            bool,
            "Load one network at a time. Default: if they don't all fit.",
            scope="pipeline",
        ),
        "kernels": Option(
            "Kernels",
            bool,
            "Run bf16, int8 and int4 on ortdiffusion's own CPU kernels, where they are faster.",
            scope="pipeline",
        ),
    },
}
OPTIONS = {"prompt": PROMPT} | {name: row for rows in GROUPS.values() for name, row in rows.items()}
FIELDS = {name: row for name, row in OPTIONS.items() if row.scope == "request"}
FILE_FIELDS = {name: row for name, row in FIELDS.items() if row.file}
ADD_ON_FIELDS = {name: row.add_on for name, row in FIELDS.items() if row.add_on}
PIPELINE_OPTIONS = [name for name, row in OPTIONS.items() if row.scope == "pipeline"]
_BY_ALIAS = aliases.index({n: row.aliases for n, row in OPTIONS.items() if row.scope != "pipeline"})


def option_name(given: str) -> str | None:
    """Return our name for a request's field or shorthand, or None if it is unknown."""
    return _BY_ALIAS.get(aliases.folded_name(given))


def request_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as fields of `Request`. Unknown names stay, for the caller to judge.

    Values must already have their types. Two names for one option must agree.
    """
    fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}

    def put(name: str, value: Any, spelling: str) -> None:
        if fields.get(name) is None:
            fields[name], spellings[name] = value, spelling
        elif value is not None and value != fields[name]:
            raise InputError(
                f"{spellings[name][:40]!r} and {spelling[:40]!r} both set the {name}, and they "
                "differ. Leave out one of them.",
                field=name,
            )

    for spelling, value in given.items():
        put(option_name(spelling) or spelling, value, spelling)
    if (size := fields.pop("size", None)) is not None:
        for name, side in zip(("width", "height"), _sides(size), strict=True):
            put(name, side, spellings["size"])
    if (value := fields.pop("scheduler", None)) is not None:
        # It is a sampler in diffusers and InvokeAI, and a schedule elsewhere. DDIM can be either.
        is_sampler = aliases.sampler_and_schedule(str(value))[0] in aliases.SAMPLERS
        is_schedule = aliases.schedule_name(str(value)) in aliases.SCHEDULES
        if is_schedule and fields.get("sampler") is not None:
            is_sampler = False
        put("sampler" if is_sampler else "schedule", value, "scheduler")
    if (batches := fields.pop("batch_count", None)) is not None:
        count = 1 if fields.get("count") is None else fields["count"]
        if not all(isinstance(number, int) and number > 0 for number in (batches, count)):
            raise InputError(
                "The batch count and size must be whole numbers, from 1 up.", field="count"
            )
        fields["count"] = batches * count
    return fields


def check_needs(fields: Mapping[str, Any]) -> None:
    """Raise if one of a request's fields is given without another that it needs."""
    given = {name for name, value in fields.items() if value not in (None, ())}
    for name, row in FIELDS.items():
        unmet = [need for need in row.needs if given.isdisjoint(need.options)]
        if name in given and unmet:
            remedies = (
                " or ".join(option(other, need.example) for other in need.options) for need in unmet
            )
            raise InputError(
                f"{option(name)} needs {unmet[0].what}. Add {', and '.join(remedies)}.", field=name
            )


def _sides(size: Any) -> tuple[int, int]:
    if not (sides := _SIZE.fullmatch(str(size).strip("[]"))):
        raise InputError(
            f"Can't read the size {str(size)[:40]!r}. Write it as in 512x768.", field="size"
        )
    return int(sides[1]), int(sides[2])
