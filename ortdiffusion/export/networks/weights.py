"""Reading a network's weights: its checkpoint, then any fine-tune, then the LoRAs to bake in."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Module
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Match, Parameters, list_some, match_tensors
from ortdiffusion.export.sources.single_file import FineTune
from ortdiffusion.export.sources.source import Component
from ortdiffusion.messages import option
from ortdiffusion.runtime.adapters.changes import Change
from ortdiffusion.weights.formats import usual_suffix

_ROWS_AT_A_TIME = 1 << 13


@dataclass
class NetworkWeights:
    """The values of a skeleton's parameters. Each is read from the files when it is asked for."""

    component: Component
    skeleton: Module
    parameters: Parameters
    needed: Collection[str]  # the parameters that the graph holds
    unread_prefixes: tuple[str, ...]  # see `Network`
    check_fine_tune: Callable[[Checkpoint], None] = lambda file: None  # may refuse its file
    fine_tune: FineTune | None = None
    lora: dict[str, Change] = field(default_factory=dict)  # to merge in, by layer
    embeddings: dict[str, Array] = field(default_factory=dict)  # that came with it, by word
    _known_finite: set[str] = field(default_factory=set)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.parameters.shapes[name] for name in self.needed}

    def layer_shapes(self) -> dict[str, list[int]]:
        """Return the shapes of the weights that a LoRA may change."""
        return {
            name: list(module.weight.shape)
            for name, module in self.skeleton.named_modules()
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)
        }

    def read(self, name: str, dtype: DTypeLike = np.float32) -> Array:
        values: Array
        if self.fine_tune and name in self.fine_tune.match.tensors:
            values = self._read_finite(self.fine_tune.match, name, dtype)
        elif name in self._zeroed:
            values = np.zeros(self.parameters.shapes[name], dtype)
        else:
            self._check_has([name])
            values = self._read_finite(self._match, name, dtype)
        layer, _, attribute = name.rpartition(".")
        return self.lora[layer].applied(attribute, values) if layer in self.lora else values

    def check(self) -> None:
        """Raise unless each parameter is in the files, and each tensor there is accounted for."""
        if not self.component.is_replaced:
            self._check_has([name for name in self.needed if name not in self._zeroed])
            ignore = self.component.source.ignores_unexpected
            self._match.check_all_used(self.component.config_remedy, ignore)

    def apply_fine_tune(self, path: Path) -> None:
        ignore = self.component.source.ignores_unexpected
        self.fine_tune = FineTune(path, self.parameters, self.needed, ignore)
        self.check_fine_tune(self.fine_tune.match.checkpoint)
        self.component.is_replaced = self.fine_tune.is_whole

    @property
    def are_as_published(self) -> bool:
        """Whether the library's own loader would give these very values."""
        return not (self.fine_tune or self.lora or self._reading_alterations)

    def alterations(self) -> list[str]:
        """Return how the weights differ from the library's own loading, apart from any LoRA."""
        changes = list(self.component.source.alterations.get(self.component.subfolder, []))
        if not self.component.is_replaced:
            changes += self._reading_alterations
        return changes + (self.fine_tune.alterations if self.fine_tune else [])

    @cached_property
    def _match(self) -> Match:
        component = self.component
        held = component.source.weights.get(component.subfolder)
        checkpoint = held or Checkpoint.open(component.label, component.weight_files())
        return match_tensors(checkpoint, self.parameters, component.config_remedy)

    @cached_property
    def _zeroed(self) -> list[str]:
        """The parameters of each layer that is never read, and is missing or not finite."""
        zeroed = []
        for prefix in self.unread_prefixes:
            names = [name for name in self.parameters.shapes if name.startswith(prefix)]
            stored = map(self._match.tensors.get, names)
            if not all(tensor and tensor.read().isfinite().all() for tensor in stored):
                zeroed += names
        return zeroed

    @cached_property
    def _reading_alterations(self) -> list[str]:
        component, changes = self.component, self._match.alterations
        if not self._match.is_converted and not (
            component.is_for_library
            and all(usual_suffix(path) == path.suffix for path in component.weight_files())
        ):
            changes.insert(0, f"converted from {self._match.checkpoint.label}")
        if self._zeroed:
            changes.append(f"zeros replace NaN or gaps in the unread {list_some(self._zeroed)}")
        return changes

    def _check_has(self, names: list[str]) -> None:
        if missing := self._match.missing(names):
            if not self._match.checkpoint.tensors and self.component.subfolder == "vae":
                label = self.component.source.label
                raise ModelError(f"{label} has no VAE. Add one with {option('vae')}.", field="vae")
            raise ModelError(
                f"The weights of {self.component.label} lack {list_some(missing)}, so they aren't "
                f"of the architecture that its config describes. {self.component.config_remedy}"
            )

    def _read_finite(self, match: Match, name: str, dtype: DTypeLike) -> Array:
        stored = match.tensors[name]
        if dtype == np.float32:
            values = self._checked(match, name, stored.read())
        else:  # in pieces, since a language model's table takes gigabytes in float32
            values = np.empty(stored.shape, dtype)
            for start in range(0, len(values), _ROWS_AT_A_TIME):
                rows = slice(start, start + _ROWS_AT_A_TIME)
                values[rows] = self._checked(match, name, stored.read_rows(rows))
        self._known_finite.add(name)
        return values

    def _checked(self, match: Match, name: str, tensor: torch.Tensor) -> Array:
        values: Array = tensor.contiguous().numpy()
        if name not in self._known_finite and not all(map(math.isfinite, tensor.aminmax())):
            is_vae = self.component.subfolder == "vae"
            remedy = f", or give another VAE with {option('vae')}" if is_vae else ""
            raise ModelError(
                f"In {match.checkpoint.label}, {match.tensors[name].key} holds NaN or infinite "
                f"values, as a failed merge or training run leaves. Use another release{remedy}."
            )
        return values
