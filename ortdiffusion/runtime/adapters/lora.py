"""LoRA files and their relatives, matched to a model's layers."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import InputError
from ortdiffusion.files import PEFT_CONFIG, adapter_file
from ortdiffusion.messages import option
from ortdiffusion.runtime.adapters import keys
from ortdiffusion.runtime.adapters.changes import (
    Change,
    Dense,
    Form,
    Term,
    UnpairedError,
    combined,
    fits,
    form_of,
    magnitude_gains,
    swap_halves,
)
from ortdiffusion.runtime.adapters.embeddings import Embedding, bundled_embeddings
from ortdiffusion.runtime.adapters.keys import LayerMatch, LoraTarget, Naming
from ortdiffusion.runtime.adapters.peft_config import PeftConfig
from ortdiffusion.weights import TensorFile

MAX_LORA_BYTES = 4 * 10**9
MAX_STRAY_SHARE = 0.25  # how many of a file's keys may fit no layer
_LARGEST_TABLE = 2**20  # positions, but not tokens: a table is changed whole at each run
_IN_BLOCK = re.compile(r"(?:^|_)blocks_\d")

Shapes: TypeAlias = Mapping[str, Sequence[int]]
Changes: TypeAlias = dict[str, dict[str, Change]]  # by part and layer


class Weights(Protocol):
    """A network's parameters before any adapter."""

    def layer_shapes(self) -> Shapes:
        """Return the shape of each linear layer's and convolution's weight, by layer."""

    def shapes(self) -> Shapes:
        """Return the shape of each parameter that the network reads, by name."""

    def read(self, name: str) -> Array: ...


class Lora(NamedTuple):
    """What one or more files change in a model. The warnings are templates, for `warn`."""

    changes: Changes
    embeddings: Sequence[Embedding] = ()  # those that it brings along
    warnings: Sequence[str] = ()


class Scaled(NamedTuple):
    lora: Lora
    scale: float
    text_scale: float


@dataclass
class _Group:
    """What a file holds under one layer's name."""

    owner: str
    stored: dict[str, str] = field(default_factory=dict)  # each key, with its name in `tensors`
    tensors: Tensors = field(default_factory=dict)
    match: LayerMatch | None = None
    form: Form | None = None


def read_lora(
    path: str,
    networks: Mapping[str, Weights],
    text_encoders: Collection[str],
    namings: Sequence[Naming],
    max_rank: int | None = None,
) -> Lora:
    """Return a file's changes to these networks. `max_rank` cuts a DyLoRA's factors."""
    return _Reader(path, networks, text_encoders, namings, max_rank).read()


def stack(loras: Iterable[Scaled], text_encoders: Collection[str]) -> Lora:
    """Combine scaled LoRAs into one. A scale of 0 leaves nothing, not even its embeddings."""
    pieces: dict[tuple[str, str], list[Change]] = defaultdict(list)
    embeddings: list[Embedding] = []
    warnings: dict[str, None] = {}
    for lora, scale, text_scale in loras:
        embeddings += lora.embeddings if scale or text_scale else ()
        warnings |= dict.fromkeys(lora.warnings)
        for part, layers in lora.changes.items():
            if gain := text_scale if part in text_encoders else scale:
                for layer, change in layers.items():
                    pieces[part, layer].append(change.scaled(gain))
    changes: Changes = defaultdict(dict)
    for part, layer in sorted(pieces):
        changes[part][layer] = combined(pieces[part, layer])
    return Lora(dict(changes), embeddings, list(warnings))


