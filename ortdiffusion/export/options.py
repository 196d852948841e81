"""The export's options, in one table: the keywords of `export_model`, and the command's flags.

`--help` reads it, so it imports nothing heavy. job.py checks the options against one another.
"""

# ruff: noqa: RUF009 (each call gives a dataclass field)

import os
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ortdiffusion.errors import InputError, about, check_choice, check_whole
from ortdiffusion.messages import option
from ortdiffusion.options import MAX_SIDE

if TYPE_CHECKING:
    from ortdiffusion.request import LoraChoices
    from ortdiffusion.runtime.engine.providers import Provider

PathLike: TypeAlias = str | os.PathLike[str]

WIDE_QDQ_OPSET = 21  # the first whose QuantizeLinear has 16 bits
# How a message ends, by the option that another needs.
_NEEDS = {
    "static": f"{option('static', True)}. Without it, an export takes every size.",
    "only": f"{option('only')}. It writes one graph, so name its network.",
    "save_calibration": f"{option('save_calibration')}. Add it, with a folder for the inputs.",
}


def _row(group: str, help: str, default: Any = None, **details: Any) -> Any:
    """Return an option's field. It may have `choices`, `limits`, a `metavar`, and `needs`."""
    return field(default=default, metadata={"group": group, "help": help, **details})


_main = partial(_row, "Options")
_source = partial(_row, "Source")
_check = partial(_row, "Validation")
_graph = partial(_row, "Graphs, mostly for other compilers")
_shape = partial(_row, "Static shapes")
_size = partial(_shape, needs="static")
_file = partial(_row, "Files for other tools", metavar="PATH")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of one export, each within its own range."""

    precision: str = _main(
        "auto, fp32, fp16, bf16 or int8; for all but SD and SDXL also int4.", "auto"
    )
    force: bool = _main(
        f"Replace an existing export, or with {option('only')} one of its networks.", False
    )

    vae: PathLike | None = _source("Another VAE: a hub id, a folder or a file.")
    checkpoint: PathLike | None = _source("Fine-tuned denoiser weights: a local or hub file.")
    lora: "LoraChoices | None" = _source("A LoRA to bake in. Repeatable.", metavar="FILE[:SCALE]")
    base: PathLike | None = _source(
        "For a UNet's ControlNet: an export to measure it with. Default: the newest that fits.",
        metavar="MODEL",
    )
    config: PathLike | None = _source("For a checkpoint file: the model whose configs it takes.")
    image_encoder: PathLike | None = _source("An IP-Adapter's encoder: a hub id, folder or file.")
    prediction_type: str | None = _source(
        "epsilon or v, in place of what the model states.", choices=("epsilon", "v")
    )
    ignore_unexpected: bool = _source("Leave out tensors that no layer takes.", False)
    safety_checker: bool = _source("Export Stable Diffusion's safety checker too.", False)
    revision: str | None = _source("A branch, tag or commit on the hub.")
    offline: bool = _source("Use only what has been downloaded before.", False)

    validate: str = _check(
        "How much to check: quick, full or none.", "quick", choices=("quick", "full", "none")
    )
    provider: str = _check("The provider to validate on.", "auto")
    keep_failed: bool = _check("Keep an export that fails validation.", False)

    target: str = _graph("ort, cuda (NVIDIA only) or portable (standard operators).", "ort")
    only: str | None = _graph("Export just one network, such as unet, transformer or vae_decoder.")
    activations: int | None = _graph("For portable int8: 8 or 16 bits. Default: 8, if enough.")
    token_scaling: bool = _graph("For Z-Image in fp16: scale tokens, so none overflows.", True)
    cfg: str = _graph(
        "Where guidance happens: host (outside the graph), split or if.",
        "host",
        choices=("host", "split", "if"),
    )
    # From 21, ONNX Runtime's CPU and DirectML providers lose kernels that these graphs use.
    opset: int = _graph("The version of ONNX's operators, from 14 to 23.", 20, limits=(14, 23))
    io_dtype: str = _graph(
        "fp32, or native for fp16 inputs and outputs.", "fp32", choices=("fp32", "native")
    )
    scalar_timestep: bool = _graph("Take the timestep as a scalar.", False)
    hidden_states: bool = _graph("Give CLIP the outputs that clip skip reads.", True)
    slim: bool = _graph("Simplify the graphs with onnxslim.", True)
    external_data: bool = _graph("Keep the weights in a file beside the graph.", True)

    static: bool = _shape("Give every dimension a fixed size.", False)
    width: int | None = _size("The width in pixels.", limits=(1, MAX_SIDE))
    height: int | None = _size("The height in pixels.", limits=(1, MAX_SIDE))
    latent_width: int | None = _size("The width in latents.", limits=(1, MAX_SIDE // 8))
    latent_height: int | None = _size("The height in latents.", limits=(1, MAX_SIDE // 8))
    batch: int | None = _size("The batch size. Default: 1.", limits=(1, 64))
    sequence_length: int | None = _size(
        "The prompt's tokens. Default: the model's usual number.", limits=(1, 4096)
    )
    frames: int | None = _size("For Z-Image: how many frames. Default: 1.", limits=(1, 256))
    patch_size: int | None = _shape("For Z-Image: a patch's side.", limits=(1, 64))
    f_patch_size: int | None = _shape("For Z-Image: a patch's depth in frames.", limits=(1, 64))
    prompt_length: bool = _size("For Z-Image: take the prompt's length as an input.", True)

    save_onnx: PathLike | None = _file(
        f"With {option('only')}: write just this .onnx file and its weights.", needs="only"
    )
    save_calibration: PathLike | None = _file("A folder to save every step's inputs in.")
    calibration_prompts: PathLike | None = _file(
        "A text file of prompts for that, one to a line.", needs="save_calibration"
    )
    save_parameters: PathLike | None = _file("An .npz file to save the weights in.")

    def __post_init__(self) -> None:
        for row in fields(self):
            name, value, details = row.name, getattr(self, row.name), row.metadata
            if value is row.default:
                continue
            with about(name):
                if "choices" in details:
                    check_choice(option(name), value, details["choices"])
                if "limits" in details:
                    check_whole(option(name), value, *details["limits"])
                if (needed := details.get("needs")) and not getattr(self, needed):
                    given = option(name, False if value is False else None)
                    raise InputError(f"{given} needs {_NEEDS[needed]}")

    @property
    def loras(self) -> tuple[tuple[str, float], ...]:
        from ortdiffusion.request import lora_choices

        with about("lora"):
            return lora_choices(self.lora or ())

    @property
    def activation_bits(self) -> list[int]:
        """The widths that a QDQ graph's activations may have, in the order to try them."""
        possible = (8, 16) if self.opset >= ExportOptions.opset else (8,)
        return [bits for bits in possible if self.activations in (None, bits)]

    def provider_among(self, providers: list[str], chosen: "Provider") -> "Provider":
        """Return the provider that runs the new graphs: `chosen` if it can, or else the CPU."""
        from ortdiffusion.runtime.engine.providers import PROVIDERS

        if chosen.name in providers or (self.validate == "none" and not self.save_calibration):
            return chosen
        if self.provider == "auto" and "cpu" in providers:
            return PROVIDERS["cpu"]
        raise InputError(
            f"This export runs on {', '.join(providers)}, so it can't be run on {chosen.name}. "
            f"Choose one with {option('provider')}, or write it with {option('validate', 'none')}.",
            field="provider",
        )
