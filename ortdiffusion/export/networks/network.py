"""What the export needs to know about any network."""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import accelerate
import numpy as np
import torch
from numpy.typing import DTypeLike

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.layers.matmul import Module, Read
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.precision.fp16 import SAFE_PEAK
from ortdiffusion.export.precision.methods import FLOATS, Method
from ortdiffusion.export.sources.checkpoint import Checkpoint, check_config
from ortdiffusion.export.sources.matching import Match, Parameters, list_some, match_tensors
from ortdiffusion.export.sources.names import AliasesOf
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.single_file import FineTune
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Licence, Role
from ortdiffusion.onnxgraph.builder import Dimensions, Graph
from ortdiffusion.runtime.adapters.changes import Change
from ortdiffusion.weights.formats import usual_suffix


def load_module(
    make: Callable[[], Module], read: Read, streams: bool, kept: str | None = None
) -> Module:
    """Return the module. If it `streams`, a layer other than `kept` has weights only as it runs."""
    with accelerate.init_empty_weights(include_buffers=False):
        root = make().float().eval()
    for name, module in root.named_modules():
        # Pipelines take their device from the first parameter: the root's own, or those of `kept`.
        # A batch norm's statistics are read without a call of it.
        if not streams or name in ("", kept) or isinstance(module, torch.nn.BatchNorm2d):
            _fill(read, name, module)
        elif next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(partial(_fill, read, name))
            module.register_forward_hook(_empty)
    if streams and kept is None:  # an encoder's first layer is too large to keep
        root.on_cpu = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    return root


def _fill(read: Read, owner: str, module: Module, *call: object) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        values = torch.from_numpy(read(f"{owner}.{name}".removeprefix(".")))
        setattr(module, name, torch.nn.Parameter(values, requires_grad=False))


def _empty(module: Module, *call: object) -> None:
    module.to_empty(device="meta", recurse=False)


TorchTensors: TypeAlias = dict[str, torch.Tensor]
_ROWS_AT_A_TIME = 1 << 13
_AFTER_LAYER_NORM = re.compile(r"transformer_blocks\.\d+\.")  # which gives every token one length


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


