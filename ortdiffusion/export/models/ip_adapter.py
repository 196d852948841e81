"""The IP-Adapters of Stable Diffusion 1.x and XL (Ye et al. 2023), plain and plus."""

import itertools
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import transformers
from diffusers.models.embeddings import ImageProjection, IPAdapterPlusImageProjection

from ortdiffusion.errors import ModelError, about
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.models.family import AddOnSource
from ortdiffusion.export.networks import Sizes, blocks, clip
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.precision.methods import LARGE_ENCODER
from ortdiffusion.export.sources.checkpoint import Checkpoint, kind_among
from ortdiffusion.export.sources.matching import Alias, fused_alias, replaced
from ortdiffusion.export.sources.single_file import DENOISER_PREFIX
from ortdiffusion.export.sources.source import (
    CONFIG_FILE,
    Component,
    Source,
    find_file,
    open_needed,
    open_source,
    shards_beside,
)
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import IMAGE_ENCODER, KEYS_AND_VALUES, AddOn
from ortdiffusion.messages import option

log = logging.getLogger(__name__)

_HEAD_WIDTH = 64  # of the resampler's attention
# diffusers' names for the projection's layers, and those of the published files.
_PUBLISHED_NAMES = {
    ".image_embeds.": ".proj.",
    ".ln0.": ".0.norm1.",
    ".ln1.": ".0.norm2.",
    ".attn.to_out.0.": ".0.to_out.",
    ".attn.": ".0.",
    ".ff.0.": ".1.0.",
    ".ff.1.net.0.proj.": ".1.1.",
    ".ff.1.net.2.": ".1.3.",
}
_REPOSITORY = "h94/IP-Adapter"
_ENCODER_REMEDY = (
    f"Give {option('image_encoder')} the one that it was trained with, as a folder, a file or a "
    "hub id."
)
_MARK = re.compile(r"(^|\.)(to_k_ip|ip_adapter\w*|image_proj)\.")
_FAMILIES = {768: "sd", 1024: "sd", 2048: "sdxl"}  # by the width of their prompts
_REMEDY = "Use a plain, plus or plus-face IP-Adapter for Stable Diffusion 1.x or XL."
_FACE_FEATURES = 512
_FACES = "It reads a face's identity from InsightFace, and not an image from CLIP"
# A tensor's name that tells each, in the order to try them.
_OTHER_KINDS = {
    r"_lora\.|perceiver_resampler\.": f"an IP-Adapter FaceID. {_FACES}",
    r"double_blocks\.|^ip_adapter\.0\.": "an IP-Adapter for a transformer, such as FLUX or SD 3",
    r"^image_proj\.proj\.3\.": "a full-face IP-Adapter, which has another projection",
    r"^image_proj\.proj\.2\.": f"an IP-Adapter FaceID. {_FACES}",
    r"^(image_proj_model|adapter_modules)\.": (
        "a checkpoint from training an IP-Adapter, whose tensors have yet to be renamed to "
        "image_proj and ip_adapter"
    ),
}


class _Published(NamedTuple):
    title: str
    folder: str
    embedding_width: int
    token_width: int
    feed_forward_width: int
    depth: int


_PUBLISHED = (
    _Published("ViT-H", "models/image_encoder", 1024, 1280, 5120, 32),
    _Published("ViT-bigG", "sdxl_models/image_encoder", 1280, 1664, 8192, 48),
)
# From the adapter's folder. In that repository, some adapters need the other folder's encoder.
_NEARBY = ("image_encoder", *(f"../{known.folder}" for known in _PUBLISHED), "../image_encoder")
_IN_BOTH = {"image_size": 224, "patch_size": 14, "num_attention_heads": 16, "hidden_act": "gelu"}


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
                features, width, dim_head=_HEAD_WIDTH, num_queries=tokens, **resampler
            )
        else:
            root.image_proj = ImageProjection(features, width, tokens)
        root.ip_adapter = torch.nn.ModuleDict()
        # The even numbers are those of the self-attentions, which it leaves as they are.
        for number, outputs in enumerate(config["layers"]):
            pair = {f"to_{n}_ip": torch.nn.Linear(width, outputs, bias=False) for n in "kv"}
            root.ip_adapter[str(2 * number + 1)] = torch.nn.ModuleDict(pair)
        return root

    def other_names(self, name: str) -> list[Alias]:
        return [fused_alias(replaced(name, _PUBLISHED_NAMES), (".to_k.", ".to_v."), ".to_kv.")]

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


