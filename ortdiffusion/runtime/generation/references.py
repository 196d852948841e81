"""The pictures that an editing model looks at while it draws."""

from typing import NamedTuple

from PIL import Image

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError
from ortdiffusion.imaging import read_picture
from ortdiffusion.request import Request, checked_field
from ortdiffusion.runtime.generation.source_image import SourceImage
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES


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
