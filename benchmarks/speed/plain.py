"""Stable Diffusion as `torch.onnx.export` writes it, on ONNX Runtime or OpenVINO."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.speed import stock
from benchmarks.speed.job import NEGATIVE, PROMPT, Draw, Drawing, Job
from ortdiffusion.runtime.arrays import Array
from ortdiffusion.runtime.results.images import to_image

Run: TypeAlias = Callable[[list[Array]], Any]

_PARTS = ("text_encoder", "unet", "vae")


def export(job: Job) -> None:
    """At the benchmark's own shapes, which favours these peers."""
    import torch

    folder = job.work / "plain"
    if (folder / f"{_PARTS[-1]}.onnx").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = stock.load(job)
    tokens = pipeline.tokenizer([PROMPT, NEGATIVE], padding="max_length", return_tensors="pt")
    np.save(folder / "ids.npy", tokens.input_ids.numpy())
    latents = torch.zeros(2, 4, job.side // 8, job.side // 8)
    states = torch.zeros(2, 77, pipeline.unet.config.cross_attention_dim)
    pipeline.vae.forward = pipeline.vae.decode
    examples = ((tokens.input_ids,), (latents, torch.ones(1), states), (latents[:1],))
    for part, example in zip(_PARTS, examples, strict=True):
        module = getattr(pipeline, part)
        torch.onnx.export(module, example, folder / f"{part}.onnx", verbose=False)


def open_on_onnxruntime(job: Job) -> Draw:
    import onnxruntime

    def load(path: Path) -> Run:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [entry.name for entry in session.get_inputs()]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]

    return _drawing(job, load)


def open_on_openvino(job: Job) -> Draw:
    """With its defaults, which take bf16 where the CPU has it."""
    import openvino

    def load(path: Path) -> Run:
        compiled = openvino.Core().compile_model(path, "CPU")
        return lambda inputs: compiled(inputs)[0]

    return _drawing(job, load)


def _drawing(job: Job, load: Callable[[Path], Run]) -> Draw:
    encoder, unet, decoder = (load(job.work / "plain" / f"{part}.onnx") for part in _PARTS)
    ids = np.load(job.work / "plain" / "ids.npy")

    def draw(steps: int) -> Drawing:
        """The work of Euler steps, on a made-up schedule: only the time matters."""
        states, ends = encoder([ids]), []
        x = np.random.default_rng(0).standard_normal((1, 4, *[job.side // 8] * 2), np.float32)
        for timestep in np.linspace(999, 1, steps, dtype=np.float32):
            positive, negative = unet([x.repeat(2, 0), timestep[None], states])
            x = x - (negative + job.guidance * (positive - negative)) / steps
            ends.append(time.perf_counter())
        if job.decodes:
            to_image(decoder([x]))
        return Drawing(ends)

    return draw
