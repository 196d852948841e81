"""Qwen-Image 2.1 and its Turbo."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models.family import FamilySource, twin_warning
from ortdiffusion.export.models.qwen_image.text import (
    Qwen3Vision,
    QwenImageText,
    image_settings,
    whole_model,
)
from ortdiffusion.export.models.qwen_image.transformer import QwenImageTransformer
from ortdiffusion.export.models.qwen_image.vae import QwenImageVaeDecoder, QwenImageVaeEncoder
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
    denoiser="transformer",
    preset="qwen-image-2.1",
    marks=("txt_in.text_norm.weight", _OLDER_MARK),
    settings={"_class_name": QwenImageTransformer.class_names[0]},
    prefixes={"text_encoder": "text_encoders.qwen3vl_8b."},
    warning=twin_warning(
        "Qwen-Image 2.1",
        "Turbo",
        "gets the base model's schedule and defaults",
        config="qwen-image-2.1-turbo",
    ),
)


class QwenImage(FamilySource):
    name = "qwen-image"
    pipelines = ("QwenImage21Pipeline",)
    layouts = (_LAYOUT,)
    networks: ClassVar = {
        "text_encoder": QwenImageText,
        "vision_encoder": Qwen3Vision,
        "transformer": QwenImageTransformer,
    }
    vae: ClassVar = {VAE_DECODER: QwenImageVaeDecoder, VAE_ENCODER: QwenImageVaeEncoder}
    token_side = 1
    downscale = 16
    default_guidance = 1.0
    text_encoders: Mapping[str, QwenImageText]

    def __init__(self, source: Source, index: dict[str, Any], options: ExportOptions) -> None:
        self.open_networks(source, options)
        self._encoder = self.text_encoders["text_encoder"]
        if not options.static:
            self.vision_encoders = {"vision_encoder": Qwen3Vision(self._encoder.component)}
        self.conditioning = Conditioning(references=MAX_REFERENCES)
        self._times = _fixed_times(source, index.get("sample_sigmas"))
        self.default_steps = len(self._times) if self._times else _STEPS

    def read_scheduler(self, config: dict[str, Any], notes: dict[str, Any]) -> SchedulerChoice:
        choice = super().read_scheduler(config, notes)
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

    def make_pipeline(self, **arguments: Any) -> Any:
        if language_model := arguments.get("text_encoder"):
            arguments["text_encoder"] = whole_model(self._encoder, language_model)
            del arguments["tokenizer"]  # which the processor has
        processor = _processor(self._encoder)
        return super().make_pipeline(**arguments, processor=processor, sample_sigmas=self._times)

    @classmethod
    def stock_options(cls, source: Source) -> dict[str, Any]:
        return {"processor": _processor(QwenImageText(Component(source, "text_encoder")))}

    @classmethod
    def stock_call(cls, pipeline: Any, call: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        # It guides only against a negative prompt that is given.
        negative = "" if call["guidance_scale"] > 1 else None
        return _fitted_call(pipeline, call) | {"negative_prompt": negative}

    def denoise(self, pipeline: Any, call: dict[str, Any]) -> torch.Tensor:
        tokens = super().denoise(pipeline, _fitted_call(pipeline, call))
        return tokens.mT.unflatten(2, (call["height"] // self.downscale, -1)).contiguous()


def _fixed_times(source: Source, sigmas: Any) -> list[float] | None:
    if sigmas is None:
        return None
    are_numbers = isinstance(sigmas, list) and all(type(sigma) in (int, float) for sigma in sigmas)
    if not (
        are_numbers
        and sigmas[:1] == [1]
        and all(a > b for a, b in itertools.pairwise([*sigmas, 0]))
    ):
        raise ModelError(
            f"The sample_sigmas in {INDEX_FILE} of {source.label} must start at 1, fall at every "
            "step and stay above 0. Correct or restore that file."
        )
    return list(map(float, sigmas))


def _fitted_call(pipeline: Any, call: dict[str, Any]) -> dict[str, Any]:
    if call["num_inference_steps"] == 1:  # stretching one step gives NaN
        pipeline.scheduler.register_to_config(shift_terminal=None)
    return {"true_cfg_scale" if k == "guidance_scale" else k: value for k, value in call.items()}


def _processor(encoder: QwenImageText) -> Any:
    """Return transformers' processor without its video half, which needs torchvision."""

    class StillProcessor(transformers.Qwen3VLProcessor):  # type: ignore[misc]
        def check_argument_for_proper_class(self, *arguments: Any) -> None:
            pass

    tokenizer, settings = encoder.tokenizer, image_settings(encoder.component.source)
    images = transformers.Qwen2VLImageProcessorPil.from_dict(settings)
    return StillProcessor(images, tokenizer, None, chat_template=tokenizer.chat_template)
