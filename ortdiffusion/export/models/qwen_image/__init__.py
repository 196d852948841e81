"""Qwen-Image 2.1 and its Turbo."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
import transformers

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.family import Family
from ortdiffusion.export.models.qwen_image.text import QwenImageText
from ortdiffusion.export.models.qwen_image.transformer import QwenImageTransformer
from ortdiffusion.export.models.qwen_image.vae import QwenImageVaeDecoder, QwenImageVaeEncoder
from ortdiffusion.export.models.qwen_image.vision import Qwen3Vision, image_settings
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.transformer import TRAINED_SIZE
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.scheduler import SchedulerChoice
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.source import INDEX_FILE, Component, Source
from ortdiffusion.manifest import (
    MAX_REFERENCES,
    VAE_DECODER,
    VAE_ENCODER,
    Conditioning,
    LatentSpace,
    Manifest,
)

_STEPS = 40
_OLDER_MARK = "txt_norm.weight"


class _QwenLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        if _OLDER_MARK in denoiser.tensors:
            raise ModelError(
                f"{denoiser.label} has the architecture of a Qwen-Image before 2.1, which isn't "
                "supported. Use Qwen-Image 2.1."
            )
        return self


_LAYOUT = _QwenLayout(
    title="Qwen-Image 2.1",
    preset="qwen-image-2.1",
    denoiser="transformer",
    mark="txt_in.text_norm.weight",
    other_marks=(_OLDER_MARK,),
    prefixes={"text_encoder": "text_encoders.qwen3vl_8b."},
    warning="Nothing in %s tells Qwen-Image 2.1 from its Turbo, so it gets the base model's "
    "schedule and defaults. For Turbo's, add --config qwen-image-2.1-turbo.",
    settings={"_class_name": QwenImageTransformer.class_names[0]},
)


class QwenImage(Family):
    name = "qwen-image"
    pipelines = ("QwenImage21Pipeline",)
    layouts = (_LAYOUT,)
    networks: ClassVar = {
        "text_encoder": QwenImageText,
        "vision_encoder": Qwen3Vision,
        "transformer": QwenImageTransformer,
    }
    vae: ClassVar = {VAE_DECODER: QwenImageVaeDecoder, VAE_ENCODER: QwenImageVaeEncoder}
    is_flow = True
    token_side = 1
    downscale = 16
    size = TRAINED_SIZE
    default_guidance = 1.0

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self._encoder = QwenImageText(Component(source, "text_encoder"))
        self.text_encoders = {"text_encoder": self._encoder}
        if not options.static:
            self.vision_encoders = {"vision_encoder": Qwen3Vision(self._encoder.component)}
        self.denoiser = QwenImageTransformer(Component(source, "transformer"))
        self.conditioning = Conditioning(references=MAX_REFERENCES)
        self._times = _fixed_times(source, index.get("sample_sigmas"))
        self.default_steps = len(self._times) if self._times else _STEPS

    @staticmethod
    def open_alone(component: Component, part: str, options: ExportOptions) -> Network:
        return QwenImage.networks[part](component)

    def read_scheduler(self, config: dict[str, Any]) -> SchedulerChoice:
        choice = super().read_scheduler(config)
        return replace(choice, training=replace(choice.training, fixed_times=self._times))

    def latent_space(self, vae: Vae) -> LatentSpace:
        means, deviations = vae.config.latents_mean, vae.config.latents_std
        if not (len(means) == len(deviations) == vae.channels and all(deviations)):
            raise ModelError(
                f"The config of {vae.component.label} needs {vae.channels} numbers in latents_mean "
                "and in latents_std, where none may be 0. Restore that file."
            )
        scale = [1 / deviation for deviation in deviations]
        return LatentSpace(vae.channels, vae.downscale, scale, list(means), has_alpha=True)

    def make_pipeline(self, **modules: Any) -> Any:
        language_model = modules.get("text_encoder")
        return diffusers.QwenImage21Pipeline(
            modules["scheduler"],
            vae=None,
            text_encoder=language_model and self._encoder.as_whole_model(language_model),
            processor=_processor(self._encoder),
            transformer=modules.get("transformer"),
            sample_sigmas=self._times,
        )

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        return {"processor": _processor(QwenImageText(Component(source, "text_encoder")))}

    @staticmethod
    def stock_call(pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        # It guides only against a negative prompt that is given.
        negative = "" if call["guidance_scale"] > 1 else None
        return _fitted_call(pipeline, call) | {"negative_prompt": negative}

    def encode_prompt(self, pipeline: Any, prompt: str, guidance: float) -> Sequence[Any]:
        def encoded(text: str) -> Any:
            return pipeline.encode_prompt(text, device="cpu")[0]

        return encoded(prompt), encoded("") if guidance > 1 else None

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        tokens = super().denoise(pipeline, _fitted_call(pipeline, call))
        return tokens.mT.unflatten(2, (call["height"] // self.downscale, -1)).contiguous()


def _fitted_call(pipeline: Any, call: dict[str, Any]) -> dict[str, Any]:
    if call["num_inference_steps"] == 1:  # stretching one step gives NaN
        pipeline.scheduler.register_to_config(shift_terminal=None)
    return {"true_cfg_scale" if k == "guidance_scale" else k: value for k, value in call.items()}


def _fixed_times(source: Source, stated: Any) -> list[float] | None:
    if stated is None:
        return None
    are_numbers = isinstance(stated, list) and all(type(each) in (int, float) for each in stated)
    if not (
        are_numbers
        and stated[:1] == [1]
        and all(a > b for a, b in itertools.pairwise([*stated, 0]))
    ):
        raise ModelError(
            f"The sample_sigmas in {INDEX_FILE} of {source.label} must start at 1, fall at every "
            "step and stay above 0. Correct or restore that file."
        )
    return list(map(float, stated))


def _processor(encoder: QwenImageText) -> Any:
    """Return transformers' processor without its video half, which needs torchvision."""

    class StillProcessor(transformers.Qwen3VLProcessor):  # type: ignore[misc]
        def check_argument_for_proper_class(self, *arguments: Any) -> None:
            pass

    tokenizer, settings = encoder.tokenizer, image_settings(encoder.component.source)
    images = transformers.Qwen2VLImageProcessorPil.from_dict(settings)
    return StillProcessor(images, tokenizer, None, chat_template=tokenizer.chat_template)
