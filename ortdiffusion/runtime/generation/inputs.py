"""A request's inputs besides its settings: the caller's arrays, references and add-ons."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.arrays import Array, Size, Tensors
from ortdiffusion.errors import InputError, about
from ortdiffusion.imaging import read_image
from ortdiffusion.manifest import ADD_ON_TITLES
from ortdiffusion.messages import option
from ortdiffusion.options import ADD_ON_FIELDS
from ortdiffusion.request import Request, checked_field
from ortdiffusion.runtime.library import locate, read_manifest
from ortdiffusion.runtime.model import Model, check_runs_here
from ortdiffusion.runtime.models import family_of

_RANKS = {"latents": 4, "prompt_embeds": 3, "pooled_prompt_embeds": 2}
# The options that name add-ons of the denoiser, each with a scale.
_GROUP_FIELDS = [field for field in ADD_ON_FIELDS if field != "upscaler"]


@dataclass(frozen=True, eq=False)
class CallerArrays:
    """Arrays in place of the noise or of a prompt, under diffusers' names."""

    latents: Array | None = None
    prompt_embeds: Array | None = None
    pooled_prompt_embeds: Array | None = None
    negative_prompt_embeds: Array | None = None
    negative_pooled_prompt_embeds: Array | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> "CallerArrays":
        """Remove the arrays from `options`, and return checked copies."""
        given = {entry.name: options.pop(entry.name, None) for entry in dataclasses.fields(cls)}
        return cls(**{name: _array(name, v) for name, v in given.items() if v is not None})

    def embeds(self, prefix: str) -> Tensors:
        """Return the embeddings whose names start with "" or "negative_", without that."""
        names = ("prompt_embeds", "pooled_prompt_embeds")
        return {n: values for n in names if (values := getattr(self, prefix + n)) is not None}

    def check_fit(self, model: Model, count: int, size: Size) -> None:
        """Raise unless the arrays fit this model's denoiser, for `count` images of this size."""
        if self.latents is not None:
            _check_shape("latents", self.latents, [count, *model.latent_shape(size)])
        width = model.manifest.parts[model.denoiser].interface.get
        widths = {"prompt_embeds": width("encoder_hidden_states", width("prompt_embeds", 0))}
        if pooled := width("text_embeds", width("pooled_projections")):
            widths["pooled_prompt_embeds"] = pooled
        for prefix in ("", "negative_"):
            if (embeds := self.embeds(prefix)) and embeds.keys() != widths.keys():
                raise InputError(
                    f"This model takes {' with '.join(widths)}. Give what `encode` returns.",
                    field=f"{prefix}prompt_embeds",
                )
            for name, values in embeds.items():
                _check_shape(prefix + name, values, [1, *values.shape[1:-1], widths[name]])


@about("reference")
def read_references(model: Model, request: Request) -> tuple[list[Image.Image], Size | None]:
    """Return the references at the sizes that the model reads, and the size that they suggest."""
    if not (given := checked_field("reference", request.reference or ())):
        return [], None
    rules, most = family_of(model).references, model.manifest.most_references
    if not (rules and model.recipe.conditioning.references):
        raise InputError(
            f"{model.folder.name} takes no reference images. Start from one with "
            f"{option('image')}, or use a model that edits, such as flux2-klein."
        )
    if not most:
        raise InputError("A static export takes no reference images. Export without --static.")
    if len(given) > most:
        raise InputError(
            f"{len(given)} references are too many for {model.folder.name}. Use at most {most}."
        )
    images = [read_image(source, model.recipe.latents.has_alpha) for source in given]
    return list(map(rules.fit, images)), rules.size(images)


def check_embeds_stand_alone(model: Model, references: list[Image.Image]) -> None:
    """Raise if the text encoder reads the references, so that embeddings can't be handed over."""
    if references and (rules := family_of(model).references) and rules.are_in_prompt:
        raise InputError(
            "This model encodes a prompt together with its references, so embeddings can't be "
            "used with them. Give `generate` the prompt as text.",
            field="reference",
        )


def add_on_names(request: Request) -> list[tuple[str, str]]:
    """Return the field and the name of each add-on in a request."""
    names = [(field, name) for field in _GROUP_FIELDS for name, _ in getattr(request, field) or ()]
    if request.upscaler not in (None, *RESIZERS):
        names.append(("upscaler", str(request.upscaler)))
    return names


def open_add_ons(model: Model, request: Request) -> dict[str, list[Model]]:
    """Return a request's add-ons by their field, if they suit the model and its provider."""
    exports: dict[str, list[Model]] = {}
    for field, name in add_on_names(request):
        with about(field):
            exports.setdefault(field, []).append(_open_add_on(model, field, name))
    return exports


def _open_add_on(model: Model, field: str, name: str) -> Model:
    kind, family = ADD_ON_FIELDS[field], model.manifest.family
    title = ADD_ON_TITLES[kind]
    if field in _GROUP_FIELDS and kind not in family_of(model).add_ons:
        raise InputError(
            f"Models of the {family} family take no {title}. Leave out {option(field)}, or "
            "choose another model."
        )
    manifest = read_manifest(folder := locate(name))
    if manifest.kind != kind:
        raise InputError(
            f"{folder.name} isn't {_with_article(title)}, but {_with_article(manifest.title)}. "
            "`ortdiffusion models` lists each export with its kind."
        )
    if manifest.family not in (None, family):
        raise InputError(
            f"{folder.name} is {_with_article(title)} for the {manifest.family} family, and "
            f"{model.folder.name} is of the {family} family. Use one that was made for that, or "
            "choose another model."
        )
    add_on = Model(folder, manifest, model.pool, owner=model)
    check_runs_here(add_on)
    return add_on


def _with_article(title: str) -> str:
    return f"{'an' if title[0].lower() in 'aeiou' else 'a'} {title}"


def _array(name: str, given: Any) -> Array:
    rank = _RANKS[name.removeprefix("negative_")]
    try:
        values = np.array(given, np.float32)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.ndim != rank or not values.size or not np.isfinite(values).all():
        raise InputError(
            f"{name} must be an array of finite numbers, with {rank} axes.", field=name
        )
    return values


def _check_shape(name: str, values: Array, shape: list[int]) -> None:
    if list(values.shape) != shape:
        raise InputError(f"{name} has the shape {list(values.shape)}. Give it {shape}.", field=name)