class _Reader:
    """Groups a file's tensors by layer, checks that they fit the model, and makes the changes."""

    def __init__(
        self,
        path: str,
        networks: Mapping[str, Weights],
        text_encoders: Collection[str],
        namings: Sequence[Naming],
        max_rank: int | None,
    ) -> None:
        self._file = TensorFile(str(adapter_file(path)), "LoRA", MAX_LORA_BYTES)
        self._name, self._config = self._file.name, PeftConfig(self._file)
        self._networks, self._encoders, self._max_rank = networks, text_encoders, max_rank
        self._layers = {part: weights.layer_shapes() for part, weights in networks.items()}
        self._parameters = {part: weights.shapes() for part, weights in networks.items()}
        self._shapes = {
            part: {**self._norms_and_tables(part), **self._layers[part]} for part in networks
        }
        self._denoiser = {
            keys.flat(name): shape
            for part in networks.keys() - text_encoders
            for name, shape in self._layers[part].items()
        }
        self._namings = namings
        self._naming = next((n for n in namings if n.recognises(self._denoiser)), None)
        self._known = keys.LayerIndex(self._shapes, text_encoders, self._naming)
        self._groups: list[_Group] = []
        self._strays: dict[str, str] = {}  # each key, with what is wrong where a name isn't enough
        self._warnings: list[str] = []

    def read(self) -> Lora:
        parsed = self._parsed_keys()
        tensors = self._file.read()
        try:
            bundled = bundled_embeddings(self._name, tensors)
        except InputError as error:
            bundled = []
            self._warnings.append(f"A LoRA's embeddings are left out. {error.template}")
        self._groups = self._by_layer(self._by_owner(parsed, tensors))
        matched = self._fitting()
        self._check_strays(len(parsed))
        changes: Changes = defaultdict(dict)
        repeated = []
        # A layer's own name comes first, and wins over a fused or an older one.
        for target, group in sorted(matched, key=lambda pair: not pair[0].is_own_name):
            for layer, change in zip(target.layers, self._changes(target, group), strict=True):
                if layer in changes[target.part]:
                    repeated.append(layer)
                changes[target.part].setdefault(layer, change)
        if repeated:
            self._warnings.append(
                f"{self._name} has {len(repeated)} of its layers under two names, such as "
                f"{repeated[0]}. Each counts once, under diffusers' name if it has that."
            )
        for part, layers in changes.items():
            changes[part] = {n: c for n, c in layers.items() if c.terms or c.bias is not None}
        return Lora({p: changes[p] for p in changes if changes[p]}, bundled, self._warnings)

    def _norms_and_tables(self, part: str) -> Shapes:
        """Return the shapes of the part's weights that are small enough to change whole."""
        return {
            name.removesuffix(".weight"): shape
            for name, shape in self._parameters[part].items()
            if name.endswith(".weight") and math.prod(shape) <= _LARGEST_TABLE
            if not name.endswith(("token_embedding.weight", "embed_tokens.weight"))
        }

    def _parsed_keys(self) -> dict[str, keys.ParsedKey | None]:
        names = [name for name in self._file.views if keys.BUNDLED not in name]
        of_families = (pair for naming in self._namings for pair in naming.unsupported.items())
        for kind, pattern in (*keys.UNSUPPORTED_KINDS.items(), *of_families):
            if any(re.search(pattern, name) for name in names):
                raise InputError(
                    f"{self._name} is {kind}, which isn't supported. {keys.USE_SUPPORTED}"
                )
        parsed = {name: keys.parse_key(name) for name in names}
        if not any(parsed.values()):
            raise InputError(
                f"{self._name} holds no LoRA. A checkpoint goes to `ortdiffusion export`, and a "
                f"textual inversion to {option('embedding')}."
            )
        has_alpha = self._config or any(key and key.tensor == "alpha" for key in parsed.values())
        if not has_alpha and self._file.path.name.startswith("adapter_model"):
            self._warnings.append(
                f"{self._name} has no {PEFT_CONFIG} beside it, which would say how strong it is. "
                "Its alpha is taken to equal its rank."
            )
        elif not has_alpha and names[0].startswith("base_model.model."):
            self._warnings.append(
                f"{self._name} is PEFT's, which keeps alpha in {PEFT_CONFIG}. Alpha is taken to "
                "equal the rank. To use that file, give the folder as PEFT saved it."
            )
        return parsed

    def _by_owner(
        self, parsed: Mapping[str, keys.ParsedKey | None], tensors: Tensors
    ) -> list[_Group]:
        groups: dict[str, _Group] = {}
        others = dict.fromkeys(name for name, key in parsed.items() if not key)
        for name, key in parsed.items():
            if key is None:
                continue
            values = tensors[name]
            for other in keys.scales_of(name) & others.keys():  # of scaled fp8
                if values.ndim and tensors[other].size in (1, len(values)):
                    values = tensors[name] * tensors[other].reshape(-1, *[1] * (values.ndim - 1))
                    del others[other]
            group = groups.setdefault(key.owner, _Group(key.owner))
            self._join(group, _Group(key.owner, {name: key.tensor}, {key.tensor: values}))
        for name in others:
            # It may change what the layer's other tensors mean.
            if any(name[:at] in groups for at, mark in enumerate(name[:400]) if mark == "."):
                raise InputError(
                    f"{self._name} has a kind of tensor that isn't supported, in {name[:200]}. "
                    + keys.USE_SUPPORTED
                )
            self._strays[name] = ""
        return list(groups.values())

    def _by_layer(self, groups: Sequence[_Group]) -> list[_Group]:
        """Find each group's layer, and join those that differ only in their wrappers."""
        wrappers = defaultdict(set)  # around each part's blocks
        for group in groups:
            group.match = match = self._locate(group)
            if match and match.is_in_block:
                wrappers[match.target.part].add(match.wrapper)
        joined: dict[object, _Group] = {}
        for group in groups:
            if (match := group.match) and len(own := wrappers[match.target.part]) == 1:
                # A name as short as `proj_out` also ends the layers that this model lacks.
                (wrapper,) = own
                if match.wrapper != wrapper and match.wrapper.startswith(wrapper):
                    group.match = match = None
            layer = (match.target.part, match.layer) if match else group.owner
            if (first := joined.setdefault(layer, group)) is not group:
                self._join(first, group)
        return list(joined.values())

    def _locate(self, group: _Group) -> LayerMatch | None:
        """Return the group's layer. If two text encoders have its name, the shape tells which."""
        matches = self._known.find(group.owner)
        if len(matches) < 2:
            return next(iter(matches), None)
        try:
            trial = replace(group, form=form_of(dict(group.tensors)))
        except UnpairedError:
            raise self._unpaired(matches[0].layer) from None
        fitting = [m for m in matches if not self._fault(m.target, trial)] or matches[:1]
        recorded = (match for match in fitting if match.target.part == self._config.encoder)
        if len(fitting := list(recorded) or fitting) > 1:
            first, second = sorted(match.target.part for match in fitting)[:2]
            raise InputError(
                f"In {self._name}, {group.owner} fits both {first} and {second}, and doesn't say "
                f"which it is for. Save it with `{first}.` or `{second}.` before such keys."
            )
        return fitting[0]

    def _join(self, group: _Group, other: _Group) -> None:
        """Add the other's tensors to the group. A copy of one that it has counts once."""
        for second, name in other.stored.items():
            values = other.tensors[name]
            held = group.tensors.setdefault(name, values)
            if held is not values and not np.array_equal(held, values):
                first = next(key for key in group.stored if group.stored[key] == name)
                raise InputError(
                    f"{self._name} has two different adapters for one layer, {first} and {second}, "
                    "and doesn't say which to use. Save the one that you want in a file of its own."
                )
        group.stored |= other.stored

    def _fitting(self) -> list[tuple[LoraTarget, _Group]]:
        matched = []
        for group in self._groups:
            match, fault = group.match, ""
            try:
                group.form = form_of(group.tensors, self._max_rank)
            except UnpairedError:
                if match:
                    raise self._unpaired(match.layer) from None
            if match and not (fault := self._fault(match.target, group)):
                matched.append((match.target, group))
                continue
            if keys.network_in(group.owner) == keys.OTHER_NETWORK:
                fault = ", which is named for another network than the denoiser or a text encoder"
            self._strays |= dict.fromkeys(group.stored, fault)
        return matched

    def _fault(self, target: LoraTarget, group: _Group) -> str:
        """Return why the tensors don't fit the layer that they name, if they don't."""
        layer, outputs = target.layers[0], sum(self._outputs(target))
        _, *inputs = self._shapes[target.part][layer]
        if group.form and not fits(group.form, [outputs, *inputs]):
            sizes = "{} x {}".format(*group.form.shape)
            return f", which is {sizes}, not {outputs} x {math.prod(inputs)}"
        for name in group.tensors.keys() & {"diff_b", "up_bias"}:
            if group.tensors[name].size != outputs:
                return f", whose bias has {group.tensors[name].size} values, not {outputs}"
            if f"{layer}.bias" not in self._parameters[target.part] and group.tensors[name].any():
                return ", which has no bias in this model"
        return ""

    def _outputs(self, target: LoraTarget) -> list[int]:
        return [self._shapes[target.part][layer][0] for layer in target.layers]

    def _check_strays(self, total: int) -> None:
        if not self._strays:
            return
        key, fault = next(iter(self._strays.items()))
        count = (
            f"{len(self._strays)} of its {total} keys match no layer, such as {key[:200]}{fault}"
        )
        if family := self._other_family():
            raise InputError(
                f"{self._name} doesn't fit this model: {count}. It seems made for {family}. "
                "Use a LoRA of the model's own family."
            )
        if len(self._strays) > total * MAX_STRAY_SHARE:
            raise InputError(
                f"{self._name} doesn't fit this model: {count}. Use it with the model that it was "
                "trained on, or get it under Kohya's or diffusers' names."
            )
        self._warnings.append(f"{self._name} is used only in part: {count}.")

    def _other_family(self) -> str | None:
        """Return the family that the file was made for, if it surely isn't the model's."""
        shapes: Shapes = {
            keys.flat(group.owner): group.form.shape if group.form else ()
            for group in self._groups
            if keys.network_in(group.owner) in (None, keys.DENOISER)
        }
        found = [naming for naming in self._namings if naming.recognises(shapes)]
        is_own, widths = self._naming in found, _prompt_widths(shapes)
        by_width = next((naming for naming in found if naming.by_prompt_width), None)
        if by_width and len(widths) == 1:
            if widths == _prompt_widths(self._denoiser):
                return None
            unknown = "another family" if is_own else by_width.title
            return by_width.by_prompt_width.get(min(widths), unknown)
        if found:
            return None if is_own else found[0].title
        # Another size of the model has the same names, but for the blocks' numbers.
        is_known = self._known.resemble(shapes)
        return "another family" if any(map(_IN_BLOCK.search, shapes)) and not is_known else None

    def _changes(self, target: LoraTarget, group: _Group) -> list[Change]:
        """Return the change of each of the target's layers."""
        tensors, part, layers = group.tensors, target.part, target.layers
        gain, term = self._gain(target, group), group.form and group.form.term
        biases = [tensors.pop("diff_b").ravel()] if "diff_b" in tensors else []
        biases += [tensors.pop("up_bias").ravel() * gain] if "up_bias" in tensors else []
        if term is None and not biases:
            raise self._unpaired(layers[0])
        bias = sum(biases[1:], biases[0]) if any(values.any() for values in biases) else None
        outputs = inputs = None
        if term is not None:
            term = term.scaled(gain)
            outputs, inputs = self._dora_gains(target, tensors, term)
            term = term.scaled(1.0 if outputs is None else outputs, inputs)
            if layers[0] not in self._layers[part]:
                term = Dense(term.dense())
        if tensors:
            raise self._unpaired(layers[0])
        is_dora = outputs is not None or inputs is not None
        if isinstance(term, Dense) and not is_dora and not term.values.any():
            term = None
        changes, ends = [], itertools.accumulate(self._outputs(target), initial=0)
        for span, layer in zip(itertools.pairwise(ends), layers, strict=True):
            rows, name = slice(*span), f"{layer}.bias"
            has_bias = outputs is not None and name in self._parameters[part]
            changes.append(
                Change(
                    terms=() if term is None else (term.rows(rows.start, rows.stop),),
                    bias=None if bias is None else bias[rows],
                    output_growth=None if outputs is None else outputs[rows] - 1,
                    input_growth=None if inputs is None else inputs - 1,
                    own_bias=self._networks[part].read(name) if has_bias else None,
                )
            )
        return [change.swapped() for change in changes] if target.is_swapped else changes

    def _gain(self, target: LoraTarget, group: _Group) -> float:
        alpha, scale = (group.tensors.pop(name, None) for name in ("alpha", "scale"))
        if any(number is not None and number.size != 1 for number in (alpha, scale)):
            raise self._unpaired(target.layers[0])
        if group.form is None or isinstance(group.form.term, Dense):
            return 1.0
        if scale is not None:
            return float(scale.item())
        if alpha is None:
            shape = self._shapes[target.part][target.layers[0]]
            networks = self._known.networks_of(target.part)
            return self._config.gain(networks, target.layers, shape, group.form.rank)
        # LyCORIS ignores the alpha of a LoKr without factors, and trainers store anything there.
        return float(alpha.item()) / group.form.rank if group.form.rank else 1.0

    def _dora_gains(
        self, target: LoraTarget, tensors: Tensors, term: Term
    ) -> tuple[Array | None, Array | None]:
        """Return a DoRA's gains for the layer's outputs, or else for its inputs."""
        name = next((name for name in ("magnitude", "dora_scale") if name in tensors), None)
        if name is None or target.layers[0] not in self._layers[target.part]:
            return None, None
        magnitudes, names = tensors.pop(name), [f"{layer}.weight" for layer in target.layers]
        outputs, inputs = sum(self._outputs(target)), self._layers[target.part][target.layers[0]][1]
        # PEFT's are always the outputs'. Elsewhere the first axis is 1 if they are the inputs'.
        on_inputs = name == "dora_scale" and magnitudes.shape[:1] != (outputs,)
        if magnitudes.size != (inputs if on_inputs else outputs):
            raise self._unpaired(target.layers[0])
        if names[0] not in self._parameters[target.part]:  # a layer that never runs
            return None, None
        first, *rest = map(self._networks[target.part].read, names)
        weight = np.concatenate([first, *rest]) if rest else first
        weight = swap_halves(weight) if target.is_swapped else weight
        gains = magnitude_gains(weight, term, magnitudes.ravel(), on_inputs)
        return (None, gains) if on_inputs else (gains, None)

    def _unpaired(self, layer: str) -> InputError:
        return InputError(
            f"In {self._name}, the factors of {layer} don't pair up. Get the file again."
        )


def _prompt_widths(shapes: Shapes) -> set[int]:
    return {shape[1] for name, shape in shapes.items() if shape and name.endswith("attn2_to_k")}
