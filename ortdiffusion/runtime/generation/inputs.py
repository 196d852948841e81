"""Arrays that a caller supplies in place of noise or of a prompt, under diffusers' names."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size, Tensors
from ortdiffusion.errors import InputError
from ortdiffusion.files import map_files
from ortdiffusion.imaging.inputs import read_picture
from ortdiffusion.manifest import ADD_ON_TITLES, AddOnKind
from ortdiffusion.options import ADD_ON_FIELDS
from ortdiffusion.request import Request, checked_field
from ortdiffusion.runtime.library import read_manifest
from ortdiffusion.runtime.memory import make_room_for
from ortdiffusion.runtime.model import Model, check_runs_here
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.source_image import SourceImage

_RANKS = {"latents": 4, "prompt_embeds": 3, "pooled_prompt_embeds": 2}


@dataclass(frozen=True, eq=False)
class Supplied:
    latents: Array | None = None
    prompt_embeds: Array | None = None
    pooled_prompt_embeds: Array | None = None
    negative_prompt_embeds: Array | None = None
    negative_pooled_prompt_embeds: Array | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> "Supplied":
        """Remove the arrays from `options`, and return checked copies."""
        given = {entry.name: options.pop(entry.name, None) for entry in dataclasses.fields(cls)}
        return cls(**{name: _array(name, v) for name, v in given.items() if v is not None})

    @property
    def names(self) -> list[str]:
        return [name for name, values in vars(self).items() if values is not None]

    def embeds(self, negative: bool) -> Tensors:
        """Return one prompt's embeddings: none, if it is to be encoded."""
        prefix = "negative_" if negative else ""
        names = ("prompt_embeds", "pooled_prompt_embeds")
        return {n: values for n in names if (values := getattr(self, prefix + n)) is not None}

    def check_embeds(self, interface: dict[str, int]) -> None:
        """Raise unless they fit the denoiser's interface."""
        widths = {
            "prompt_embeds": interface.get("encoder_hidden_states", interface.get("prompt_embeds")),
            "pooled_prompt_embeds": interface.get(
                "text_embeds", interface.get("pooled_projections")
            ),
        }
        for embeds in filter(None, map(self.embeds, (False, True))):
            if embeds.keys() != {name for name, width in widths.items() if width}:
                needed = " with ".join(name for name, width in widths.items() if width)
                raise InputError(f"This model takes {needed}. Give what `encode` returns.")
            for name, values in embeds.items():
                check_shape(name, values, [1, *values.shape[1:-1], widths[name] or 0])


def check_shape(name: str, values: Array, shape: list[int]) -> None:
    if list(values.shape) != shape:
        raise InputError(f"{name} has the shape {list(values.shape)}. Give it {shape}.")


def _array(name: str, given: Any) -> Array:
    rank = _RANKS[name.removeprefix("negative_")]
    try:
        values = np.array(given, np.float32)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.ndim != rank or not values.size or not np.isfinite(values).all():
        raise InputError(f"{name} must be an array of finite numbers, with {rank} axes.")
    return values


class ReferenceImages(NamedTuple):
    fitted: list[Image.Image]
    size: Size | None  # to draw by default


def read_references(model: Model, request: Request) -> ReferenceImages:
    given = () if request.reference is None else checked_field("reference", request.reference)
    if not given:
        return ReferenceImages([], None)
    rules, most = FAMILIES[str(model.manifest.family)].references, model.manifest.most_references
    if not (rules and model.recipe.conditioning.references):
        raise InputError(
            f"{model.folder.name} takes no reference images. Start from a picture with --image, "
            "or use a model that edits, such as flux2-klein."
        )
    if not most:
        raise InputError("A static export takes no reference images. Export without --static.")
    if len(given) > most:
        raise InputError(
            f"{len(given)} references are too many for {model.folder.name}. Use at most {most}."
        )
    pictures = [read_picture(each, model.recipe.latents.has_alpha) for each in given]
    return ReferenceImages(list(map(rules.fit, pictures)), rules.size(pictures))


def with_source(
    model: Model, pictures: list[Image.Image], source: SourceImage | None, size: Size
) -> list[Image.Image]:
    """Put the picture that is being inpainted first, if the family takes it and there is room."""
    rules = FAMILIES[str(model.manifest.family)].references
    is_shown = rules and rules.includes_source and len(pictures) < model.manifest.most_references
    return [source.resized(size), *pictures] if is_shown and source and source.mask else pictures


class AddOns:
    """A request's add-ons. Their graphs stay loaded until another comes without them."""

    def __init__(self, model: Model, find: Callable[[str], Path]) -> None:
        self._model, self._find = model, find
        self.opened: list[Model] = []

    def open(self, name: str, kind: AddOnKind) -> Model:
        """Return an add-on of this kind that suits the pipeline's model and provider."""
        model, folder, title = self._model, self._find(name), ADD_ON_TITLES[kind]
        manifest = read_manifest(folder)
        if manifest.kind != kind:
            raise InputError(
                f"{folder.name} isn't {_with_article(title)}, but {_with_article(manifest.title)}. "
                "`ortdiffusion models` lists each export with its kind."
            )
        if manifest.family not in (None, model.manifest.family):
            raise InputError(
                f"{folder.name} is {_with_article(title)} for the {manifest.family} family, and "
                f"{model.folder.name} is of the {model.manifest.family} family. Use one that was "
                "made for that, or choose another model with -m."
            )
        add_on = Model(folder, manifest, model.pool, owner=model)
        check_runs_here(add_on)
        self.opened.append(add_on)
        return add_on

    def settle(self, may_save_memory: bool) -> None:
        """Unload other requests' add-ons, and turn on low memory if these wouldn't fit."""
        folders = {each.folder for each in self.opened}
        self._model.pool.unload(
            lambda graph: graph.owner is not None and graph.path.parents[1] not in folders
        )
        if may_save_memory:
            make_room_for(self._model, self.opened)


def add_on_names(request: Request) -> list[str]:
    names: list[str] = []
    for field in ADD_ON_FIELDS:
        map_files(getattr(request, field), names.append)
    return [name for name in names if name not in RESIZERS]


def _with_article(title: str) -> str:
    return f"{'an' if title[0].lower() in 'aeiou' else 'a'} {title}"
