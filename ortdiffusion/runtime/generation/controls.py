"""A request's ControlNets and IP-Adapters: each with its picture, scale and span of steps."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Size
from ortdiffusion.errors import InputError, SetupError, install_command, suggestion
from ortdiffusion.imaging.inputs import ImageLike, read_map, read_picture
from ortdiffusion.imaging.outlines import as_edge_map
from ortdiffusion.manifest import ADD_ON_TITLES, AddOnKind
from ortdiffusion.messages import as_flag
from ortdiffusion.options import NONE
from ortdiffusion.request import Request, canny_thresholds
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models import FAMILIES
from ortdiffusion.runtime.models.family import AddOnRules, AddOnUse
from ortdiffusion.runtime.source_image import SourceImage
from ortdiffusion.transparency import laid_on

log = logging.getLogger(__name__)

OpenAddOn: TypeAlias = Callable[[str, AddOnKind], Model]
_SAME_SHAPE = 1.05  # a picture that is stretched less than this goes unremarked
# A ControlNet's weights don't say what it follows, but its mode or its name often does.
_FOLLOWS_EDGES = re.compile(
    r"canny|line.?art|scribble|sketch|(?<![a-z])((soft|any)?edges?|hed|mlsd)(?![a-z])"
)
_FOLLOWS_PHOTO = re.compile(r"(?<![a-z])tile|paint|shuffle|blur")
_FOLLOWS_SHADES = re.compile(r"depth|normal|seg|pose|qr|bright|illum|colou?r|gr[ae]y")
# Each kind's field in `Request`, its pictures' field, and those that hold a setting for each.
_FIELDS: dict[AddOnKind, tuple[str, ...]] = {
    "controlnet": (
        *("controlnet", "control_image"),
        *("control_mode", "control_prep", "control_start", "control_end"),
    ),
    "ip-adapter": ("ip_adapter", "ip_image"),
}


class _Control(NamedTuple):
    use: AddOnUse  # whose picture is still as it was given
    thresholds: tuple[int, int] | None = None  # for finding its edges


@dataclass(frozen=True)
class Controls:
    """Those with a scale of 0 are left out, so that they cost nothing and change nothing."""

    request: Request  # with each scale filled in
    _controls: Sequence[_Control] = ()
    source: SourceImage | None = None  # a control image covers it, and is cut to the same region

    @classmethod
    def of(cls, model: Model, request: Request, open_add_on: OpenAddOn) -> "Controls":
        controls: list[_Control] = []
        for kind, (field, *_) in _FIELDS.items():
            rows = _paired(request, kind)
            if rows and kind not in FAMILIES[str(model.manifest.family)].add_ons:
                raise InputError(
                    f"Models of the {model.manifest.family} family take no {ADD_ON_TITLES[kind]}. "
                    f"Leave out {as_flag(field)}, or choose another model with -m."
                )
            read = [_read(open_add_on(name, kind), *row) for (name, *row) in rows]
            if read:
                rules_of(model, kind).edit(model, [each.use.model for each in read])
                scaled = [(row[0], each.use.scale) for row, each in zip(rows, read, strict=True)]
                request = replace(request, **dict[str, Any]({field: scaled}))
            controls += [each for each in read if each.use.scale]
        return cls(_with_least_steps(model, request, [use for use, _ in controls]), controls)

    @property
    def picture(self) -> Image.Image | None:
        """The first control image, whose shape the drawing has by default."""
        return next((use.picture for use, _ in self._controls if _is_controlnet(use)), None)

    def uses(self, size: Size) -> list[AddOnUse]:
        """Return them for a pass of this size."""
        return [
            use._replace(picture=_fitted(use.picture, size, thresholds, self.source))
            if _is_controlnet(use)
            else use
            for use, thresholds in self._controls
        ]

    def applied_to(self, model: Model) -> Model:
        """Return the model whose denoiser has inputs for them."""
        kinds = by_kind([use for use, _ in self._controls]).items()
        edits = [rules_of(model, k).edit(model, [each.model for each in uses]) for k, uses in kinds]
        return model.edited(edits) if edits else model


def rules_of(model: Model, kind: str) -> AddOnRules:
    return FAMILIES[str(model.manifest.family)].add_ons[kind]


def by_kind(uses: Sequence[AddOnUse]) -> dict[str, list[AddOnUse]]:
    return {kind: list(group) for kind, group in groupby(uses, lambda u: u.model.manifest.kind)}


def scales_at_each_step(uses: Sequence[AddOnUse], total: int) -> list[tuple[float, ...]]:
    """Return each add-on's scale, or 0 at a step that isn't wholly inside its span."""

    def scale(use: AddOnUse, index: int) -> float:
        start, end = use.span
        return use.scale if start <= index / total and (index + 1) / total <= end else 0.0

    for use in uses:
        if not any(scale(use, index) for index in range(total)):
            raise InputError(
                f"From {use.span[0]:g} to {use.span[1]:g}, {use.model.folder.name} gets none of "
                f"{total} steps. Use more steps, a lower --control-start or a higher --control-end."
            )
    return [tuple(scale(use, index) for use in uses) for index in range(total)]


def _with_least_steps(model: Model, request: Request, uses: Sequence[AddOnUse]) -> Request:
    """Fill in the steps, if none were asked for and an add-on needs more than the model's own."""
    needs = (rules_of(model, use.model.manifest.kind).least_steps(use.model) for use in uses)
    if request.steps is None and (least := max(needs, default=1)) > model.recipe.defaults.steps:
        return replace(request, steps=least)
    return request