class IpAdapter(AddOnSource):
    class_names = KeysAndValues.class_names

    def __init__(self, component: Component, options: ExportOptions) -> None:
        config, component.remedy = component.config, _REMEDY
        width, gives_tokens = config["features"], bool(config["resampler"])
        with about("image_encoder"):
            encoder = _open_encoder(component.source, width, gives_tokens, options)
        own = KeysAndValues(component, encoder.feature_shape)
        own.check_weights()  # before the encoder's are downloaded
        self.networks = {IMAGE_ENCODER: encoder, KEYS_AND_VALUES: own}
        self.family = _FAMILIES.get(config["width"])
        self.manifest_entry = AddOn("ip-adapter")

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        if file.has(DENOISER_PREFIX) or not any(map(_MARK.search, file.tensors)):
            return None
        file = next((inner for inner in file.unwrappings() if inner.has("image_proj.")), file)
        if kind := kind_among(file.tensors, _OTHER_KINDS):
            raise _unsupported(file, kind)
        shapes = (file.shape_of(f"ip_adapter.{n}.to_k_ip") for n in itertools.count(1, 2))
        try:
            layers, widths = zip(*itertools.takewhile(bool, shapes), strict=True)
            projection = _projection_sizes(file.under("image_proj."), widths[0])
        except (ValueError, LookupError, ZeroDivisionError) as error:
            raise _unsupported(file, "an IP-Adapter with missing or unknown layers") from error
        if projection["resampler"] and projection["features"] == _FACE_FEATURES:
            raise _unsupported(file, f"InstantID's adapter. {_FACES}")
        config = {"_class_name": cls.class_names[0], "width": widths[0], "layers": list(layers)}
        return config | projection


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
                mixed = layers.attention(query, key, value, attention.heads, _HEAD_WIDTH)
            x = op("Add", x, layers.linear(attention.to_out[0], mixed))
            up, _, down = feed_forward.net
            h = blocks.feed_forward(layers, up.proj, down, layers.layer_norm(norm, x), "gelu")
            x = op("Add", x, h)
    return layers.layer_norm(model.norm_out, layers.linear(model.proj_out, x))


