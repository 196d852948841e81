"""Z-Image and Z-Image-Turbo."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import diffusers
import torch

from ortdiffusion.export.models.family import Family
from ortdiffusion.export.models.z_image.transformer import ZTransformer, check_caption_length
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.qwen3 import Qwen3
from ortdiffusion.export.networks.transformer import TRAINED_SIZE
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import NOTES_FILE, Component, Source
from ortdiffusion.manifest import Conditioning, Tokenization
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE

log = logging.getLogger(__name__)

_TURBO_SHIFT = 3
_COMFYUI_LAYOUT = Layout(
    title="Z-Image",
    preset="z-image-turbo",
    denoiser="transformer",
    mark="cap_embedder.1.weight",
    prefixes={"text_encoder": "text_encoders.qwen3_4b."},
    warning="Nothing in %s tells Z-Image-Turbo from the base model, so it gets Turbo's schedule "
    "and defaults. For the base model's, add --config z-image.",
    settings={"_class_name": ZTransformer.class_names[0]},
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


class ZImage(Family):
    name = "z-image"
    pipelines = ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")
    layouts = (_COMFYUI_LAYOUT,)
    networks: ClassVar = {"text_encoder": ZImageText, "transformer": ZTransformer}
    size = TRAINED_SIZE
    default_guidance = 5.0
    is_flow = True
    vae_scale = 0.3611
    vae_shift = 0.1159

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self._encoder = ZImageText(Component(source, "text_encoder"))
        self.text_encoders = {"text_encoder": self._encoder}
        self.denoiser = ZTransformer(Component(source, "transformer"), options)
        self.conditioning = Conditioning()
        self._pads_with_zeros = not options.prompt_length
        # Nothing else in the configs tells a distilled model.
        if source.read_json(SCHEDULER_FILE).get("shift") == _TURBO_SHIFT:
            self.default_steps, self.default_guidance = 8, 0.0
            if not source.preset and NOTES_FILE not in source.files:
                log.info("Its schedule is Turbo's, so the defaults are 8 steps and no guidance.")

    @staticmethod
    def open_alone(component: Component, part: str, options: ExportOptions) -> Network:
        return ZTransformer(component, options) if part == "transformer" else ZImageText(component)

    def make_pipeline(self, **modules: Any) -> Any:
        names = ("vae", "text_encoder", "tokenizer", "transformer")
        return diffusers.ZImagePipeline(**dict.fromkeys(names) | modules)

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        rows, rules = pipeline.tokenizer.model_max_length, self._encoder.tokenization("", None)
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