class Network(ABC):
    # See `manifest.Part`.
    role: ClassVar[Role]
    is_convolutional: ClassVar[bool] = False
    has_attention_bias: ClassVar[bool] = False
    has_stages = False
    # The classes that a config of this network may name.
    class_names: ClassVar[tuple[str, ...]]
    # The export options that act on it, out of those that act on only some networks.
    own_options: ClassVar[tuple[str, ...]]
    # Parameters under these names belong to another graph.
    foreign_prefixes: tuple[str, ...] = ()
    # Those under these never reach a picture, so a file may lack them or hold NaN there.
    unread_prefixes: tuple[str, ...] = ()
    # Patterns for the tensors that published files hold beside its parameters.
    unused_tensors: tuple[str, ...] = ()
    # How it is written at each precision that it can have.
    methods: Mapping[str, Method] = FLOATS
    fp16_limit: ClassVar[float] = SAFE_PEAK  # for the measured peak of a value that is held in fp16
    kept_from_fp16: ClassVar[tuple[str, ...]] = ()  # how the names of such layers start
    # Whether fp32 may not fit in memory. It then defaults to int8, and its reference streams.
    is_large: ClassVar[bool] = False
    # Validation's shape for a dynamic graph, which no default shares.
    odd_sizes = Sizes(batch=3, sequence=19, latent_height=17, latent_width=11)
    # The input that holds latents, and how many a side are enough to weigh its layers for int8.
    latents_input: ClassVar[str]
    probe_side: ClassVar[int] = 16
    # If its outputs are residuals: each is judged as if it were at least this share of the largest.
    least_residual: ClassVar[float | None] = None
    # The licence that all weights of this architecture inherit, whatever their source states.
    licence: Licence | None = None

    def __init__(self, component: Component) -> None:
        self.component = component
        self.fine_tune: FineTune | None = None
        self.lora: dict[str, Change] = {}  # to merge in, by layer
        self.embeddings: dict[str, Array] = {}  # that came with it, by word
        self._known_finite: set[str] = set()
        check_config(component.label, component.config)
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
        self.config = self.skeleton.config

    @abstractmethod
    def make_skeleton(self) -> Module:
        """Build the library's module from the config alone."""

    @abstractmethod
    def emit(self, layers: Layers, sizes: Sizes) -> None:
        """Declare the inputs, then write the nodes and outputs."""

    @abstractmethod
    def interface(self) -> dict[str, int]:
        """Return `manifest.Part.interface`."""

    def load_reference(self) -> Module:
        """Return the library's module with its weights, loaded by the library where possible."""
        if self.is_large:
            return self.load_streaming()
        if self.fine_tune or self.lora or self._reading_alterations:
            return load_module(self.make_skeleton, self.read, streams=False)
        return type(self.skeleton).from_pretrained(self.component.folder, **self.loader_options())

    def load_streaming(self) -> Module:
        """Return the library's module, whose layers have their weights only while they run."""
        first_layer = next(iter(self.shapes())).rpartition(".")[0]
        kept = first_layer if self.role == "step" else None
        return load_module(self.make_skeleton, self.read, streams=True, kept=kept)

    def loader_options(self) -> dict[str, Any]:
        return {"dtype": torch.float32, **self.component.loader_options()}

    @abstractmethod
    def run_reference(self, module: Module, inputs: TorchTensors) -> TorchTensors:
        """Run the library's module, and return its results under the graph's names."""

    @property
    def takes_adapters(self) -> bool:
        return self.role in ("prompt", "step")

    @property
    def usual_tokens(self) -> int | None:
        """A prompt's length in a static graph, if this network has a say in it."""
        return None

    def check_sequence_length(self, length: int) -> None:  # noqa: B027 (most have no limit)
        """Raise unless a static graph can have this many tokens."""

    def grows_with_size(self, value: str) -> bool:
        """Return whether a value may peak higher in a larger image, as after a group norm."""
        return self.is_convolutional and not _AFTER_LAYER_NORM.search(value)

    def comparable(self, values: Array, expected: Array) -> Array:
        """Return an output scaled as validation compares it."""
        return values

    def checked_calls(self, inputs: Tensors, outputs: Tensors) -> list[tuple[Tensors, Tensors]]:
        """Return the inputs and expected outputs to validate, from one run of the reference."""
        return [(inputs, outputs)]

    def stored_names(self, name: str) -> list[str]:
        """Return the names that a parameter may have in a file that its library loads."""
        return [name]

    @abstractmethod
    def other_names(self) -> AliasesOf:
        """Return a function that gives a parameter's names in other programs' files."""

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        """Return a plausible input, for when there is no real one."""
        return np.asarray(rng.standard_normal(shape), np.float32)

    def with_outliers(self, inputs: Tensors) -> Tensors:
        """Return made-up inputs with the largest values that real ones have."""
        return inputs

    def cropped(self, inputs: TorchTensors) -> TorchTensors:
        """Return the inputs with at most `probe_side` latents a side."""
        side, name = self.probe_side, self.latents_input
        return inputs | {name: inputs[name][..., :side, :side]}

    def apply_fine_tune(self, path: Path) -> None:
        ignore = self.component.source.ignores_unexpected
        self.fine_tune = FineTune(path, self._parameters, self.shapes(), ignore)
        self.component.is_replaced = self.fine_tune.is_whole

    def alterations(self) -> list[str]:
        """Return how the weights of `load_reference` differ from the library's own loading."""
        changes = list(self.component.source.alterations.get(self.component.subfolder, []))
        if not self.component.is_replaced:
            changes += self._reading_alterations
        return changes + (self.fine_tune.alterations if self.fine_tune else [])

    def sample_size(self, scale: int) -> tuple[int, int]:
        """Return the width and height that the config states, times `scale`."""
        size = self.component.config.get("sample_size") or 512 // scale
        height, width = (size, size) if isinstance(size, int) else size
        return width * scale, height * scale

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(parameter.shape)
            for name, parameter in self.skeleton.named_parameters()
            if not name.startswith(self.foreign_prefixes)
        }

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
            values = np.zeros(self._parameters.shapes[name], dtype)
        else:
            self._check_has([name])
            values = self._read_finite(self._match, name, dtype)
        layer, _, attribute = name.rpartition(".")
        return self.lora[layer].applied(attribute, values) if layer in self.lora else values

    def check_weights(self) -> None:
        """Raise unless each parameter is in the files, and each tensor there is accounted for."""
        if not self.component.is_replaced:
            self._check_has([name for name in self.shapes() if name not in self._zeroed])
            ignore = self.component.source.ignores_unexpected
            self._match.check_all_used(self.component.config_remedy, ignore)

    def build(self, graph: Graph, sizes: Sizes, make_layers: Callable[..., Layers]) -> Graph:
        layers = make_layers(graph, self.skeleton, self.read)
        self.emit(layers, sizes)
        if unused := [name for name in self.shapes() if name not in layers.used]:
            raise self.unsupported(f"layers such as {unused[0]}")
        return graph

    def check_options(self, library_class: Any, free: str, **choices: Collection[Any]) -> None:
        """Refuse options whose effect the graph would silently lack.

        Those named in `free` may have any value, those in `choices` one of these, and all others
        only their default.
        """
        for name, parameter in inspect.signature(library_class.__init__).parameters.items():
            stated = self.component.config.get(name, parameter.default)
            allowed = choices.get(name, [parameter.default or None])
            values = stated if isinstance(stated, list) else [stated]
            if name not in free.split() and parameter.default not in (stated, tuple(values)):
                for value in values:
                    if (value or None) not in allowed:
                        raise self.unsupported(f"{name}={value!r}")

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.component.label} uses {feature}, which isn't supported. "
            f"Use a model with the architecture of {SUPPORTED}."
        )

    @cached_property
    def _parameters(self) -> Parameters:
        shapes = {name: tuple(each.shape) for name, each in self.skeleton.named_parameters()}
        return Parameters(shapes, self.stored_names, self.other_names(), self.unused_tensors)

    @cached_property
    def _match(self) -> Match:
        component = self.component
        held = component.source.weights.get(component.subfolder)
        checkpoint = held or Checkpoint.open(component.label, component.weight_files())
        return match_tensors(checkpoint, self._parameters, component.config_remedy)

    @cached_property
    def _zeroed(self) -> list[str]:
        """The parameters of each layer that is never read, and is missing or not finite."""
        zeroed = []
        for prefix in self.unread_prefixes:
            names = [name for name in self._parameters.shapes if name.startswith(prefix)]
            stored = map(self._match.tensors.get, names)
            if not all(each and each.read().isfinite().all() for each in stored):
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
                raise ModelError(f"{self.component.source.label} has no VAE. Add one with --vae.")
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
            remedy = ", or give another VAE with --vae" if self.component.subfolder == "vae" else ""
            raise ModelError(
                f"In {match.checkpoint.label}, {match.tensors[name].key} holds NaN or infinite "
                f"values, as a failed merge or training run leaves. Use another release{remedy}."
            )
        return values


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
