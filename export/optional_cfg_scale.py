"""Your own torch module, whose `cfg_scale` may be None, as one ONNX graph.

The module is traced with and without `cfg_scale`, and the two graphs are merged under an If. A run
that leaves that input out takes the unguided branch. Put your module and its inputs in `main`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch

from ortdiffusion.export import merge_graphs

Inputs = dict[str, torch.Tensor]
Axes = dict[str, dict[int, str]]

OUTPUT = "out_sample"


class Denoiser(torch.nn.Module):  # type: ignore[misc]
    """A small example of such a module."""

    def __init__(self) -> None:
        super().__init__()
        self.prompt = torch.nn.Linear(64, 32)
        self.first = torch.nn.Conv2d(4, 32, 3, padding=1)
        self.last = torch.nn.Conv2d(32, 4, 3, padding=1)

    def forward(
        self, sample: torch.Tensor, prompt: torch.Tensor, cfg_scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        if cfg_scale is None:
            return self.predict(sample, prompt)
        prompts = torch.cat([prompt, torch.zeros_like(prompt)])
        positive, negative = self.predict(torch.cat([sample, sample]), prompts).chunk(2)
        return negative + cfg_scale * (positive - negative)

    def predict(self, sample: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        return self.last(torch.tanh(self.first(sample) + self.prompt(prompt)[:, :, None, None]))


class Positional(torch.nn.Module):  # type: ignore[misc]
    """Takes a module's keyword arguments by position, which is how the tracer names inputs."""

    def __init__(self, module: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values: torch.Tensor) -> torch.Tensor:
        return self.module(**{"cfg_scale": None} | dict(zip(self.names, values, strict=True)))


def trace(module: torch.nn.Module, inputs: Inputs, axes: Axes, path: Path) -> Path:
    path.parent.mkdir()  # a graph over 2 GB keeps its weights in files beside it
    torch.onnx.export(
        Positional(module, list(inputs)).eval(),
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=[OUTPUT],
        dynamic_axes={name: axes[name] for name in (*inputs, OUTPUT) if name in axes},
        opset_version=17,
        dynamo=False,  # the newer exporter needs onnxscript
    )
    return path


def check(module: torch.nn.Module, inputs: Inputs, path: Path, scales: list[float | None]) -> None:
    """Raise unless the graph gives the module's output at each scale."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for scale in scales:
        value = None if scale is None else torch.full_like(inputs["cfg_scale"], scale)
        given = inputs | {"cfg_scale": value}
        with torch.no_grad():
            expected = module(**given).numpy()
        feeds = {each.name: np.asarray(given[each.name]) for each in session.get_inputs()}
        (actual,) = session.run(None, feeds)
        if not np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected):
            raise ValueError(
                f"The graph differs from the module when cfg_scale is {scale}. Tracing freezes "
                "Python's branches and numbers: test only `cfg_scale is None`, and keep the tensor."
            )


def export_module(module: torch.nn.Module, inputs: Inputs, axes: Axes, output: str) -> Path:
    """Write the merged graph of a module that is on the CPU, in fp32, and returns one tensor.

    `inputs` are examples of its arguments, with `cfg_scale`. The module is left in eval mode.
    """
    if Path(output).exists():
        raise FileExistsError(f"{output} exists. Delete it and its .data file, or name another.")
    unguided = {name: value for name, value in inputs.items() if name != "cfg_scale"}
    with TemporaryDirectory() as work:
        guided = trace(module, inputs, axes, Path(work, "guided", "model.onnx"))
        check(module, inputs, guided, [0, 1, 7.5])
        plain = trace(module, unguided, axes, Path(work, "plain", "model.onnx"))
        check(module, inputs, plain, [None])
        return merge_graphs(guided, plain, output, if_given="cfg_scale")


def main(output: str = "models/optional-cfg/model.onnx") -> None:
    module = Denoiser()
    inputs = {
        "sample": torch.randn(1, 4, 16, 16),
        "prompt": torch.randn(1, 64),
        "cfg_scale": torch.tensor(7.5),
    }
    latents = {0: "batch", 2: "height", 3: "width"}
    axes = {"sample": latents, "prompt": {0: "batch"}, OUTPUT: latents}
    print(export_module(module, inputs, axes, output))


if __name__ == "__main__":
    main(*sys.argv[1:])
