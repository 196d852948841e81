"""An IP-Adapter's graphs: from an image to features, and on to attention's keys and values."""

import re
from functools import partial
from operator import methodcaller
from types import MappingProxyType

import torch
import transformers
from diffusers.models.embeddings import ImageProjection, IPAdapterPlusImageProjection

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks import Sizes, clip
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.precision.methods import LARGE_ENCODER
from ortdiffusion.export.sources.names import Alias, AliasesOf, replaced
from ortdiffusion.export.sources.source import Component

HEAD_WIDTH = 64  # of the resampler's attention
# diffusers' names for the projection's layers, and those of the published files.
_PUBLISHED = {
    ".image_embeds.": ".proj.",
    ".ln0.": ".0.norm1.",
    ".ln1.": ".0.norm2.",
    ".attn.to_out.0.": ".0.to_out.",
    ".attn.": ".0.",
    ".ff.0.": ".1.0.",
    ".ff.1.net.0.proj.": ".1.1.",
    ".ff.1.net.2.": ".1.3.",
}


class ImageEncoder(Network):
    """CLIP's image embedding or, if it `gives_tokens`, the tokens of its last layer but one."""

    role = "hint"
    class_names = ("CLIPVisionModelWithProjection", "CLIPVisionModel", "CLIPModel")
    own_options = ("image_encoder",)
    unused_tensors = ("position_ids$", "^(logit_scale|text_)")
    # A few tokens carry the whole image, and int4 moves their keys by tenths.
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
        run = partial(_run_encoder, gives_tokens)
        self.reference = TorchReference(run, loader_options={"config": config})

    def make_skeleton(self) -> Module:
        config = transformers.CLIPVisionConfig(**clip.half_config(self.component, "vision_config"))
        return transformers.CLIPVisionModelWithProjection(config)

    def stored_names(self, name: str) -> list[str]:
        return [name, name.removeprefix("vision_model.")]

    def interface(self) -> dict[str, int]:
        sizes = {"image_size": self.config.image_size, "features": self.feature_shape[-1]}
        return sizes | ({"tokens": self.feature_shape[0]} if self._gives_tokens else {})

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        tower, side = self.skeleton.vision_model, self.config.image_size
        pixels = layers.graph.input("pixel_values", [sizes.batch, 3, side, side])
        x = clip.image_tokens(layers, tower, pixels, -1 if self._gives_tokens else None)
        if not self._gives_tokens:
            x = clip.image_embedding(layers, tower, self.skeleton.visual_projection, x)
        layers.graph.output("features", x, [sizes.batch, *self.feature_shape])


class KeysAndValues(Network):
    role = "hint"
    class_names = ("IPAdapter",)
    methods = ImageEncoder.methods

    def __init__(self, component: Component, feature_shape: list[int]) -> None:
        super().__init__(component)
        self._feature_shape = feature_shape
        self.reference = TorchReference(_run_adapter)

    def make_skeleton(self) -> Module:
        root: Module = torch.nn.Module()
        config = root.config = self.component.config
        features, width, tokens = config["features"], config["width"], config["tokens"]
        if resampler := config["resampler"]:
            root.image_proj = IPAdapterPlusImageProjection(
                features, width, dim_head=HEAD_WIDTH, num_queries=tokens, **resampler
            )
        else:
            root.image_proj = ImageProjection(features, width, tokens)
        root.ip_adapter = torch.nn.ModuleDict()
        # The even numbers are those of the self-attentions, which it leaves as they are.
        for number, outputs in enumerate(config["layers"]):
            pair = {f"to_{n}_ip": torch.nn.Linear(width, outputs, bias=False) for n in "kv"}
            root.ip_adapter[str(2 * number + 1)] = torch.nn.ModuleDict(pair)
        return root

    def other_names(self) -> AliasesOf:
        def aliases(name: str) -> list[Alias]:
            name = replaced(name, _PUBLISHED)
            if fused := re.search(r"\.to_([kv])\.", name):
                halves = [self.config["resampler"]["heads"] * HEAD_WIDTH] * 2
                half = methodcaller("part", halves, "kv".index(fused[1]))
                return [Alias(name.replace(fused[0], ".to_kv."), half)]
            return [Alias(name)]

        return aliases

    def interface(self) -> dict[str, int]:
        own = {name: self.config[name] for name in ("features", "tokens", "width")}
        outputs = _projections(self.skeleton).items()
        return own | {name: layer.out_features for name, layer in outputs}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, model, count = layers.graph, self.skeleton.image_proj, self.config["tokens"]
        features = graph.input("features", [sizes.batch, *self._feature_shape])
        if self.config["resampler"]:
            tokens = _resample(layers, model, features)
        else:
            joined = layers.linear(model.image_embeds, features)
            tokens = layers.layer_norm(model.norm, graph.op("Reshape", joined, [0, count, -1]))
        for name, layer in _projections(self.skeleton).items():
            shape = [sizes.batch, count, layer.out_features]
            graph.output(name, layers.linear(layer, tokens), shape)


def _projections(root: Module) -> dict[str, Module]:
    """Return the layer that makes each output."""
    return {
        f"{kind}_{number}": pair[f"to_{kind[0]}_ip"]
        for number, pair in enumerate(root.ip_adapter.values())
        for kind in ("key", "value")
    }


def _resample(layers: Layers, model: Module, features: str) -> str:
    """Write the perceiver of a plus adapter, whose few learnt tokens attend to the image's many."""
    op, graph = layers.op, layers.graph
    image = layers.linear(model.proj_in, features)
    rows = op("Concat", graph.shape(features, 0, 1), [1, 1], axis=0)
    x = op("Expand", layers.parameter(model, "latents"), rows)
    for block in model.layers:
        attention, (norm, feed_forward) = block.attn, block.ff
        with layers.inside(block):
            own = layers.layer_norm(block.ln1, x)
            both = op("Concat", layers.layer_norm(block.ln0, image), own, axis=1)
            query = layers.linear(attention.to_q, own)
            key, value = layers.linear(attention.to_k, both), layers.linear(attention.to_v, both)
            with layers.inside(attention, precise=True):
                mixed = layers.attention(query, key, value, attention.heads, HEAD_WIDTH)
            x = op("Add", x, layers.linear(attention.to_out[0], mixed))
            up, _, down = feed_forward.net
            h = layers.activation("gelu", layers.linear(up.proj, layers.layer_norm(norm, x)))
            x = op("Add", x, layers.linear(down, h))
    return layers.layer_norm(model.norm_out, layers.linear(model.proj_out, x))


def _run_encoder(gives_tokens: bool, module: Module, inputs: TorchTensors) -> TorchTensors:
    result = module(inputs["pixel_values"], output_hidden_states=gives_tokens)
    return {"features": result.hidden_states[-2] if gives_tokens else result.image_embeds}


def _run_adapter(module: Module, inputs: TorchTensors) -> TorchTensors:
    tokens = module.image_proj(inputs["features"])
    return {name: layer(tokens) for name, layer in _projections(module).items()}
