"""What the export needs to know about any network."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.checkpoints import Checkpoint
from ortdiffusion.export.graph import Dimensions, Graph
from ortdiffusion.export.networks.layers import Layers, Module
from ortdiffusion.export.sources import Component
from ortdiffusion.runtime.arrays import Array


@dataclass(frozen=True)
class Sizes:
    """A graph's free dimensions: numbers when static, names when dynamic."""

    batch: int | str = "batch"
    sequence: int | str = "sequence"
    latent_height: int | str = "latent_height"
    latent_width: int | str = "latent_width"
    timestep: Dimensions | None = None  # None for [batch]

    def latents(self, channels: int) -> Dimensions:
        return [self.batch, channels, self.latent_height, self.latent_width]

    def pixels(self, channels: int, downscale: int) -> Dimensions:
        sides = (self.latent_height, self.latent_width)
        return [
            self.batch,
            channels,
            *(s * downscale if isinstance(s, int) else s.removeprefix("latent_") for s in sides),
        ]


class Network(ABC):
    # Parameters under these names belong to another graph.
    foreign_prefixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, component: Component) -> None:
        self.component = component
        try:
            with torch.device("meta"):
                self.skeleton: Module = self.make_skeleton()
        except ModelError:
            raise
        except Exception as error:  # a library's constructor, given a config it can't use
            raise ModelError(
                f"Can't build {component.label} from its config.json: {first_line(error)}. "
                "Restore that file."
            ) from error

    @abstractmethod
    def make_skeleton(self) -> Module:
        """The library's module, built from the config alone."""

    @abstractmethod
    def emit(self, layers: Layers, sizes: Sizes) -> None:
        """Declare the inputs, then write the nodes and outputs."""

    @abstractmethod
    def interface(self) -> dict[str, int]:
        """See `manifest.Part.interface`."""

    @abstractmethod
    def load_stock(self) -> Module:
        """The library's module with its weights, loaded the library's way."""

    @abstractmethod
    def run_stock(self, module: Module, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The stock module's results, under the graph's names."""

    def stored_names(self, name: str) -> list[str]:
        """What a parameter may be called in a published file."""
        return [name]

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        """A plausible input, for when no real one is to hand."""
        return np.asarray(rng.standard_normal(shape), np.float32)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.component.weight_files())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(parameter.shape)
            for name, parameter in self.skeleton.named_parameters()
            if not name.startswith(self.foreign_prefixes)
        }

    def read(self, name: str) -> Array:
        return self.checkpoint.read(self._stored_name(name))

    def check_weights(self) -> None:
        for name, shape in self.shapes().items():
            stored = self.checkpoint.shapes[self._stored_name(name)]
            if stored != shape:
                raise ModelError(
                    f"In {self.component.label}, {name} has the shape {list(stored)}, but the "
                    f"config implies {list(shape)}. Use the config that came with the weights."
                )

    def build(self, name: str, opset: int, fused: bool, sizes: Sizes) -> Graph:
        graph = Graph(name, opset, fused)
        self.emit(Layers(graph, self.skeleton, self.read), sizes)
        if unused := [name for name in self.shapes() if name not in graph.weights]:
            raise self.unsupported(f"layers such as {unused[0]}")
        return graph

    def check_options(self, library_class: Any, understood: Collection[str]) -> None:
        """Refuse any other option that is set: the graph would silently lack its effect."""
        for name, parameter in inspect.signature(library_class.__init__).parameters.items():
            value = self.component.config.get(name, parameter.default)
            values = value if isinstance(value, list) else [value]
            if name not in understood and any(
                (item or None) != (parameter.default or None) for item in values
            ):
                raise self.unsupported(f"{name}={value!r}")

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.component.label} uses {feature}, which isn't supported. "
            "Use a model of the Stable Diffusion 1.x, 2.x or XL architecture."
        )

    def _stored_name(self, name: str) -> str:
        for candidate in self.stored_names(name):
            if candidate in self.checkpoint.shapes:
                return candidate
        raise ModelError(
            f"The weights of {self.component.label} lack {name}. Download the model again."
        )
