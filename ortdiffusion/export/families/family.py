"""The questions that a family answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ortdiffusion.export.networks.denoiser import Denoiser
from ortdiffusion.export.networks.text_encoder import TextEncoder
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.source import Source
from ortdiffusion.manifest import Conditioning
from ortdiffusion.runtime.sampling import diffusers_defaults


class Family(ABC):
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]
    is_flow: ClassVar[bool] = False
    vae_scale: ClassVar[float]  # what its VAEs' configs state, which tells the families apart
    vae_shift: ClassVar[float] = 0.0
    fp16_vae: ClassVar[str]  # a VAE for this family that needn't stay in fp32
    loading: ClassVar[dict[str, Any]] = {}  # keeps `from_pretrained` to what an export has
    # The results of diffusers' `encode_prompt`, as the pipeline's keywords.
    embedding_names: ClassVar[tuple[str, ...]] = ("prompt_embeds", "negative_prompt_embeds")

    default_guidance: float
    default_steps = diffusers_defaults.STEPS
    text_encoders: dict[str, TextEncoder]
    denoiser: Denoiser
    conditioning: Conditioning
    is_refiner = False

    @abstractmethod
    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None: ...

    def scheduler_config(self, stated: dict[str, Any]) -> dict[str, Any]:
        """The config as the family's pipeline corrects it."""
        return stated

    @abstractmethod
    def stock_pipeline(self, **modules: Any) -> Any:
        """diffusers' pipeline around these modules. Those not given are left empty."""

    def stock_embeddings(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        """One for each of `embedding_names`."""
        embeddings: Sequence[Any] = pipeline.encode_prompt(
            prompt=prompt, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True
        )
        return embeddings

    def stock_arguments(self, pipeline: Any, call: dict[str, Any]) -> dict[str, Any]:
        """The pipeline's keywords for drawing from noise, given the usual ones."""
        return call
