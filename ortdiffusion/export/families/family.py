"""The questions that a family answers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.unet import UNet
from ortdiffusion.export.sources import Source
from ortdiffusion.manifest import Conditioning


class Family(ABC):
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]
    default_guidance: ClassVar[float]
    vae_scale: ClassVar[float]  # what its VAEs' configs state, which tells the families apart
    fp16_vae: ClassVar[str]  # a VAE for this family that isn't marked force_upcast
    # The results of diffusers' `encode_prompt`, as the pipeline's keywords.
    embedding_names: ClassVar[tuple[str, ...]]

    text_encoders: dict[str, ClipText]
    unet: UNet
    conditioning: Conditioning
    is_refiner = False

    @abstractmethod
    def __init__(self, source: Source, index: dict[str, Any]) -> None: ...

    def scheduler_config(self, stated: dict[str, Any]) -> dict[str, Any]:
        """The config as the family's pipeline corrects it."""
        return stated

    @abstractmethod
    def stock_pipeline(self, **modules: Any) -> Any:
        """diffusers' pipeline around these modules. Those not given are left empty."""

    def stock_arguments(self, pipeline: Any, call: dict[str, Any]) -> dict[str, Any]:
        """The pipeline's keywords for drawing from noise, given the usual ones."""
        return call
