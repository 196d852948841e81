"""A request with its defaults filled in and its passes laid out, before any graph has run."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import Image

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError
from ortdiffusion.manifest import Recipe
from ortdiffusion.request import MAX_TOTAL_PIXELS, Request, as_request, check_side
from ortdiffusion.runtime.generation.controls import Controls, OpenAddOn
from ortdiffusion.runtime.generation.hires import HIRES_WORDING, Enlarger, as_img2img, check_hires
from ortdiffusion.runtime.generation.passes import Pass as Pass
from ortdiffusion.runtime.generation.passes import Wording, plan_passes
from ortdiffusion.runtime.generation.references import (
    ReferenceImages,
    read_references,
    with_source,
)
from ortdiffusion.runtime.generation.source_image import SourceImage, scaled_to
from ortdiffusion.runtime.generation.supplied import Supplied, check_shape
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.safety import Filter

_REFINER_START = 0.8
_IMG2IMG_STRENGTH, _OUTPAINT_STRENGTH = 0.75, 0.8


class Hires(NamedTuple):
    """How the images are enlarged, and the img2img that then redraws each."""

    enlarger: Enlarger
    plan: "RunPlan"


@dataclass(frozen=True)
class RunPlan:
    request: Request  # with every default filled in
    seeds: list[int]
    source: SourceImage | None
    supplied: Supplied
    passes: list[Pass]
    references: Sequence[Image.Image] = ()  # fitted
    filters: Sequence[Filter] = ()  # an image that any of them flags is withheld
    hires: Hires | None = None
    is_second: bool = False  # whether it is the plan in another's `hires`
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its exports, by name

    @property
    def size(self) -> Size:
        return self.passes[0].size

    @property
    def last(self) -> "RunPlan":
        """The plan that finishes the images."""
        return self.hires.plan if self.hires else self

    @property
    def image_size(self) -> Size:
        source = self.source
        return Size(*source.picture.size) if source and source.mask else self.last.size

    @property
    def refiner(self) -> str | None:
        """Its name, if one takes part."""
        return self.passes[-1].model.folder.name if self.passes[1:] else None


def plan_run(
    models: Sequence[Model],
    request: Request,
    prompt: str,
    supplied: Supplied,
    open_add_on: OpenAddOn,
) -> RunPlan:
    """Check all that needs no graph. `prompt` is the request's, without its LoRA tags."""
    base, *refiners = models
    recipe, request = base.recipe, check_hires(request, models)
    source = SourceImage.of(request, recipe.latents.has_alpha)
    if request.refiner_start is not None and not refiners:
        raise InputError("A refiner start needs a refiner. Add --refiner MODEL.")
    controls = Controls.of(base, _with_defaults(request, recipe, bool(refiners)), open_add_on)
    asked, references = controls.request, read_references(base, request)
    shape = source or (SourceImage(controls.picture) if controls.picture else None)
    size = _size(asked, base, shape, references, supplied)
    source = source and source.drawn_at(size)
    controls = replace(controls, source=source)
    request, passes = plan_passes(models, asked, prompt, size, controls, Wording())
    _check_supplied(supplied, request.count, size, base)
    seeds = [((request.seed or 0) + offset) % 2**64 for offset in range(request.count)]
    pictures = with_source(base, references.fitted, source, size)
    plan = RunPlan(request, seeds, source, supplied, passes, pictures)
    if request.hires:
        plan = _with_hires(plan, models, prompt, controls, open_add_on)
    _check_count(request.count, plan.image_size, plan.last.size)
    if shape and not (asked.width or asked.height):
        _warn_if_scaled_down(source or shape, "picture" if source else "control image", size, base)
    return plan


def _with_hires(
    first: RunPlan, models: Sequence[Model], prompt: str, controls: Controls, open_: OpenAddOn
) -> RunPlan:
    """Add the second plan, and fill the settings that it took into the request."""
    enlarger = Enlarger.of(models[0], first.request, first.size, open_)
    asked = as_img2img(replace(first.request, fast=controls.request.fast), models[0].recipe)
    second, passes = plan_passes(models, asked, prompt, enlarger.size, controls, HIRES_WORDING)
    supplied = replace(first.supplied, latents=None)
    plan = RunPlan(second, first.seeds, None, supplied, passes, first.references, is_second=True)
    settled = {"hires_steps": second.steps, "hires_strength": second.strength}
    request = as_request(first.request, settled | {"fast": first.request.fast or second.fast})
    return replace(first, request=request, hires=Hires(enlarger, plan))


def _with_defaults(request: Request, recipe: Recipe, has_refiner: bool) -> Request:
    """Fill the fields for which 0 is a value like any other."""
    defaults = {"seed": secrets.randbits(32), "guidance": recipe.defaults.guidance}
    if request.image is not None:
        defaults["strength"] = _default_strength(request, recipe)
    if has_refiner:
        defaults["refiner_start"] = _REFINER_START
    return as_request(request, {n: v for n, v in defaults.items() if getattr(request, n) is None})


def _default_strength(request: Request, recipe: Recipe) -> float:
    if request.mask is not None:
        return 1.0
    if request.outpaint is None:
        return _IMG2IMG_STRENGTH
    # From pure noise, a model that wasn't trained to inpaint gives the margins other colours.
    has_one_step = (request.steps or recipe.defaults.steps) == 1
    return 1.0 if recipe.is_inpainting or has_one_step else _OUTPAINT_STRENGTH


def _size(
    request: Request,
    model: Model,
    source: SourceImage | None,
    references: ReferenceImages,
    supplied: Supplied,
) -> Size:
    recipe = model.recipe
    width, height = recipe.defaults.width, recipe.defaults.height
    if supplied.latents is not None:
        height, width = (n * recipe.latents.downscale for n in supplied.latents.shape[2:])
    elif source and not model.manifest.static:
        width, height = source.size_for(request, recipe)
    elif references.size:
        width, height = scaled_to(references.size, request, recipe.side_multiple)
    size = Size(request.width or width, request.height or height)
    for name, side in size._asdict().items():
        check_side(name, side, recipe.side_multiple)
    return size


def _warn_if_scaled_down(picture: SourceImage, title: str, size: Size, model: Model) -> None:
    remedy = "--width chooses another size"
    if model.manifest.static:
        remedy = "An export without --static draws other sizes"
    if picture.mask and not picture.region:
        remedy += ", and --mask-padding draws only the masked region"
    picture.warn_if_scaled_down(title, size, model.recipe.side_multiple, f"{remedy}.")


def _check_count(count: int, *sizes: Size) -> None:
    if count > (most := MAX_TOTAL_PIXELS // max(width * height for width, height in sizes)):
        raise InputError(
            f"One request holds at most {most} images of that size. Lower --count, or use "
            "`ortdiffusion batch`."
        )


def _check_supplied(supplied: Supplied, count: int, size: Size, model: Model) -> None:
    if supplied.latents is not None:
        check_shape("latents", supplied.latents, [count, *model.latent_shape(size)])
    supplied.check_embeds(model.manifest.parts[model.denoiser].interface)