def _projection_sizes(file: Checkpoint, width: int) -> dict[str, Any]:
    """Return the sizes of the layers that turn an image's features into tokens of this width."""
    if "latents" not in file.tensors:
        outputs, features = file.shape_of("proj")
        return {"features": features, "tokens": outputs // width, "resampler": None}
    _, tokens, hidden = file.tensors["latents"].shape
    resampler = {
        "hidden_dims": hidden,
        "depth": file.count("layers"),
        "heads": file.shape_of("layers.0.0.to_q")[0] // _HEAD_WIDTH,
        "ffn_ratio": file.shape_of("layers.0.1.1")[0] / hidden,
    }
    return {"features": file.shape_of("proj_in")[1], "tokens": tokens, "resampler": resampler}


def _unsupported(file: Checkpoint, kind: str) -> ModelError:
    return ModelError(f"{file.label} can't be exported: it is {kind}. {_REMEDY}")


def _open_encoder(
    adapter: Source, width: int, gives_tokens: bool, options: ExportOptions
) -> ImageEncoder:
    """Return an encoder whose features have this width: the named one, or else the nearest."""
    widths = {e.token_width if gives_tokens else e.embedding_width: e for e in _PUBLISHED}
    known = widths.get(width)

    def encoder_in(source: Source) -> ImageEncoder:
        source.ignores_unexpected = adapter.ignores_unexpected
        source.prefer_half = adapter.prefer_half
        if CONFIG_FILE not in (*source.files, *source.edits) or not _is_clip(Component(source)):
            raise ModelError(f"{source.label} isn't CLIP's image encoder. {_ENCODER_REMEDY}")
        encoder = ImageEncoder(Component(source, remedy=_ENCODER_REMEDY), gives_tokens)
        if (found := encoder.feature_shape[-1]) != width:
            origin = f", as {known.title} gives" if known else ""
            raise ModelError(
                f"{adapter.label} reads {width} features{origin}, and {source.label} gives "
                f"{found}. {_ENCODER_REMEDY}"
            )
        place = f"{source.label}/{source.prefix}".rstrip("/") if source.revision else None
        log.info("Image encoder: %s", place or source.single_file or source.folder.resolve())
        return encoder

    if options.image_encoder:
        return encoder_in(_open_named(options.image_encoder, options.offline))
    for place in _nearby(adapter):
        with suppress(ModelError):  # there is none, or it is another adapter's
            return encoder_in(open_source(place, None, options.offline))
    if not known:
        raise ModelError(
            f"{adapter.label} reads {width} features, which neither ViT-H nor ViT-bigG gives, and "
            f"no image_encoder folder beside it does. {_ENCODER_REMEDY}"
        )
    published = f"{_REPOSITORY}/tree/main/{known.folder}"
    need = f"{adapter.label} needs the image encoder {known.title}."
    remedy = f"Or name a copy of it with {option('image_encoder')}."
    return encoder_in(open_needed(published, options.offline, need, remedy, field="image_encoder"))


def _is_clip(component: Component) -> bool:
    is_vision = component.config.get("model_type") == "clip_vision_model"
    return is_vision or component.class_name in ImageEncoder.class_names


def _nearby(adapter: Source) -> Iterator[PathLike]:
    """Yield the folders near the adapter's file, on the disk or in its repository."""
    if adapter.revision and (place := parse_hub_path(f"hf://{adapter.label}")):
        paths = (posixpath.normpath(f"{place.path}/../{nearby}") for nearby in _NEARBY)
        inside = (path for path in dict.fromkeys(paths) if not path.startswith(".."))
        yield from (f"hf://{place.repository}/tree/{adapter.revision}/{path}" for path in inside)
    else:
        yield from filter(os.path.isdir, (adapter.folder / nearby for nearby in _NEARBY))


def _open_named(name: PathLike, offline: bool) -> Source:
    path = find_file(name, None, offline)
    if path is None:
        return open_source(name, None, offline)
    file = Checkpoint.open(path.name, shards_beside(path))
    return Source.of_file(file, _encoder_config(file))


def _encoder_config(file: Checkpoint) -> dict[str, Any]:
    """Return the config of ViT-H or ViT-bigG, which the web UIs keep in one file without it."""
    shapes = (
        inner.shape_of("vision_model.embeddings.patch_embedding") for inner in file.unwrappings()
    )
    if not (patches := next(filter(None, shapes), None)):
        raise ModelError(
            f"{file.label} doesn't hold CLIP's image encoder under transformers' names, which "
            f"start with vision_model. {_ENCODER_REMEDY}"
        )
    if not (known := next((vit for vit in _PUBLISHED if vit.token_width == patches[0]), None)):
        raise ModelError(
            f"{file.label} is neither ViT-H nor ViT-bigG, so its config isn't known. Give "
            f"{option('image_encoder')} a folder that has it with its config.json."
        )
    return _IN_BOTH | {
        "model_type": "clip_vision_model",
        "hidden_size": known.token_width,
        "projection_dim": known.embedding_width,
        "intermediate_size": known.feed_forward_width,
        "num_hidden_layers": known.depth,
    }


def _run_encoder(gives_tokens: bool, module: Module, inputs: TorchTensors) -> TorchTensors:
    result = module(inputs["pixel_values"], output_hidden_states=gives_tokens)
    return {"features": result.hidden_states[-2] if gives_tokens else result.image_embeds}


def _run_adapter(module: Module, inputs: TorchTensors) -> TorchTensors:
    tokens = module.image_proj(inputs["features"])
    return {name: layer(tokens) for name, layer in _projections(module).items()}
