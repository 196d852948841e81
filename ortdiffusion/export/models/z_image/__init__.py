"""Z-Image and Z-Image-Turbo."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ortdiffusion.export.models.family import FamilySource, transformer_layout, twin_warning
from ortdiffusion.export.models.z_image.transformer import ZTransformer, check_caption_length
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.qwen3 import Qwen3
from ortdiffusion.export.networks.vae import KL_16_SCALE, KL_16_SHIFT
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.source import NOTES_FILE, Component, Source
from ortdiffusion.manifest import Tokenization
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_TURBO_SHIFT = 3
_LAYOUT = transformer_layout(
    ZTransformer,
    title="Z-Image",
    preset="z-image-turbo",
    mark="cap_embedder.1.weight",
    prefixes={"text_encoder": "text_encoders.qwen3_4b."},
    warning=twin_warning(
        "Z-Image-Turbo", "the base model", "gets Turbo's schedule and defaults", config="z-image"
    ),
)


class ZImageText(Qwen3):
    """The state before the last layer. Padding is cut off afterwards, so it needs no mask."""

    thinks = True

    @property
    def taps(self) -> tuple[int, ...]:
        return (len(self.skeleton.layers) - 1,)

    def check_sequence_length(self, length: int) -> None:
        check_caption_length(length, self.config.max_position_embeddings)

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        padded = super().tokenization(folder, static_length)
        return dataclasses.replace(padded, padded=bool(static_length))


class ZImage(FamilySource):
    name = "z-image"
    pipelines = ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")
    layouts = (_LAYOUT,)
    networks: ClassVar = {"text_encoder": ZImageText, "transformer": ZTransformer}
    default_guidance = 5.0
    vae_scale, vae_shift = KL_16_SCALE, KL_16_SHIFT

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self.open_networks(source, options)
        self._pads_with_zeros = not options.prompt_length
        # Nothing else in the configs tells a distilled model.
        if source.read_json(SCHEDULER_FILE).get("shift") == _TURBO_SHIFT:
            self.default_steps, self.default_guidance = 8, 0.0
            if not source.preset and NOTES_FILE not in source.files:
                log.info("Its schedule is Turbo's, so the defaults are 8 steps and no guidance.")

    @classmethod
    def open_network(cls, component: Component, part: str, options: ExportOptions) -> Network:
        return ZTransformer(component, options) if part == "transformer" else ZImageText(component)

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        rows = pipeline.tokenizer.model_max_length
        rules = self.text_encoders["text_encoder"].tokenization("", None)
        tokens = pipeline.tokenizer(rules.prefix + prompt + rules.suffix).input_ids
        embeddings: Sequence[Any] = pipeline.encode_prompt(
            prompt,
            device="cpu",
            do_classifier_free_guidance=guidance > 0,
            max_sequence_length=min(len(tokens), rows),  # padding changes nothing but the time
        )
        if not self._pads_with_zeros:
            return embeddings
        return [
            [torch.nn.functional.pad(each, (0, 0, 0, rows - len(each))) for each in captions]
            for captions in embeddings
        ]
