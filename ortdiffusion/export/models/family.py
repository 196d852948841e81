"""What a family declares about itself. Shared code knows it only through this class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from ortdiffusion.export.models.safety_checker import SafetyChecker
from ortdiffusion.export.networks.network import Denoiser, Network
from ortdiffusion.export.networks.text_encoder import TextEncoder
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
from ortdiffusion.runtime.sampling import diffusers_configs

# Red, green, blue and white, from -1 to 1.
COLOURS = [[0.6, -0.6, -0.6], [-0.6, 0.6, -0.6], [-0.6, -0.6, 0.6], [0.6, 0.6, 0.6]]


class Family(ABC):
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]  # each `_class_name` that a model's index may have
    layouts: ClassVar[tuple[Layout, ...]] = ()  # of its single files
    networks: ClassVar[dict[str, type[Network]]]  # its encoders and its denoiser, by part
    vae: ClassVar[dict[str, type[Vae]]] = {VAE_DECODER: VaeDecoder, VAE_ENCODER: VaeEncoder}
    is_flow: ClassVar[bool] = False
    token_side: ClassVar[int] = 2  # in latents, as its pipeline counts tokens for the shift
    vae_scale: ClassVar[float | None] = None  # as its VAEs' configs state it, if they do
    vae_shift: ClassVar[float] = 0.0
    example_vae: ClassVar[str | None] = None  # a published one, for messages to name
    colour_latents: ClassVar[list[list[float]]] = []  # the denoiser's, for each of `COLOURS`
    # These stand in for what a network that is exported alone doesn't state.
    downscale: ClassVar[int] = 8
    size: ClassVar[tuple[int, int]] = (512, 512)
    # The keywords that keep `from_pretrained` to what an export has.
    loader_options: ClassVar[dict[str, Any]] = {}
    # The results of diffusers' `encode_prompt`, as the pipeline's keywords.
    embedding_names: ClassVar[tuple[str, ...]] = ("prompt_embeds", "negative_prompt_embeds")

    default_guidance: float
    default_steps = diffusers_configs.STEPS
    text_encoders: dict[str, TextEncoder]
    vision_encoders: Mapping[str, Network] = MappingProxyType({})  # which only references need
    denoiser: Denoiser
    conditioning: Conditioning
    is_refiner = False

    @abstractmethod
    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None: ...

    @classmethod
    def parts(cls) -> dict[str, type[Network]]:
        return {**cls.networks, **cls.vae, SafetyChecker.part: SafetyChecker}

    @staticmethod
    @abstractmethod
    def open_alone(component: Component, part: str, options: ExportOptions) -> Network:
        """Open one of `networks` from a source that holds nothing else."""

    def scheduler_config(self, stated: dict[str, Any]) -> dict[str, Any]:
        """Return the config as the family's pipeline corrects it."""
        return stated

    def read_scheduler(self, config: dict[str, Any]) -> SchedulerChoice:
        """Return the sampler and schedule. A family whose pipeline sets its own states it here."""
        return read_scheduler(config, self.is_flow, self.token_side)

    def latent_space(self, vae: Vae) -> LatentSpace:
        if vae.is_tiny and self.vae_scale:  # TAESD states no scale, and another VAE would need it
            return LatentSpace(vae.channels, vae.downscale, [self.vae_scale], [self.vae_shift])
        return LatentSpace.of_vae(vae.config, vae.channels, vae.downscale)

    @abstractmethod
    def make_pipeline(self, **modules: Any) -> Any:
        """Build diffusers' pipeline around these modules. Those not given are left empty."""

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        """Return the keywords with which `from_pretrained` loads this source."""
        return cls.loader_options

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        """Return a value for each of `embedding_names`."""
        embeddings: Sequence[Any] = pipeline.encode_prompt(
            prompt=prompt, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True
        )
        return embeddings

    @staticmethod
    def stock_call(pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        """Return the keywords with which a pipeline from `from_pretrained` draws as the export."""
        return call

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        """Run the pipeline from noise, and return its final latents as the runtime holds them."""
        return pipeline(**call).images


class AddOnSource(ABC):
    class_names: ClassVar[tuple[str, ...]]  # each `_class_name` that its config may have
    # The export options that act on it, out of those that act on only some add-ons.
    own_options: ClassVar[tuple[str, ...]] = ()

    family: str | None  # of the models that it suits
    networks: dict[str, Network]
    stated: AddOn
    downscale = 8  # from the pixels that its graphs take to the latents of `Sizes`
    size = (512, 512)

    @abstractmethod
    def __init__(self, component: Component, options: ExportOptions) -> None: ...

    @classmethod
    @abstractmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        """Return the config that a single file's tensors imply, or None if it is of another kind.

        It may refuse a file of this kind that can't be exported.
        """
