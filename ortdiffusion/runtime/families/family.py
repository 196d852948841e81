"""What a family declares. `generation.denoiser` does the rest, in the same way for all."""

from collections.abc import Callable
from dataclasses import dataclass

from ortdiffusion.runtime.arrays import Array, Size, Tensors
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.request.request import Request


@dataclass(frozen=True)
class Conditions:
    """How a denoiser's graph is called throughout one pass."""

    # The inputs that never change: the prompt's, and under guidance the negative prompt's.
    rows: list[Tensors]
    # The other inputs, from the scaled latents and the timestep.
    inputs: Callable[[Array, float], Tensors]
    # The model's prediction, in the layout of the latents, from the graph's outputs.
    prediction: Callable[[Tensors], Array]
    may_batch: bool = False  # whether one call can take both rows, if their shapes are equal


@dataclass(frozen=True)
class Family:
    name: str  # as in the manifest
    # Returns one prompt's embeddings, under the names that `Pipeline.encode` gives them.
    encode: Callable[[Model, str, Request], Tensors]
    # Takes the embeddings of each row, and a request with its defaults filled in.
    conditions: Callable[[Model, list[Tensors], Request, Size], Conditions]
    neutral_guidance: int = 1  # 0 or 1: the scale that gives the prompt's own prediction
    has_prompt_syntax: bool = False  # whether brackets mean what they do in the web UI
    ays_sigmas: tuple[float, ...] = ()  # its Align Your Steps schedule, for ten steps
