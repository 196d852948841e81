"""The picture that img2img and inpainting start from."""

import logging
import math
from dataclasses import dataclass, replace
from typing import NoReturn, cast

import numpy as np
from PIL import Image, ImageFilter

from ortdiffusion.errors import InputError, flag_text
from ortdiffusion.manifest import Recipe
from ortdiffusion.runtime.arrays import Array, Size
from ortdiffusion.runtime.request.inputs import read_mask, read_picture
from ortdiffusion.runtime.request.outpainting import Margins, extended
from ortdiffusion.runtime.request.region import Region
from ortdiffusion.runtime.request.request import MAX_SIDE, Request
from ortdiffusion.transparency import blended

log = logging.getLogger(__name__)

_LARGEST_AREA = 2.25  # times the model's own: beyond that, models draw things twice
_NEED_A_MASK = ("mask_blur", "mask_padding")


@dataclass(frozen=True)
class SourceImage:
    picture: Image.Image  # with the margins of --outpaint
    mask: Image.Image | None = None
    shown: Image.Image | None = None  # how much of the repainting shows, if that isn't the mask
    region: Region | None = None  # the part that is drawn, if that isn't all of it

    @classmethod
    def of(cls, request: Request, keeps_alpha: bool = False) -> "SourceImage | None":
        _check_options(request)
        if request.image is None:
            return None
        picture, shown = read_picture(request.image, keeps_alpha), None
        mask = None if request.mask is None else read_mask(request.mask, picture)
        blur, padding = request.mask_blur, request.mask_padding
        margins = Margins(*cast("tuple[int, ...]", request.outpaint)) if request.outpaint else None
        # Blur, padding and margins count the picture's pixels, whatever size the mask has.
        if mask and (blur or padding is not None or margins):
            if not (margins and mask.size == margins.around(picture.size)):
                mask = mask.resize(picture.size, Image.Resampling.BILINEAR)
            mask = mask.filter(ImageFilter.GaussianBlur(blur or 0))
        if margins:
            picture, mask, shown = extended(picture, mask, margins, blur)
        if mask is None or padding is None:
            return cls(picture, mask, shown)
        marked = Region(*mask.getbbox() or refuse_empty_mask(request, "a pixel"))
        return cls(picture, mask, shown, marked.padded(padding, Size(*picture.size)))

    def size_for(self, request: Request, recipe: Recipe) -> Size:
        """Return the size to draw: the picture's, scaled to the request or to the model."""
        size, own = Size(*self.picture.size), Size(recipe.defaults.width, recipe.defaults.height)
        if self.region:
            return scaled_to(own, request, recipe.side_multiple)
        times_own = math.prod(size) / math.prod(own)
        scale = 1 / math.sqrt(times_own) if times_own > _LARGEST_AREA else 1.0
        return scaled_to(size, request, recipe.side_multiple, scale)

    def drawn_at(self, size: Size) -> "SourceImage":
        """Return it with its region grown to the proportions of this size."""
        region = self.region and self.region.shaped_like(size, Size(*self.picture.size))
        return replace(self, region=region)

    def warn_if_scaled_down(self, title: str, size: Size, multiple: int, remedy: str) -> None:
        """Rounding a side down to the model's multiple goes unremarked."""
        own = self.region.size if self.region else self.picture.size
        if any(side >= drawn + multiple for side, drawn in zip(own, size, strict=True)):
            title = "masked region" if self.region else title
            back = ", and what is repainted is enlarged again" if self.mask else ""
            message = "The %s is scaled down from %d x %d to %d x %d%s. %s"
            log.warning(message, title, *own, *size, back, remedy)

    def resized(self, size: Size) -> Image.Image:
        return self._drawn_part(self.picture, size)

    def repainted(self, size: Size) -> Array:
        """Return the mask as [1, 1, height, width] of booleans."""
        mask = self.mask or Image.new("L", size, 255)
        return (np.asarray(self._drawn_part(mask, size)) > 127)[None, None]

    def composite(self, drawn: Image.Image) -> Image.Image:
        """For inpainting, return the picture at its own size, changed only under the mask."""
        if self.mask is None:
            return drawn
        size = self.picture.size
        if self.region:
            drawn = self.region.pasted_into(self.picture, drawn)
        mask = (self.shown or self.mask).resize(size, Image.Resampling.BILINEAR)
        return blended(drawn.resize(size, Image.Resampling.LANCZOS), self.picture, mask)

    def _drawn_part(self, image: Image.Image, size: Size) -> Image.Image:
        if self.region:
            return self.region.cut_from(image, size)
        return image.resize(size, Image.Resampling.LANCZOS)


def scaled_to(size: Size, request: Request, multiple: int, scale: float = 1) -> Size:
    """Return the size scaled to a side that the request gives, or else by `scale`."""
    scale = (request.width or 0) / size.width or (request.height or 0) / size.height or scale
    return Size(*(min(side, MAX_SIDE) for side in size.scaled(scale, multiple)))


def refuse_empty_mask(request: Request, least: str) -> NoReturn:
    if request.outpaint:
        raise InputError(
            f"At the size that is drawn, no margin of --outpaint is as wide as {least}. Widen one."
        )
    blur = ", or lower --mask-blur" if request.mask_blur else ""
    raise InputError(
        f"The mask marks nothing as wide as {least}. Paint white where the picture is to "
        f"change{blur}."
    )


def _check_options(request: Request) -> None:
    has_mask = request.mask is not None or request.outpaint is not None
    for name in ("mask", "strength", "outpaint", *_NEED_A_MASK):
        if getattr(request, name) is None:
            continue
        flag, lacks_mask = flag_text(name), name in _NEED_A_MASK and not has_mask
        if request.image is None:
            also = " and --mask FILE" if lacks_mask else ""
            raise InputError(f"{flag} needs a picture to start from. Add --image FILE{also}.")
        if lacks_mask:
            raise InputError(f"{flag} needs a part to repaint. Add --mask FILE, or --outpaint.")
