"""Stable Diffusion's safety checker: CLIP's image encoder, and the concepts that it looks for.

It reads only the finished image, so a model of any family can have one.
"""

import logging
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion import safety_checker as library
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes, clip
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors, unit_pixels
from ortdiffusion.export.precision.methods import FP32_ONLY
from ortdiffusion.export.sources.source import Component, Source, open_needed
from ortdiffusion.hub import WEIGHT_SUFFIXES
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.builder import BOOL, FLOAT

log = logging.getLogger(__name__)

PUBLISHED_CHECKER = "CompVis/stable-diffusion-safety-checker"
_PREPROCESSOR_FILE = "preprocessor_config.json"
_ROUNDING = 0.0005  # diffusers rounds a score to three decimals before it asks if it is above 0
_SPECIAL_CARE = 0.01  # how far every threshold drops once a special-care concept is found


class SafetyChecker(Network):
    """Scores an image for each concept. A score above 0 flags it."""

    part = "safety_checker"
    role = "filter"
    class_names = ("StableDiffusionSafetyChecker", "SafetyChecker")
    own_options = ("safety_checker",)
    unused_tensors = ("position_ids$",)
    methods = FP32_ONLY  # in every export, since a verdict turns on a thousandth

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self._side: int = self.config.vision_config.image_size
        self._mean, self._deviation = self._read_preprocessing()
        run = partial(_run, self._mean, self._deviation)
        self.reference = TorchReference(run, {"image": unit_pixels})

    def make_skeleton(self) -> Module:
        config = transformers.CLIPConfig.from_dict(dict(self.component.config))
        return library.StableDiffusionSafetyChecker(config)

    def stored_names(self, name: str) -> list[str]:
        # The published files have this prefix twice, and transformers now writes it once.
        inside = name.replace("vision_model.", "")
        return [name] if inside == name else ["vision_model." * n + inside for n in (1, 2)]

    def interface(self) -> dict[str, int]:
        return {"image_size": self._side}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op = layers.graph, layers.op
        image = graph.input("image", [sizes.batch, 3, self._side, self._side])
        embeds = self._encode(layers, op("Div", op("Sub", image, self._mean), self._deviation))
        special = self._scores(layers, embeds, "special_care_embeds")
        is_special = op("Greater", graph.reduce("ReduceMax", special, [1]), 0.0, dtype=BOOL)
        adjustment = op("Mul", op("Cast", is_special, to=FLOAT), _SPECIAL_CARE)
        scores = op("Add", self._scores(layers, embeds, "concept_embeds"), adjustment)
        graph.output("scores", scores, [sizes.batch, len(self.skeleton.concept_embeds)])

    def _encode(self, layers: Layers, pixels: str) -> str:
        """Return CLIP's image embedding, of length 1."""
        op, tower = layers.op, self.skeleton.vision_model
        states = clip.image_tokens(layers, tower, pixels)
        embeds = clip.image_embedding(layers, tower, self.skeleton.visual_projection, states)
        square = layers.graph.reduce("ReduceSum", op("Mul", embeds, embeds), [1])
        return op("Div", embeds, op("Sqrt", square))

    def _scores(self, layers: Layers, embeds: str, concepts: str) -> str:
        """Return how far the cosine with each of these concepts is above its threshold."""
        name, weight = layers.take(self.skeleton, concepts)
        directions = layers.graph.weight(name, weight.mapped(_unit_rows))
        thresholds = layers.parameter(self.skeleton, f"{concepts}_weights")
        cosines = layers.matmul.multiply(embeds, directions)
        return layers.op("Sub", layers.op("Sub", cosines, thresholds), _ROUNDING)

    def _read_preprocessing(self) -> tuple[Array, Array]:
        """Return the mean and deviation. Refuse steps other than those that the runtime takes."""
        source, subfolder, side = self.component.source, self.component.subfolder, self._side
        file = str(PurePosixPath(subfolder and "feature_extractor", _PREPROCESSOR_FILE))
        config: dict[str, Any] = {}
        if file in source.files:
            config = source.read_json(file)
        else:
            source.add_alteration(subfolder, f"CLIP's preprocessing stands in for {file}")
        allowed: dict[str, list[Any]] = {
            "size": [side, {"shortest_edge": side}],
            "crop_size": [side, {"height": side, "width": side}],
            "resample": [Image.Resampling.BICUBIC.value],
            "rescale_factor": [1 / 255],
            **{f"do_{step}": [True] for step in ("resize", "center_crop", "rescale", "normalize")},
        }
        remedy = "Restore that file, or delete it to take CLIP's usual preprocessing."
        for key, values in allowed.items():
            if config.get(key, values[0]) not in values:
                raise ModelError(
                    f"In {source.label}, {file} has {key}={config[key]!r}, and only "
                    f"{values[0]!r} is supported for this checker. {remedy}"
                )
        rows = config.get("image_mean", OPENAI_CLIP_MEAN), config.get("image_std", OPENAI_CLIP_STD)
        try:
            mean, deviation = np.array(rows, np.float32).reshape(2, 3, 1, 1)
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"In {source.label}, {file} needs three numbers for each of image_mean and "
                f"image_std. {remedy}"
            ) from error
        return mean, deviation


def open_checker(source: Source, offline: bool) -> SafetyChecker:
    inside = (name for name in source.files if name.startswith(f"{SafetyChecker.part}/"))
    # A single file's listing is that of the model whose configs it borrows.
    if not source.single_file and any(name.endswith(WEIGHT_SUFFIXES) for name in inside):
        return SafetyChecker(Component(source, SafetyChecker.part))
    log.info("Safety checker: %s", PUBLISHED_CHECKER)
    need = f"{source.label} has no safety checker, so it needs the published one."
    remedy = (
        f"Or export without {option('safety_checker')}, and add one from a folder with "
        f"`ortdiffusion export FOLDER --only {SafetyChecker.part} -o EXPORT`."
    )
    published = open_needed(PUBLISHED_CHECKER, offline, need, remedy, field="safety_checker")
    published.ignores_unexpected = source.ignores_unexpected
    return SafetyChecker(Component(published))


def _unit_rows(values: Array) -> Array:
    rows: Array = torch.nn.functional.normalize(torch.from_numpy(values)).numpy()
    return rows


def _run(mean: Array, deviation: Array, module: Module, inputs: TorchTensors) -> TorchTensors:
    # The module's own `forward` returns only verdicts, which would hide most faults.
    pixels = (inputs["image"] - torch.from_numpy(mean)) / torch.from_numpy(deviation)
    embeds = module.visual_projection(module.vision_model(pixels).pooler_output)
    special = library.cosine_distance(embeds, module.special_care_embeds)
    is_special = (special - module.special_care_embeds_weights).round(decimals=3) > 0
    scores = library.cosine_distance(embeds, module.concept_embeds)
    scores += is_special.any(1, keepdim=True) * _SPECIAL_CARE - module.concept_embeds_weights
    return {"scores": scores - _ROUNDING}
