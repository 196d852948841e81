"""A network's torch reference: how the library's module is run, and on which example inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.layers import Module
from ortdiffusion.export.networks import Sizes

TorchTensors: TypeAlias = dict[str, torch.Tensor]
Run: TypeAlias = Callable[[Module, TorchTensors], TorchTensors]
Example: TypeAlias = Callable[[list[int], np.random.Generator], Array]  # an input of this shape
Calls: TypeAlias = list[tuple[Tensors, Tensors]]  # a graph's inputs, with the outputs to expect


def normal(shape: list[int], rng: np.random.Generator) -> Array:
    return np.asarray(rng.standard_normal(shape), np.float32)


def uniform(low: float, high: float) -> Example:
    return lambda shape, rng: np.asarray(rng.uniform(low, high, shape), np.float32)


def constant(value: np.generic) -> Example:
    return lambda shape, rng: np.full(shape, value)


def unit_pixels(shape: list[int], rng: np.random.Generator) -> Array:
    return rng.random(shape, np.float32)


def with_prompt_length(inputs: Tensors, name: str, sizes: Sizes) -> Tensors:
    """Pad the prompt `name` with zeros to a static graph's length, and add its own length."""
    rows, length, _ = inputs[name].shape
    padded = np.pad(inputs[name], [(0, 0), (0, int(sizes.sequence) - length), (0, 0)])
    return inputs | {name: padded, "prompt_length": np.full(rows, length, np.int32)}


def _corners(inputs: TorchTensors, side: int) -> TorchTensors:
    return {name: x[..., :side, :side] if x.ndim >= 4 else x for name, x in inputs.items()}


@dataclass(frozen=True)
class TorchReference:
    """The torch code that a graph is measured and validated against. It writes no nodes."""

    run: Run  # the library's module, giving its results under the graph's names
    examples: Mapping[str, Example] = field(default_factory=dict)  # by input, if it isn't `normal`
    # Gives made-up inputs the large values that real ones have, to show what may overflow.
    with_outliers: Callable[[Tensors], Tensors] = lambda inputs: inputs
    # Cuts the inputs down to so many latents a side.
    cropped: Callable[[TorchTensors, int], TorchTensors] = _corners
    # Scales an output, given the expected one, as validation compares it.
    comparable: Callable[[Array, Array], Array] = lambda values, expected: values
    # Returns the calls to validate, from the inputs and outputs of one run.
    checked_calls: Callable[[Tensors, Tensors], Calls] = lambda inputs, outputs: [(inputs, outputs)]
    loader_options: Mapping[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    streams: bool = False  # whether it is loaded as a large network's is
    prepare: Callable[[Module], object] = lambda module: None  # once it is loaded to stream

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        """Return a plausible input, for when there is no real one."""
        return self.examples.get(name, normal)(shape, rng)


@dataclass(frozen=True, kw_only=True)
class DenoiserReference(TorchReference):
    """A reference that diffusers' pipeline runs too, whose calls become the graph's."""

    # Returns the graph's inputs, from a call's positional and named arguments.
    inputs_of: Callable[[tuple[Any, ...], dict[str, Any]], Tensors]
    # Returns the graph's output, from what the module gave the pipeline and from those inputs.
    output_of: Callable[[Any, Tensors], Array] = lambda result, inputs: result[0].numpy()
    # Adds what a graph of these sizes needs besides.
    padded: Callable[[Tensors, Sizes], Tensors] = lambda inputs, sizes: inputs
