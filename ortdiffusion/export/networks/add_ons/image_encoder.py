"""CLIP's image encoder, as far as an IP-Adapter reads it."""

from types import MappingProxyType
from typing import Any

import transformers

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks import clip_vision
from ortdiffusion.export.networks.network import Network, Sizes, TorchTensors
from ortdiffusion.export.precision.methods import LARGE_ENCODER
from ortdiffusion.export.sources.source import Component
from ortdiffusion.export.sources.weights.names import AliasesOf


class ImageEncoder(Network):
    """Gives the image's embedding or, if it `gives_tokens`, those of its last layer but one."""

    role = "hint"
    class_names = ("CLIPVisionModelWithProjection", "CLIPVisionModel", "CLIPModel")
    own_options = ("image_encoder",)
    unused_tensors = ("position_ids$", "^(logit_scale|text_)")
    # A few tokens carry the whole picture, and int4 moves their keys by tenths.
    methods = MappingProxyType({name: m for name, m in LARGE_ENCODER.items() if name != "int4"})

    def __init__(self, component: Component, gives_tokens: bool) -> None:
        super().__init__(component)
        config, self._gives_tokens = self.config, gives_tokens
        self.feature_shape: list[int] = [config.projection_dim]  # of one image
        if gives_tokens:
            patches = (config.image_size // config.patch_size) ** 2
            self.feature_shape = [1 + patches, config.hidden_size]
            ends = (f".layers.{config.num_hidden_layers - 1}.", ".post_layernorm.", "projection.")
            unread = (name for name in self.shapes() if any(end in name for end in ends))
            self.foreign_prefixes = self.unread_prefixes = tuple(unread)

    def make_skeleton(self) -> Module:
        config = self.component.config
        if "vision_config" in config:  # a whole CLIP, of which this is the vision half
            projection = config.get("projection_dim", 512)
            config = {**config["vision_config"], "projection_dim": projection}
        return transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**config))

    def other_names(self) -> AliasesOf:
        return lambda name: []

    def stored_names(self, name: str) -> list[str]:
        return [name, name.removeprefix("vision_model.")]

    def loader_options(self) -> dict[str, Any]:
        return {"config": self.config, **super().loader_options()}

    def interface(self) -> dict[str, int]:
        sizes = {"image_size": self.config.image_size, "features": self.feature_shape[-1]}
        return sizes | ({"tokens": self.feature_shape[0]} if self._gives_tokens else {})

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        tower, side = self.skeleton.vision_model, self.config.image_size
        pixels = layers.graph.input("pixel_values", [sizes.batch, 3, side, side])
        x = clip_vision.hidden_states(layers, tower, pixels, -1 if self._gives_tokens else None)
        if not self._gives_tokens:
            x = clip_vision.embedding(layers, tower, self.skeleton.visual_projection, x)
        layers.graph.output("features", x, [sizes.batch, *self.feature_shape])

    def run_reference(self, module: Module, inputs: TorchTensors) -> TorchTensors:
        result = module(inputs["pixel_values"], output_hidden_states=self._gives_tokens)
        return {"features": result.hidden_states[-2] if self._gives_tokens else result.image_embeds}
