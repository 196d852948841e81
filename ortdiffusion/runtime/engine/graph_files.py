"""A graph on disk: what its part and its file's name say, and the edits that it loads with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ortdiffusion.manifest import KERNELS_VARIANT, Part
from ortdiffusion.onnxgraph import Edit, reading
from ortdiffusion.runtime.adapters.branches import AddBranches, Branches

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.files import OnnxFile

_LARGE_WEIGHTS = 256 << 20
_EACH_STEP = {"step", "control"}
_PREPARING = ("prompt", "time")  # the stages that never see the latents


class Excerpt(Edit, Protocol):
    """An edit that cuts out some of a graph's layers, to run by themselves."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class GraphFile:
    """A graph's file, with all that decides how its session is opened."""

    path: Path
    part: Part
    digest: str  # of the graph, its weights and its branches
    has_padded_prompts: bool  # so its shapes don't change with each prompt
    branches: Branches = field(default_factory=dict)  # to add
    sizes: dict[str, int] = field(default_factory=dict)  # to fix, by their dimensions' names
    edits: tuple[Edit, ...] = ()  # that give it an add-on's inputs
    owner: Path | None = None  # the folder of the model that it serves, if it is an add-on's
    excerpt: Excerpt | None = None  # to load in place of the edited graph, and run beside it

    @cached_property
    def has_kernels(self) -> bool:
        return self.path.name.endswith(f".{KERNELS_VARIANT}.onnx")

    def all_edits(self, *for_provider: Edit) -> list[Edit]:
        edits = [*([self.excerpt] if self.excerpt else self.edits), *for_provider]
        return [*edits, AddBranches(self.branches)] if self.branches else edits

    def changed(
        self, *for_provider: Edit, finish: Callable[["OnnxFile"], None] | None = None
    ) -> bytes | None:
        """Return the graph with its edits and branches, or None if the file serves as it is.

        `finish` makes a last change.
        """
        if not ((edits := self.all_edits(*for_provider)) or finish):
            return None
        with reading(self.path, edits) as file:
            if finish:
                finish(file)
            return file.serialised()

    @cached_property
    def key(self) -> Path:
        """The path, with an excerpt's name added if there is one."""
        return self.path.with_suffix(f".{self.excerpt.name}.onnx") if self.excerpt else self.path

    @cached_property
    def name(self) -> str:
        return self.path.parent.name

    @cached_property
    def group(self) -> Path:
        """The stages of a denoiser are one group, and any other graph is its own."""
        return self.path.with_name(self.path.name.partition(".")[0])

    @cached_property
    def stage(self) -> str | None:
        return self.path.name.split(".")[1] if self.group.name == "stage" else None

    @cached_property
    def is_vae(self) -> bool:
        return self.part.role == "vae"

    @property
    def reads_prompts(self) -> bool:
        return self.part.role == "prompt" or self.stage == "prompt"

    @cached_property
    def computes_steps(self) -> bool:
        """Whether the graph works on the latents at each step, unlike a stage that prepares."""
        return self.part.role in _EACH_STEP and self.stage not in _PREPARING

    @property
    def has_convolutions(self) -> bool:
        return self.part.is_convolutional and self.stage not in _PREPARING

    @property
    def has_oblong_masks(self) -> bool:
        """Whether masked attention may have more keys than queries, as it does after a cache."""
        return self.part.has_attention_bias and "past" in self.part.interface

    @property
    def is_mapped(self) -> bool:
        """Whether the CPU uses the weights straight from the file.

        Reordering or packing large ones takes many seconds, and makes steps no faster.
        """
        is_reduced = self.part.int8_share is not None or self.part.is_packed
        is_left_in_fp32 = self.reads_prompts and is_reduced
        is_fp32 = self.part.precision == "fp32" or is_left_in_fp32
        is_tuned_fp32 = is_fp32 and self.part.target != "portable"
        return is_tuned_fp32 and self.part.weight_bytes.get("fp32", 0) >= _LARGE_WEIGHTS

    def runs_with(self, other: "GraphFile") -> bool:
        """Return whether both graphs must stay loaded under low memory, as those of a step do."""
        if self.path.parent == other.path.parent:
            return self.group == other.group
        models = {graph.owner or graph.path.parents[1] for graph in (self, other)}
        return len(models) == 1 and {self.part.role, other.part.role} <= _EACH_STEP