def _paired(request: Request, kind: AddOnKind) -> list[tuple[Any, ...]]:
    """Return each add-on's name, scale, picture and settings. One setting serves all of them."""
    fields, title = _FIELDS[kind], ADD_ON_TITLES[kind]
    choices, pictures, *settings = (getattr(request, name) or () for name in fields)
    if not choices:
        if given := next((name for name in fields if getattr(request, name)), None):
            raise InputError(
                f"{as_flag(given)} needs a model to act on. Add {as_flag(fields[0])} MODEL."
            )
        return []
    if len(pictures) != len(choices):
        raise InputError(
            f"Each {title} needs one picture, and {len(pictures) or 'none'} came for "
            f"{len(choices)}. Give a {as_flag(fields[1])} FILE for each "
            f"{as_flag(fields[0])}, in order."
        )
    for name, values in zip(fields[2:], settings, strict=True):
        if len(values) not in (0, 1, len(choices)):
            raise InputError(
                f"{as_flag(name)} has {len(values)} values, and {as_flag(fields[0])} has "
                f"{len(choices)}. Give one value for all of them, or one for each."
            )
    return [
        (
            *choice,
            pictures[n],
            *(values[n % len(values)] if values else None for values in settings),
        )
        for n, choice in enumerate(choices)
    ]


def _read(
    model: Model,
    scale: float | None,
    source: Any,
    mode: str | None = None,
    preparation: str | None = None,
    start: float | None = None,
    end: float | None = None,
) -> _Control:
    add_on, thresholds = model.manifest.add_on, canny_thresholds(preparation)
    is_canny = thresholds is not None
    assert add_on is not None
    span = (start or 0.0, 1.0 if end is None else end)
    if span[0] >= span[1]:
        raise InputError(
            f"--control-start is {span[0]:g}, and must be below --control-end, {span[1]:g}. "
            "Change one of them."
        )
    number = _mode_number(model, add_on.modes, None if mode == NONE else mode, is_canny)
    if add_on.kind == "controlnet" and not is_canny:
        names = f"{model.folder.name} {model.manifest.source}".lower()
        picture = _control_image(source, names if number is None else add_on.modes[number])
    else:
        picture = read_picture(source)
    scale = add_on.scale if scale is None else scale
    return _Control(AddOnUse(model, picture, scale, number, span), thresholds)


def _control_image(source: ImageLike, follows: str) -> Image.Image:
    """Read a control image for the ControlNet of this mode or name. Clear parts become black."""
    is_for_edges = bool(_FOLLOWS_EDGES.search(follows))
    if not is_for_edges and _FOLLOWS_PHOTO.search(follows):
        return laid_on("black", read_picture(source, keeps_alpha=True))
    image = read_map(source)
    may_be_edges = is_for_edges or not _FOLLOWS_SHADES.search(follows)
    if may_be_edges and (edges := as_edge_map(image, is_for_edges)):
        log.warning("The control image has dark lines, so it is turned into white ones on black.")
        return edges
    return laid_on("black", image)


def _mode_number(model: Model, modes: list[str], mode: str | None, is_canny: bool) -> int | None:
    name = model.folder.name
    if not modes:
        if mode:
            raise InputError(
                f"{name} has no modes, so it lacks {mode!r}. Leave out --control-mode, or among "
                f"several ControlNets give it {NONE!r}."
            )
        return None
    mode = mode or ("canny" if is_canny else None)
    if mode is None:
        raise InputError(
            f"{name} is a union ControlNet, and must be told what its picture shows. Add "
            f"--control-mode with one of: {', '.join(modes)}."
        )
    if mode not in modes:
        raise InputError(f"{name} lacks the mode {mode!r}. {suggestion('', modes)}")
    return modes.index(mode)


def _fitted(
    picture: Image.Image, size: Size, thresholds: tuple[int, int] | None, source: SourceImage | None
) -> Image.Image:
    region = source.region if source else None
    whole = Size(*source.picture.size) if source and region else size
    stretch = picture.width * whole.height / (picture.height * whole.width)
    if not 1 / _SAME_SHAPE <= stretch <= _SAME_SHAPE:
        message = "The control image is stretched from %d x %d to %d x %d. Crop it to that shape."
        log.warning(message, *picture.size, *whole)
    picture = picture.resize(whole, Image.Resampling.LANCZOS)
    picture = region.cut_from(picture, size) if region else picture
    picture = _canny(picture, thresholds) if thresholds else picture
    if not np.ptp(np.asarray(picture), (0, 1)).any():
        cause = "has no edges" if thresholds else "is one flat colour. Draw in white on black"
        log.warning("The control image gives the ControlNet nothing to follow: it %s.", cause)
    return picture


def _canny(picture: Image.Image, thresholds: tuple[int, int]) -> Image.Image:
    try:
        import cv2
    except ImportError as error:
        raise SetupError(
            f"--control-prep canny needs OpenCV. Run {install_command('canny')}."
        ) from error
    return Image.fromarray(cv2.Canny(np.asarray(picture), *thresholds)).convert("RGB")


def _is_controlnet(use: AddOnUse) -> bool:
    return use.model.manifest.kind == "controlnet"
