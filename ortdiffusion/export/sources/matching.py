"""A checkpoint's tensors as a network's parameters, with every one of them accounted for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import methodcaller
from typing import NamedTuple

from ortdiffusion.errors import ModelError
from ortdiffusion.export.sources.checkpoint import (
    Checkpoint,
    StoredTensor,
    check_is_float,
    check_scales_known,
)
from ortdiffusion.messages import option, warn
from ortdiffusion.runtime.adapters.keys import Naming
from ortdiffusion.weights.formats import Shape

# What training and the web UIs keep beside any network: averages for further training, the
# schedule's tables, which the scheduler's config gives too, and the marks that single files have.
TRAINING_STATE = (
    r"^(model_ema|embedding_manager|model_sampling)\."
    r"|^(betas|logvar|lvlb_weights|sigmas|log_sigmas|denoiser\.sigmas|v_pred|ztsnr)$"
    r"|^(\w*alphas_cumprod\w*|posterior_\w+)$"
)
_EXAMPLES = 3
# What training wrappers and whole checkpoints put before a parameter's name, in any order.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|model|unet|control_model|transformer|diffusion_model|first_stage_model|vae)\.)+"
)


class Alias(NamedTuple):
    """A key under which a file may hold a parameter."""

    key: str
    # Takes the parameter out of the stored tensor, or returns None if the shape rules that out.
    convert: Callable[[StoredTensor], StoredTensor | None] | None = None


@dataclass(frozen=True)
class Parameters:
    """A network's parameters, and every name that files give them."""

    shapes: Mapping[str, Shape]
    library_names: Callable[[str], list[str]]  # those that `from_pretrained` reads too
    other_names: Callable[[str], list[Alias]]  # in the original code, ComfyUI or llama.cpp
    unused: Sequence[str]  # patterns for what published files hold beside them
    naming: Naming | None = None  # whose spellings are other names too

    def aliases(self, name: str) -> list[Alias]:
        """Return all of a parameter's names in other programs' files."""
        return [*self.other_names(name), *self._spelled[name]]

    @cached_property
    def _spelled(self) -> dict[str, list[Alias]]:
        shapes, aliases = self.shapes, defaultdict(list)
        weights = {n.removesuffix(".weight"): shapes[n] for n in shapes if n.endswith(".weight")}
        for other, layers, is_swapped in self.naming.spellings(weights) if self.naming else ():
            outputs = [weights[layer][0] for layer in layers]
            for index, layer in enumerate(layers):
                part = methodcaller("part", outputs, index) if layers[1:] else None
                convert = StoredTensor.swapped if is_swapped else part
                aliases[f"{layer}.weight"].append(Alias(f"{other}.weight", convert))
                aliases[f"{layer}.bias"].append(Alias(f"{other}.bias", convert))
                if len(weights[layer]) == 1:  # a norm, whose weight has either name
                    aliases[f"{layer}.weight"].append(Alias(f"{other}.scale", convert))
        return aliases


@dataclass
class Match:
    """The tensors of a checkpoint that a network takes, and those that are left over."""

    checkpoint: Checkpoint
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by parameter
    unexpected: list[str] = field(default_factory=list)
    has_other_names: bool = False
    is_converted: bool = False  # whether `from_pretrained` couldn't read it as it is

    @property
    def alterations(self) -> list[str]:
        label = self.checkpoint.label
        changes = [f"converted from {label}"] if self.is_converted else []
        if kinds := {t.quantisation for t in self.tensors.values() if t.quantisation}:
            changes.append(f"dequantised from {' and '.join(sorted(kinds))}")
        if self.unexpected:
            changes.append(describe_left_out(label, self.unexpected))
        return changes

    def missing(self, needed: Collection[str]) -> list[str]:
        return [name for name in needed if name not in self.tensors]

    def check_all_used(self, remedy: str, ignore: bool) -> None:
        check_none_left(self.checkpoint.label, self.unexpected, remedy, ignore)


def match_tensors(checkpoint: Checkpoint, parameters: Parameters, remedy: str) -> Match:
    """Return each parameter's tensor. One with another shape is an error, with this `remedy`."""
    matches = (_match(inner, parameters, remedy) for inner in checkpoint.unwrappings())
    found = next((match for match in matches if match.tensors), None)
    return found or _match(checkpoint, parameters, remedy)


def check_none_left(label: str, unexpected: Sequence[str], remedy: str, ignore: bool) -> None:
    if unexpected and not ignore:
        raise ModelError(
            f"{label} has unexpected tensors, which no layer takes: {list_some(unexpected)}. "
            f"{remedy} If you know that they are leftovers, add "
            f"{option('ignore_unexpected', True)}."
        )
    if unexpected:
        warn(f"{describe_left_out(label, unexpected)}.", "ignore_unexpected")


def describe_left_out(label: str, unexpected: Sequence[str]) -> str:
    return f"{label} is read without its unexpected {list_some(unexpected)}"


def list_some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return ", ".join(names[:_EXAMPLES]) + more


def replaced(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name


def fused_alias(name: str, layers: Sequence[str], fused: str) -> Alias:
    """Return a name's alias in a file that joins some equal `layers` into one, named `fused`."""
    for index, layer in enumerate(layers):
        if layer in name:
            return Alias(name.replace(layer, fused), methodcaller("share", len(layers), index))
    return Alias(name)


def _match(checkpoint: Checkpoint, parameters: Parameters, remedy: str) -> Match:
    match, by_name = Match(checkpoint), dict[str, list[StoredTensor]]()
    for key, stored in checkpoint.tensors.items():
        by_name.setdefault(_WRAPPERS.sub("", key), []).append(stored)
    used = set()
    for name, shape in parameters.shapes.items():
        own = parameters.library_names(name)
        aliases = dict.fromkeys([*map(Alias, own), *parameters.aliases(name)])
        for alias in aliases:
            for stored in by_name.get(alias.key, ()):
                check_is_float(checkpoint.label, stored)
                is_transposed = alias.convert is StoredTensor.transposed
                rows = stored.with_rows(shape[:1] if is_transposed else shape[1:])
                tensor = _fitted(alias.convert(rows) if alias.convert else rows, shape)
                if tensor is None:
                    raise ModelError(
                        f"In {checkpoint.label}, {stored.key} has the shape {list(stored.shape)}, "
                        f"and the model's {name} has {list(shape)}. {remedy}"
                    )
                first = match.tensors.setdefault(name, tensor)
                # Merged checkpoints may hold one tensor under two names.
                if first is tensor or first.read().equal(tensor.read()):
                    used.add(stored.key)
                if first is tensor:
                    match.has_other_names |= alias.key not in own
                    match.is_converted |= stored.key not in own or stored.shape != shape
    unused = "|".join([TRAINING_STATE, *parameters.unused])
    match.unexpected = [
        stored.key
        for name, tensors in by_name.items()
        for stored in tensors
        if stored.key not in used and not re.search(unused, name)
    ]
    check_scales_known(checkpoint.label, match.tensors.values(), match.unexpected)
    return match


def _fitted(stored: StoredTensor | None, shape: Shape) -> StoredTensor | None:
    if stored is None or stored.shape == shape:
        return stored
    # A 1 x 1 convolution is a linear layer, and GGUF drops leading axes of one.
    own, wanted = ([side for side in sides if side != 1] for sides in (stored.shape, shape))
    return stored.reshaped(shape) if own == wanted else None
