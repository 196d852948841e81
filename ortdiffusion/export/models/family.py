"""The base classes of a family and of an add-on, through which alone shared code knows them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import diffusers
import torch
from PIL import Image

from ortdiffusion.export.models.safety_checker import SafetyChecker
from ortdiffusion.export.networks.network import DenoiserNetwork, Network
from ortdiffusion.export.networks.text_encoder import TextEncoder
from ortdiffusion.export.networks.transformer import TRAINED_SIZE
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.scheduler import SchedulerChoice, read_scheduler
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import (
    VAE_DECODER,
    VAE_ENCODER,
    AddOn,
    Conditioning,
    LatentSpace,
    Manifest,
)
from ortdiffusion.messages import option
from ortdiffusion.runtime.sampling import diffusers_configs

# Red, green, blue and white, from -1 to 1.
COLOURS = [[0.6, -0.6, -0.6], [-0.6, 0.6, -0.6], [-0.6, -0.6, 0.6], [0.6, 0.6, 0.6]]


class FamilySource(ABC):
    """A model of one family, opened from its configs. The defaults suit a flow transformer."""

    name: ClassVar[str]
    # Each `_class_name` that a model's index may have. The first generates from a prompt alone.
    pipelines: ClassVar[tuple[str, ...]]
    layouts: ClassVar[tuple[Layout, ...]]  # of its single files
    networks: ClassVar[dict[str, type[Network]]]  # its encoders and its denoiser, by part
    vae: ClassVar[dict[str, type[Vae]]] = {VAE_DECODER: VaeDecoder, VAE_ENCODER: VaeEncoder}
    clip_reads: ClassVar[dict[str, tuple[str, ...]]] = {}  # CLIP's outputs that it needs, by part
    is_flow: ClassVar[bool] = True
    token_side: ClassVar[int] = 2  # in latents, as its pipeline counts tokens for the shift
    vae_scale: ClassVar[float | None] = None  # as its VAEs' configs state it, if they do
    vae_shift: ClassVar[float] = 0.0
    example_vae: ClassVar[str | None] = None  # a published one, for messages to name
    colour_latents: ClassVar[list[list[float]]] = []  # the denoiser's, for each of `COLOURS`
    # These stand in for what a network that is exported alone doesn't state.
    downscale: ClassVar[int] = 8
    size: ClassVar[tuple[int, int]] = TRAINED_SIZE
    # The results of `encode_prompt`, as the pipeline's keywords.
    embedding_names: ClassVar[tuple[str, ...]] = ("prompt_embeds", "negative_prompt_embeds")

    default_guidance: float
    default_steps = diffusers_configs.STEPS
    text_encoders: Mapping[str, TextEncoder]
    vision_encoders: Mapping[str, Network] = MappingProxyType({})  # which only references need
    denoiser: DenoiserNetwork
    conditioning = Conditioning()
    is_refiner = False
    # For `make_pipeline`: a class in place of the first of `pipelines`, and its settings.
    pipeline: str | None = None
    pipeline_settings: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        """Open the networks, and read the defaults and the conditioning."""

    @classmethod
    def parts(cls) -> dict[str, type[Network]]:
        return {**cls.networks, **cls.vae, SafetyChecker.part: SafetyChecker}

    @classmethod
    def open_network(cls, component: Component, part: str, options: ExportOptions) -> Network:
        """Open one of `networks`, which may be all that its source holds."""
        return cls.networks[part](component)

    def open_networks(self, source: Source, options: ExportOptions) -> None:
        """Set `text_encoders` and `denoiser`, each from the folder that has its part's name."""
        networks = {
            part: self.open_network(Component(source, part), part, options)
            for part, network in self.networks.items()
            if network.role in ("prompt", "step")
        }
        self.text_encoders = {p: n for p, n in networks.items() if isinstance(n, TextEncoder)}
        (self.denoiser,) = (n for n in networks.values() if isinstance(n, DenoiserNetwork))

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        """Return the sampler and schedule, as the family's pipeline corrects its config."""
        return read_scheduler(config, self.is_flow, self.token_side)

    def latent_space(self, vae: Vae) -> LatentSpace:
        if vae.is_tiny and self.vae_scale:  # TAESD states no scale, and another VAE would need it
            return LatentSpace(vae.channels, vae.downscale, [self.vae_scale], [self.vae_shift])
        return LatentSpace.of_vae(vae.config, vae.channels, vae.downscale)

    def make_pipeline(self, **arguments: Any) -> Any:
        """Build diffusers' pipeline around some modules. Those not given are left empty."""
        pipeline = getattr(diffusers, self.pipeline or self.pipelines[0])
        keywords = inspect.signature(pipeline).parameters.values()
        empty = {keyword.name: None for keyword in keywords if keyword.default is keyword.empty}
        return pipeline(**empty | arguments, **self.pipeline_settings)

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        """Return a value for each of `embedding_names`."""
        is_guided = guidance > 1 and not self.conditioning.is_distilled
        negative = self.encode_text(pipeline, "") if is_guided else None
        return self.encode_text(pipeline, prompt), negative

    def encode_text(self, pipeline: Any, text: str) -> torch.Tensor:
        return pipeline.encode_prompt(text, device="cpu")[0]

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        """Run the pipeline from noise, and return its final latents as the runtime holds them."""
        return pipeline(**call).images

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        """Return the keywords that keep `from_pretrained` to what an export of this source has."""
        return {}

    @classmethod
    def stock_call(cls, pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        """Return the keywords that make a pipeline from `from_pretrained` match the export."""
        static = manifest.static
        return call | ({"max_sequence_length": static.sequence_length} if static else {})


class AddOnSource(ABC):
    class_names: ClassVar[tuple[str, ...]]  # each `_class_name` that its config may have

    family: str | None = None  # of the models that it suits, if not all
    networks: dict[str, Network]
    manifest_entry: AddOn
    downscale = 8  # from the pixels that its graphs take to the latents of `Sizes`
    size = (512, 512)
    # To measure it with a base: each way to make a control image from a photo, and its mode.
    hints: Sequence[tuple[Callable[[Image.Image], Image.Image], str | None]] = ()

    @abstractmethod
    def __init__(self, component: Component, options: ExportOptions) -> None: ...

    @classmethod
    @abstractmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        """Return the config that a single file's tensors imply, or None if it is of another kind.

        It may refuse a file of this kind that can't be exported.
        """


def twin_warning(model: str, twin: str, consequence: str, config: str) -> str:
    """Return `Layout.warning` for a file that is taken for `model`, and may be its twin."""
    return (
        f"Nothing in %s tells {model} from {twin}, so it {consequence}. For {twin}, add "
        f"{option('config', config)}."
    )
