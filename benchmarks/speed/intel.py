"""Stable Diffusion on OpenVINO itself, converted from torch, and quantised by NNCF for int8."""

from pathlib import Path
from typing import Any

from benchmarks.speed import graphs
from benchmarks.speed.job import Draw, Job

_QUANTISED = ("unet", "vae")


def convert(job: Job) -> None:
    import openvino
    import torch

    is_sdxl = job.family == "sdxl"
    if (_path(job, "unet", "int8") if is_sdxl else _path(job, job.decoder, "fp32")).exists():
        return
    for name, (module, example) in graphs.networks(job).items():
        if not _path(job, name, "fp32").exists():
            with torch.no_grad():
                model = openvino.convert_model(module, example_input=example)
            if name in _QUANTISED:
                _save(_quantised(model, example), _path(job, name, "int8"))
            if not is_sdxl:
                _save(model, _path(job, name, "fp32"))


def _quantised(model: Any, example: tuple[Any, ...]) -> Any:
    """Return every layer in int8, with no step that would buy accuracy with time."""
    import nncf

    # Ranges don't change the speed, so they come from one small input.
    small = [each[:1, :, :16, :16] if each.ndim == 4 else each[:1] for each in example]
    unsmoothed = nncf.AdvancedSmoothQuantParameters(matmul=-1)
    return nncf.quantize(
        model.clone(),
        nncf.Dataset([[each.numpy() for each in small]]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=1,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            disable_bias_correction=True, smooth_quant_alphas=unsmoothed
        ),
    )


def _save(model: Any, path: Path) -> None:
    import openvino

    openvino.save_model(model, path, compress_to_fp16=False)


def open_graphs(precision: str, job: Job) -> Draw:
    """With fixed shapes and a cache. Except in fp32, floats are bf16 where the CPU has it."""
    import openvino

    core, latents = openvino.Core(), [4, job.side // 8, job.side // 8]
    config = {"CACHE_DIR": str(job.work / "openvino" / "cache")}
    if precision == "fp32":
        config["INFERENCE_PRECISION_HINT"] = "f32"

    def load(name: str) -> graphs.Run:
        is_int8 = precision == "int8" and name in _QUANTISED
        model = core.read_model(_path(job, name, "int8" if is_int8 else "fp32"))
        shapes = {
            "text_encoder": [[job.rows, 77]],
            "unet": [[job.rows, *latents], [1], [job.rows, 77, -1]],
        }
        if job.family == "sdxl":
            shapes["unet"][2:] = [list(values.shape) for values in graphs.sdxl_conditions(job)]
        model.reshape(dict(enumerate(shapes.get(name, [[1, *latents]]))))
        compiled = core.compile_model(model, "CPU", config)
        return lambda inputs: compiled(inputs)[0]

    return graphs.drawing(job, load)


def _path(job: Job, name: str, precision: str) -> Path:
    return job.work / "openvino" / f"{name}-{precision}.xml"
