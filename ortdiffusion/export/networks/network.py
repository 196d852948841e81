"""A network as the export writes it: a skeleton without weights, its checks and its nodes."""

import copy
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.reference import DenoiserReference, TorchReference
from ortdiffusion.export.networks.weights import NetworkWeights
from ortdiffusion.export.precision.fp16 import SAFE_PEAK
from ortdiffusion.export.precision.methods import FLOATS, Method
from ortdiffusion.export.sources.checkpoint import check_config
from ortdiffusion.export.sources.matching import Alias, Parameters
from ortdiffusion.export.sources.presets import SUPPORTED
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Licence, Role
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.runtime.adapters.keys import Naming

_AFTER_LAYER_NORM = re.compile(r"transformer_blocks\.\d+\.")  # which gives every token one length


class Network(ABC):
    """Writes one graph. Its `weights` read the files, and its `reference` runs the library."""

    # See `manifest.Part`.
    role: ClassVar[Role]
    is_convolutional: ClassVar[bool] = False
    has_attention_bias: ClassVar[bool] = False
    has_stages = False
    # The classes that a config of this network may name.
    class_names: ClassVar[tuple[str, ...]]
    # The keys of a diffusers config that may have any value, and those that may have one of a few.
    # All others must have their default, since the graph would silently lack their effect.
    free_keys: ClassVar[str] = ""
    key_choices: ClassVar[Mapping[str, Collection[Any]]] = {}
    # The export options that act on it, out of those that act on only some networks.
    own_options: ClassVar[tuple[str, ...]] = ()
    # Parameters under these names belong to another graph.
    foreign_prefixes: tuple[str, ...] = ()
    # Those under these never reach an image, so a file may lack them or hold NaN there.
    unread_prefixes: tuple[str, ...] = ()
    # Patterns for the tensors that published files hold beside its parameters.
    unused_tensors: tuple[str, ...] = ()
    naming: ClassVar[Naming | None] = None  # of its family's LoRAs, which single files share
    # How it is written at each precision that it can have.
    methods: Mapping[str, Method] = FLOATS
    fp16_limit: ClassVar[float] = SAFE_PEAK  # for the measured peak of a value that is held in fp16
    # `auto` may take packed bf16 for fp32, so a graph whose error is beyond this becomes fp32.
    bf16_bound: ClassVar[float] = 0.035
    kept_from_fp16: ClassVar[tuple[str, ...]] = ()  # how the names of such layers start
    # Whether fp32 may not fit in memory. It then defaults to int8, and its reference streams.
    is_large: ClassVar[bool] = False
    # The licence that all weights of this architecture inherit, whatever their source states.
    licence: Licence | None = None

    reference: TorchReference
    # Validation's shape for a dynamic graph, which no default shares.
    odd_sizes = Sizes(batch=3, sequence=19, latent_height=17, latent_width=11)
    # The input that holds latents, and how many a side are enough to weigh its layers for int8.
    latents_input: ClassVar[str]
    probe_side: ClassVar[int] = 16
    # If its outputs are residuals: each is judged as if it were at least this share of the largest.
    least_residual: ClassVar[float | None] = None

    def __init__(self, component: Component) -> None:
        self.component = component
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

    def make_skeleton(self) -> Module:
        """Build the library's module from the config alone."""
        return self.diffusers_skeleton(self.class_names[0])

    @abstractmethod
    def emit(self, layers: Layers, sizes: Sizes) -> None:
        """Declare the inputs, then write the nodes and outputs."""

    @abstractmethod
    def interface(self) -> dict[str, int]:
        """Return `manifest.Part.interface`."""

    def stored_names(self, name: str) -> list[str]:
        """Return the names that a parameter may have in a file that its library loads."""
        return [name]

    def other_names(self, name: str) -> list[Alias]:
        """Return a parameter's names in other programs' files, beyond those in `naming`."""
        return []

    @cached_property
    def weights(self) -> NetworkWeights:
        shapes = {name: tuple(tensor.shape) for name, tensor in self.skeleton.named_parameters()}
        parameters = Parameters(
            shapes, self.stored_names, self.other_names, self.unused_tensors, self.naming
        )
        return NetworkWeights(
            self.component, self.skeleton, parameters, self.shapes(), self.unread_prefixes
        )

    def check_weights(self) -> None:
        """Raise unless the files suit this network. This may download them."""
        self.weights.check()

    @property
    def usual_tokens(self) -> int | None:
        """A prompt's length in a static graph, if this network has a say in it."""
        return None

    def check_sequence_length(self, length: int) -> None:  # noqa: B027 (most have no limit)
        """Raise unless a static graph can have this many tokens."""

    @property
    def takes_adapters(self) -> bool:
        return self.role in ("prompt", "step")

    def grows_with_size(self, value: str) -> bool:
        """Return whether a value may peak higher in a larger image, as after a group norm."""
        return self.is_convolutional and not _AFTER_LAYER_NORM.search(value)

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

    def build(self, graph: Graph, sizes: Sizes, make_layers: Callable[..., Layers]) -> Graph:
        layers = make_layers(graph, self.skeleton, self.weights.read)
        self.emit(layers, sizes)
        if unused := [name for name in self.shapes() if name not in layers.used]:
            raise self.unsupported(f"layers such as {unused[0]}")
        return graph

    def diffusers_skeleton(self, class_name: str) -> Module:
        """Build this class of diffusers, unless `free_keys` and `key_choices` refuse the config."""
        library_class, config = getattr(diffusers, class_name), self.component.config
        for key, parameter in inspect.signature(library_class.__init__).parameters.items():
            setting = config.get(key, parameter.default)
            values = setting if isinstance(setting, list) else [setting]
            if key in self.free_keys.split() or parameter.default in (setting, tuple(values)):
                continue
            for value in values:
                if (value or None) not in self.key_choices.get(key, [parameter.default or None]):
                    raise self.unsupported(f"{key}={value!r}")
        return library_class.from_config(config)

    def transformers_config(self, config_class: Any) -> Any:
        """Return the config as this class of transformers, or refuse another model's."""
        config = copy.deepcopy(self.component.config)
        if config.get("model_type", config_class.model_type) != config_class.model_type:
            raise self.unsupported(f"the class {self.component.class_name}")
        return config_class.from_dict(config)

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.component.label} uses {feature}, which isn't supported. "
            f"Use a model with the architecture of {SUPPORTED}."
        )


class DenoiserNetwork(Network):
    role = "step"
    own_options: ClassVar[tuple[str, ...]] = ("cfg", "checkpoint", "lora", "scalar_timestep")
    reference: DenoiserReference
    patch = 1  # the latents' sides are multiples of this
    frames = 1
    # The reason that a graph can't hold both halves of a guided step, if there is one.
    why_no_guidance_inside: str | None = None

    @property
    def part(self) -> str:
        """The denoiser's name in a whole model, which is that of its folder."""
        return self.component.subfolder

    @property
    def channels(self) -> int:
        """The channels of the latents that it takes, before any are packed into patches."""
        return int(self.config.in_channels)

    def trained_size(self, downscale: int) -> tuple[int, int]:
        """Return the width and height that it was trained at, in pixels."""
        return self.sample_size(downscale)
