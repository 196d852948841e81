"""Stable Diffusion as `torch.onnx.export` writes it, on ONNX Runtime."""

from pathlib import Path

from benchmarks.speed import graphs
from benchmarks.speed.job import Draw, Job


def export(job: Job) -> None:
    """At the benchmark's own shapes, which favours this peer."""
    import torch

    if not _path(job, job.decoder).exists():
        for name, (module, example) in graphs.networks(job).items():
            _path(job, name).parent.mkdir(exist_ok=True)
            torch.onnx.export(module, example, _path(job, name), verbose=False)


def open_graphs(job: Job) -> Draw:
    import onnxruntime

    def load(name: str) -> graphs.Run:
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(_path(job, name), providers=providers)
        names = [entry.name for entry in session.get_inputs()]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]

    return graphs.drawing(job, load)


def _path(job: Job, name: str) -> Path:
    return job.work / f"plain-{job.rows}" / f"{name}.onnx"
