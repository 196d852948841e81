"""Finding the image encoder that an IP-Adapter was trained with. Its file doesn't hold one."""

import logging
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export.networks.add_ons.image_encoder import ImageEncoder
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.sources.source import (
    CONFIG_FILE,
    Component,
    Source,
    find_file,
    open_source,
)
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint
from ortdiffusion.export.sources.weights.selection import shards_beside
from ortdiffusion.hub import parse_hub_path

log = logging.getLogger(__name__)


class _Published(NamedTuple):
    title: str
    folder: str
    embedding_width: int
    token_width: int
    feed_forward_width: int
    depth: int


_REPOSITORY = "h94/IP-Adapter"
_PUBLISHED = (
    _Published("ViT-H", "models/image_encoder", 1024, 1280, 5120, 32),
    _Published("ViT-bigG", "sdxl_models/image_encoder", 1280, 1664, 8192, 48),
)
_IN_BOTH = {"image_size": 224, "patch_size": 14, "num_attention_heads": 16, "hidden_act": "gelu"}
# From the adapter's folder. In that repository, some adapters need the other folder's encoder.
_NEARBY = ("image_encoder", *(f"../{each.folder}" for each in _PUBLISHED), "../image_encoder")
_REMEDY = "Give --image-encoder the one that it was trained with, as a folder, a file or a hub id."


def open_encoder(
    adapter: Source, width: int, gives_tokens: bool, options: ExportOptions
) -> ImageEncoder:
    """Return an encoder whose features have this width: the named one, or else the nearest."""
    widths = {e.token_width if gives_tokens else e.embedding_width: e for e in _PUBLISHED}
    known = widths.get(width)

    def encoder_in(source: Source) -> ImageEncoder:
        source.ignores_unexpected = adapter.ignores_unexpected
        source.prefer_half = adapter.prefer_half
        if CONFIG_FILE not in (*source.files, *source.edits) or not _is_clip(Component(source)):
            raise ModelError(f"{source.label} isn't CLIP's image encoder. {_REMEDY}")
        encoder = ImageEncoder(Component(source, remedy=_REMEDY), gives_tokens)
        if (found := encoder.feature_shape[-1]) != width:
            origin = f", as {known.title} gives" if known else ""
            raise ModelError(
                f"{adapter.label} reads {width} features{origin}, and {source.label} gives "
                f"{found}. {_REMEDY}"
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
            f"no image_encoder folder beside it does. {_REMEDY}"
        )
    try:
        published = open_source(f"{_REPOSITORY}/tree/main/{known.folder}", None, options.offline)
    except (ModelError, DownloadError) as error:
        raise type(error)(
            f"{adapter.label} needs the image encoder {known.title}. {error} Or name a copy of it "
            "with --image-encoder."
        ) from error
    return encoder_in(published)


def _is_clip(component: Component) -> bool:
    is_vision = component.config.get("model_type") == "clip_vision_model"
    return is_vision or component.class_name in ImageEncoder.class_names


def _nearby(adapter: Source) -> Iterator[PathLike]:
    """Yield the folders near the adapter's file, on the disk or in its repository."""
    if adapter.revision and (place := parse_hub_path(f"hf://{adapter.label}")):
        paths = (posixpath.normpath(f"{place.path}/../{each}") for each in _NEARBY)
        inside = (path for path in dict.fromkeys(paths) if not path.startswith(".."))
        yield from (f"hf://{place.repository}/tree/{adapter.revision}/{path}" for path in inside)
    else:
        yield from filter(os.path.isdir, (adapter.folder / each for each in _NEARBY))


def _open_named(name: PathLike, offline: bool) -> Source:
    path = find_file(name, None, offline)
    if path is None:
        return open_source(name, None, offline)
    file = Checkpoint.open(path.name, shards_beside(path))
    return Source.of_file(file, _config_of(file))


def _config_of(file: Checkpoint) -> dict[str, Any]:
    """Return the config of ViT-H or ViT-bigG, which the web UIs keep in one file without it."""
    shapes = (
        each.shape_of("vision_model.embeddings.patch_embedding") for each in file.unwrappings()
    )
    if not (patches := next(filter(None, shapes), None)):
        raise ModelError(
            f"{file.label} doesn't hold CLIP's image encoder under transformers' names, which "
            f"start with vision_model. {_REMEDY}"
        )
    if not (known := next((each for each in _PUBLISHED if each.token_width == patches[0]), None)):
        raise ModelError(
            f"{file.label} is neither ViT-H nor ViT-bigG, so its config isn't known. Give "
            "--image-encoder a folder that has it with its config.json."
        )
    return _IN_BOTH | {
        "model_type": "clip_vision_model",
        "hidden_size": known.token_width,
        "projection_dim": known.embedding_width,
        "intermediate_size": known.feed_forward_width,
        "num_hidden_layers": known.depth,
    }
