"""The steps of FLUX.2-klein on OpenVINO, with NNCF's int8 weights and dynamic quantisation."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed import stock
from benchmarks.speed.job import Draw, Drawing, Job

_INPUTS = ("hidden_states", "encoder_hidden_states", "timestep", "img_ids", "txt_ids")


def convert(job: Job) -> None:
    import nncf
    import openvino
    import torch

    if _path(job).exists():
        return
    stock.encode(job)
    pipeline, calls = stock.load(job, text_encoder=None), []
    transformer = pipeline.transformer

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.transformer = transformer

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.transformer(**dict(zip(_INPUTS, inputs, strict=True)), return_dict=False)[0]

    with transformer.register_forward_pre_hook(
        lambda _, p, named: calls.append(named), with_kwargs=True
    ):
        sides = {"width": job.side, "height": job.side}
        pipeline(**stock.embeddings(job), **sides, num_inference_steps=1, output_type="latent")
    example = tuple(calls[0][name] for name in _INPUTS)
    with torch.no_grad():
        model = openvino.convert_model(
            Positional(), example_input=example, input=[x.shape for x in example]
        )
    openvino.save_model(nncf.compress_weights(model), _path(job), compress_to_fp16=False)
    np.savez(_path(job).with_suffix(".npz"), *(x.numpy() for x in example))


def open_graph(group: int, job: Job) -> Draw:
    """Activations get a scale for each `group` of channels."""
    import openvino

    config = {
        "CACHE_DIR": str(_path(job).with_name("cache")),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": group,
    }
    compiled = openvino.Core().compile_model(_path(job), "CPU", config)
    with np.load(_path(job).with_suffix(".npz")) as file:
        inputs = list(file.values())

    def draw(steps: int) -> Drawing:
        drawing = Drawing()
        for _ in range(steps):
            for _ in range(job.rows):
                compiled(inputs)
            drawing.ends.append(time.perf_counter())
        return drawing

    return draw


def _path(job: Job) -> Path:
    return job.work / "openvino" / "transformer-int8.xml"
