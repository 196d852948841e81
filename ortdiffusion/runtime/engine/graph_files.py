"""A graph on disk, and what its name and its part say about it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ortdiffusion.manifest import DENOISERS, Part

_LARGE_WEIGHTS = 256 << 20
_PREPARING = ("stage.prompt.", "stage.time.")


@dataclass(frozen=True)
class GraphFile:
    path: Path
    part: Part
    digest: str  # of the graph, its weights and its branches
    branches: dict[str, int | None] = field(default_factory=dict)  # to add, with their ranks
    sizes: dict[str, int] = field(default_factory=dict)  # to fix, by their dimensions' names

    @cached_property
    def name(self) -> str:
        return self.path.parent.name

    @cached_property
    def group(self) -> Path:
        """The stages of a denoiser are one group, and any other graph is its own."""
        return self.path.with_name(self.path.name.partition(".")[0])

    @cached_property
    def is_vae(self) -> bool:
        return self.name.startswith("vae")

    @cached_property
    def reads_prompts(self) -> bool:
        return self.name.startswith("text_encoder") or self.path.name.startswith("stage.prompt.")

    @property
    def is_mapped(self) -> bool:
        """Whether the CPU uses its weights straight from the file.

        Reordering or packing large ones takes many seconds, and makes steps no faster.
        """
        is_left_in_fp32 = self.reads_prompts and self.part.int8_share is not None
        is_fp32 = self.part.precision == "fp32" or is_left_in_fp32
        is_tuned_fp32 = is_fp32 and self.part.target != "portable"
        return is_tuned_fp32 and self.part.weight_bytes.get("fp32", 0) >= _LARGE_WEIGHTS

    @property
    def has_fp16_convolutions(self) -> bool:
        convolves = self.is_vae or (self.name == "unet" and self.is_steps_work)
        return convolves and self.part.precision == "fp16"

    @cached_property
    def is_steps_work(self) -> bool:
        return self.name in DENOISERS and not self.path.name.startswith(_PREPARING)
