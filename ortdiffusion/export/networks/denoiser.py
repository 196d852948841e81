"""What UNets and transformers have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from ortdiffusion.export.networks.network import Network
from ortdiffusion.runtime.arrays import Tensors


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

    @abstractmethod
    def trained_size(self, downscale: int) -> tuple[int, int]:
        """Width and height, in pixels."""

    @abstractmethod
    def inputs_of(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
        """A call that the stock pipeline makes, as the graph's inputs."""

    @abstractmethod
    def why_no_guidance_inside(self) -> str | None:
        """The reason that `--cfg split` and `--cfg if` don't apply, if there is one."""
