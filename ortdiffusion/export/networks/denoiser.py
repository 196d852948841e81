"""What UNets and transformers have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.networks.network import Network, Sizes


class Denoiser(Network):
    role = "step"
    own_options: ClassVar[tuple[str, ...]] = ("cfg", "checkpoint", "lora", "scalar_timestep")
    part: ClassVar[str]
    patch = 1  # the latents' sides are multiples of this
    frames = 1

    @property
    def channels(self) -> int:
        """The channels of the latents that it takes, before any are packed into patches."""
        return int(self.config.in_channels)

    def trained_size(self, downscale: int) -> tuple[int, int]:
        """Return the width and height that it was trained at, in pixels."""
        return self.sample_size(downscale)

    @abstractmethod
    def inputs_of(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
        """Return the graph's inputs for a call that diffusers' pipeline makes."""

    def output_of(self, result: Any, inputs: Tensors) -> Array:
        """Return the graph's output for that call, from what the module gave the pipeline."""
        output: Array = result[0].numpy()
        return output

    def padded(self, inputs: Tensors, sizes: Sizes) -> Tensors:
        """Return a call's inputs with what a graph of these sizes needs besides."""
        return inputs

    @abstractmethod
    def why_no_guidance_inside(self) -> str | None:
        """Return the reason that `--cfg split` and `--cfg if` don't apply, if there is one."""
