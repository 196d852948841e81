"""The networks, and the pieces of them, that several families or add-ons share."""

from dataclasses import dataclass, replace

from ortdiffusion.onnxgraph.builder import Dimensions


@dataclass(frozen=True)
class Sizes:
    """A graph's free dimensions: numbers when static, names when dynamic."""

    batch: int | str = "batch"
    sequence: int | str = "sequence"
    latent_height: int | str = "latent_height"
    latent_width: int | str = "latent_width"
    frames: int | str = "frames"
    timestep: Dimensions | None = None  # None for [batch]
    prompt_length: bool = False  # whether an input says how much of `sequence` is the prompt
    is_static: bool = False  # a dynamic graph's example has numbers too

    def timesteps(self) -> Dimensions:
        return [self.batch] if self.timestep is None else self.timestep

    def latents(self, channels: int) -> Dimensions:
        return [self.batch, channels, self.latent_height, self.latent_width]

    def tokens(self, side: int) -> int | str:
        """Return the number of tokens, if each stands for a square of latents with this side."""
        if isinstance(self.latent_height, int) and isinstance(self.latent_width, int):
            return (self.latent_height // side) * (self.latent_width // side)
        return "tokens"

    def halved(self, times: int) -> "Sizes":
        """Return the sizes after so many downsamplers, which round an odd side up."""
        height, width = (
            -(-side // 2**times) if isinstance(side, int) else f"{side}_{times}".removesuffix("_0")
            for side in (self.latent_height, self.latent_width)
        )
        return replace(self, latent_height=height, latent_width=width)

    def pixels(self, channels: int, downscale: int) -> Dimensions:
        sides = (self.latent_height, self.latent_width)
        return [
            self.batch,
            channels,
            *(s * downscale if isinstance(s, int) else s.removeprefix("latent_") for s in sides),
        ]
