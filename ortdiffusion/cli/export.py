"""The commands that write ONNX files: `ortdiffusion export` and `merge`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, report
from ortdiffusion.cli.options import Flag, with_flags

# By their group in the help. Each has the name of a keyword of `export_model`.
_FLAGS = {
    "Options": {
        "precision": Flag(
            str, "auto, fp32, fp16 or int8; for all but SD and SDXL also bf16 or int4.", "auto"
        ),
        "force": Flag(
            bool, "Replace an existing export, or with --only one of its networks.", False
        ),
    },
    "Source": {
        "vae": Flag(str, "Another VAE: a hub id, a folder or a file."),
        "checkpoint": Flag(str, "Fine-tuned denoiser weights: a file, here or on the hub."),
        "lora": Flag(list[str], "A LoRA to bake in. Repeatable.", metavar="FILE[:SCALE]"),
        "base": Flag(
            str,
            "For a UNet's ControlNet: an export to measure it with. Default: the newest that fits.",
            metavar="MODEL",
        ),
        "config": Flag(str, "For a checkpoint file: the model whose configs it takes."),
        "image_encoder": Flag(str, "For an IP-Adapter: its encoder's hub id, folder or file."),
        "prediction_type": Flag(str, "epsilon or v, in place of what the model states."),
        "ignore_unexpected": Flag(bool, "Leave out tensors that no layer takes.", False),
        "safety_checker": Flag(bool, "Export Stable Diffusion's safety checker too.", False),
        "revision": Flag(str, "A branch, tag or commit on the hub."),
        "offline": Flag(bool, "Use only what has been downloaded before.", False),
    },
    "Validation": {
        "validate": Flag(str, "How much to check: quick, full or none.", "quick"),
        "provider": Flag(str, "The provider to validate on.", "auto"),
        "keep_failed": Flag(bool, "Keep an export that fails validation.", False),
    },
    "Graphs, mostly for other compilers": {
        "target": Flag(str, "ort, cuda (NVIDIA only) or portable (standard operators).", "ort"),
        "only": Flag(str, "Export just one network, such as unet, transformer or vae_decoder."),
        "activations": Flag(int, "For portable int8: 8 or 16 bits. Default: 8, if that is enough."),
        "token_scaling": Flag(bool, "For Z-Image in fp16: scale tokens, so none overflows.", True),
        "cfg": Flag(str, "Where guidance happens: host (outside the graph), split or if.", "host"),
        "opset": Flag(int, "The version of ONNX's operators, from 14 to 23.", 20),
        "io_dtype": Flag(str, "fp32, or native for fp16 inputs and outputs.", "fp32"),
        "scalar_timestep": Flag(bool, "Take the timestep as a scalar.", False),
        "hidden_states": Flag(bool, "Give CLIP the outputs that clip skip reads.", True),
        "slim": Flag(bool, "Simplify the graphs with onnxslim.", True),
        "external_data": Flag(bool, "Keep the weights in a file beside the graph.", True),
    },
    "Static shapes": {
        "static": Flag(bool, "Give every dimension a fixed size.", False),
        "width": Flag(int, "The width in pixels."),
        "height": Flag(int, "The height in pixels."),
        "latent_width": Flag(int, "The width in latents."),
        "latent_height": Flag(int, "The height in latents."),
        "batch": Flag(int, "The batch size. Default: 1."),
        "sequence_length": Flag(int, "The prompt's tokens. Default: the model's usual number."),
        "frames": Flag(int, "For Z-Image: how many frames. Default: 1."),
        "patch_size": Flag(int, "For Z-Image: a patch's side."),
        "f_patch_size": Flag(int, "For Z-Image: a patch's depth in frames."),
        "prompt_length": Flag(bool, "For Z-Image: take the prompt's length as an input.", True),
    },
    "Files for other tools": {
        "save_onnx": Flag(Path, "With --only: write just this .onnx file and its weights."),
        "save_calibration": Flag(Path, "A folder to save every step's inputs in."),
        "calibration_prompts": Flag(Path, "A text file of prompts for that, one to a line."),
        "save_parameters": Flag(Path, "An .npz file to save the weights in."),
    },
}


@with_flags(_FLAGS)
def export(
    source: Annotated[
        str,
        Argument(
            help="A preset such as sd15, sdxl or flux2-klein (`ortdiffusion models` lists them), a "
            "diffusers folder, a checkpoint file, or the hub's id or address for either."
        ),
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: models/NAME.")] = None,
    **given: Any,
) -> None:
    """Export a model to ONNX, and check it by drawing an image."""
    from ortdiffusion.export import export_model

    print(export_model(source, output, **given))


def replace(
    model: Annotated[str, Argument(help="An export's name or folder.")],
    part: Annotated[str, Argument(help="The network to replace, such as vae_decoder.")],
    file: Annotated[Path, Argument(help="The .onnx file to take its place.")],
    max_error: Annotated[
        float | None,
        Option(help="The relative error to allow. Default: the bound of the file's precision."),
    ] = None,
    provider: Annotated[str, Option(help="The provider to check it on.")] = "auto",
) -> None:
    """Check a graph that was quantised or optimised elsewhere, and put it in an export."""
    from ortdiffusion.export import replace_graph

    print(replace_graph(model, part, file, max_error=max_error, provider=provider))


def merge(
    first: Annotated[Path, Argument(help="Runs when use_first is true.")],
    second: Annotated[Path, Argument(help="Runs when use_first is false.")],
    output: Annotated[Path, Option("--output", "-o", help="The merged .onnx file.")],
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
    if_given: Annotated[
        str | None,
        Option(
            metavar="INPUT",
            help="In place of use_first: run the graph that has this input when it is given, "
            "and the other when it is left out.",
        ),
    ] = None,
) -> None:
    """Join two ONNX graphs under an If. Equal weights are stored once."""
    from ortdiffusion.export import merge_graphs

    print(merge_graphs(first, second, output, force, if_given=if_given))


_SAMPLES = Path("samples")
_COMPARE_FLAGS = ("steps", "seed", "guidance", "width", "height", "provider")


@flags.with_flags(flags.SHARED, only=_COMPARE_FLAGS, seed=1)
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
