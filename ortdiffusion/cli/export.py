"""The commands that write ONNX files: `ortdiffusion export` and `merge`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_source = partial(Option, rich_help_panel="Source")
_check = partial(Option, rich_help_panel="Validation")
_graph = partial(Option, rich_help_panel="Graphs, mostly for other compilers")
_shape = partial(Option, rich_help_panel="Static shapes")
_save = partial(Option, rich_help_panel="Files for other tools")


def export(
    source: Annotated[
        str,
        Argument(
            help="sd15, sd21, sdxl, sdxl-refiner, sdxl-turbo, z-image-turbo, a diffusers "
            "folder, a checkpoint file, or the hub's id or address for either."
        ),
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: models/NAME.")] = None,
    precision: Annotated[
        str, Option(help="auto, fp32, fp16 or int8; for Z-Image also bf16 or int4.")
    ] = "auto",
    vae: Annotated[str | None, _source(help="Another VAE: hub id, folder or file.")] = None,
    checkpoint: Annotated[
        str | None, _source(help="Fine-tuned denoiser weights: a file, here or on the hub.")
    ] = None,
    lora: Annotated[
        list[str] | None, _source(metavar="FILE[:SCALE]", help="A LoRA to bake in. Repeatable.")
    ] = None,
    config: Annotated[
        str | None, _source(help="For a checkpoint file: the model whose configs it takes.")
    ] = None,
    prediction_type: Annotated[
        str | None, _source(help="epsilon or v, in place of what the model states.")
    ] = None,
    ignore_unexpected: Annotated[
        bool, _source("--ignore-unexpected", help="Leave out tensors that no layer takes.")
    ] = False,
    validate: Annotated[str, _check(help="How much to check: quick, full or none.")] = "quick",
    provider: Annotated[str, _check(help="The provider to validate on.")] = "auto",
    revision: Annotated[str | None, _source(help="A hub branch, tag or commit.")] = None,
    offline: Annotated[bool, _source("--offline", help="Use only the download cache.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an existing export.")] = False,
    keep_failed: Annotated[
        bool, _check("--keep-failed", help="Keep an export that fails validation.")
    ] = False,
    cfg: Annotated[str, _graph(help="Where guidance happens: host, split or if.")] = "host",
    only: Annotated[
        str | None,
        _graph(help="Export one part, such as unet, transformer or vae_decoder."),
    ] = None,
    target: Annotated[
        str, _graph(help="ort; cuda for NVIDIA cards alone; portable for standard operators only.")
    ] = "ort",
    opset: Annotated[int, _graph(help="The ONNX operator set, from 14 to 23.")] = 20,
    io_dtype: Annotated[str, _graph(help="fp32, or native for fp16 inputs and outputs.")] = "fp32",
    static: Annotated[bool, _shape("--static", help="Fix every dimension.")] = False,
    width: Annotated[int | None, _shape(help="Static width in pixels.")] = None,
    height: Annotated[int | None, _shape(help="Static height in pixels.")] = None,
    latent_width: Annotated[int | None, _shape(help="Static width in latents.")] = None,
    latent_height: Annotated[int | None, _shape(help="Static height in latents.")] = None,
    batch: Annotated[int | None, _shape(help="Static batch size. Default: 1.")] = None,
    sequence_length: Annotated[
        int | None, _shape(help="Static prompt length. Default: 77, or 512 for Z-Image.")
    ] = None,
    frames: Annotated[int | None, _shape(help="Z-Image: static frames. Default: 1.")] = None,
    patch_size: Annotated[int | None, _shape(help="Z-Image: a patch's side.")] = None,
    f_patch_size: Annotated[int | None, _shape(help="Z-Image: a patch's depth in frames.")] = None,
    prompt_length: Annotated[
        bool, _shape(help="Static Z-Image: an input for how many rows are the caption.")
    ] = True,
    scalar_timestep: Annotated[
        bool, _graph("--scalar-timestep", help="Take the timestep as a scalar.")
    ] = False,
    slim: Annotated[bool, _graph(help="Simplify the graphs with onnxslim.")] = True,
    external_data: Annotated[bool, _graph(help="Keep weights in a file beside the graph.")] = True,
    save_calibration: Annotated[
        Path | None, _save(help="A folder for every step's inputs.")
    ] = None,
    calibration_prompts: Annotated[
        Path | None, _save(help="A text file of prompts to calibrate on, one to a line.")
    ] = None,
    save_parameters: Annotated[Path | None, _save(help="An .npz file for the weights.")] = None,
) -> None:
    """Export a model to ONNX, and check it by drawing an image."""
    arguments = dict(locals())
    from ortdiffusion.export import export_model

    print(export_model(**arguments))


def merge(
    first: Annotated[Path, Argument(help="Runs when use_first is true.")],
    second: Annotated[Path, Argument(help="Runs when use_first is false.")],
    output: Annotated[Path, Option("--output", "-o", help="The merged .onnx file.")],
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
) -> None:
    """Join two ONNX graphs under an If. Equal weights are stored once."""
    from ortdiffusion.export import merge_graphs

    print(merge_graphs(first, second, output, force))
