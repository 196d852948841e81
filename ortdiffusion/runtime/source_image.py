"""The picture that img2img and inpainting start from."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, cast

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError
from ortdiffusion.imaging.inputs import read_mask, read_picture
from ortdiffusion.manifest import Recipe
from ortdiffusion.messages import as_flag
from ortdiffusion.options import MAX_SIDE
from ortdiffusion.request import Request
from ortdiffusion.transparency import blended

log = logging.getLogger(__name__)


_LANCZOS = Image.Resampling.LANCZOS


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    def padded(self, padding: int, picture: Size) -> "Region":
        left, top = max(self.left - padding, 0), max(self.top - padding, 0)
        right, bottom = self.right + padding, self.bottom + padding
        return Region(left, top, min(right, picture.width), min(bottom, picture.height))

    def shaped_like(self, shape: Size, picture: Size) -> "Region":
        """Return it grown to these proportions, as far as the picture reaches."""
        (width, height), ratio = self.size, shape.width / shape.height
        if width / height > ratio:
            top, bottom = _grown(self.top, self.bottom, width / ratio, picture.height)
            return self._replace(top=top, bottom=bottom)
        left, right = _grown(self.left, self.right, height * ratio, picture.width)
        return self._replace(left=left, right=right)

    def cut_from(self, picture: Image.Image, size: Size) -> Image.Image:
        """Return this part at `size`. Where their proportions differ, its edges fill the rest."""
        part = picture.crop(self)
        width, height = _in_proportion(self.size, size, covers=False)
        part = part.resize((width, height), _LANCZOS)
        left, top = size.width // 2 - width // 2, size.height // 2 - height // 2
        whole = Image.new(picture.mode, size)
        whole.paste(part, (left, top))
        for edge in (0, 1):
            if top:
                line = (0, edge * height, width, edge * height)
                whole.paste(part.resize((width, top), box=line), (0, edge * (top + height)))
            if left:
                line = (edge * width, 0, edge * width, height)
                whole.paste(part.resize((left, height), box=line), (edge * (left + width), 0))
        return whole

    def pasted_into(self, picture: Image.Image, drawn: Image.Image) -> Image.Image:
        """Return the picture with `drawn` in this part. It undoes `cut_from`."""
        own, whole = self.size, picture.copy()
        width, height = _in_proportion(Size(*drawn.size), own, covers=True)
        left, top = width // 2 - own.width // 2, height // 2 - own.height // 2
        middle = (left, top, left + own.width, top + own.height)
        whole.paste(drawn.resize((width, height), _LANCZOS).crop(middle), self)
        return whole


def _grown(start: int, end: int, wanted: float, limit: int) -> tuple[int, int]:
    """Lengthen a span at both ends, and move it back to between 0 and `limit`."""
    extra = int(wanted - (end - start))
    length = min(end - start + extra, limit)
    start = min(max(start - extra // 2, 0), limit - length)
    return start, start + length


def _in_proportion(size: Size, frame: Size, covers: bool) -> Size:
    """Return the size scaled to just cover the frame, or else to just fit inside it."""
    is_wider = size.width * frame.height > frame.width * size.height
    if is_wider == covers:
        return Size(max(size.width * frame.height // size.height, 1), frame.height)
    return Size(frame.width, max(size.height * frame.width // size.width, 1))


# As shares of the extended picture's longer side.
_SEAM, _FILL_BLUR = 1 / 64, 1 / 24


class Margins(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    def around(self, size: Sequence[int]) -> Size:
        """Return the extended size. Raise if it is the same, or too large."""
        if not any(self):
            raise InputError("All four margins of --outpaint are 0. Raise one, or leave it out.")
        width, height = self.left + size[0] + self.right, self.top + size[1] + self.bottom
        if max(width, height) > MAX_SIDE:
            raise InputError(
                f"--outpaint would make the picture {width} x {height}, and a side can have at "
                f"most {MAX_SIDE} pixels. Use smaller margins, or a smaller picture."
            )
        return Size(width, height)


def extended(
    picture: Image.Image, mask: Image.Image | None, margins: Margins, seam: int | None
) -> tuple[Image.Image, Image.Image, Image.Image]:
    """Return the extended picture, what is repainted, and how much of the repainting shows.

    The margins start as the colours of the picture's edges, blurred. The seam lies in the margins,
    so that the picture keeps every pixel. `mask` has the picture's size, or the extended one.
    """
    size = margins.around(picture.size)
    seam = round(max(size) * _SEAM) if seam is None else seam
    mask = mask or Image.new("L", picture.size)
    mask = mask if mask.size == size else _with_edges(mask, margins)
    fade, edges = _fade(margins, picture.size, seam), _with_edges(picture, margins)
    by_opacity = edges.convert("RGBa") if edges.mode == "RGBA" else edges
    blurred = by_opacity.filter(ImageFilter.GaussianBlur(max(size) * _FILL_BLUR))
    repainted = ImageChops.lighter(mask, _fade(margins, picture.size, 0))
    start = blended(blurred.convert(edges.mode), edges, fade)
    return start, repainted, ImageChops.lighter(mask, fade)


def _with_edges(image: Image.Image, margins: Margins) -> Image.Image:
    levels = np.asarray(image)
    widths = [(margins.top, margins.bottom), (margins.left, margins.right), (0, 0)]
    return Image.fromarray(np.pad(levels, widths[: levels.ndim], "edge"))


def _fade(margins: Margins, size: tuple[int, int], seam: int) -> Image.Image:
    """Return black over the picture, rising to white in `seam` pixels or half of a margin."""

    def rise(margin: int) -> Array:
        shares = np.arange(1, margin + 1) / (min(seam, margin // 2) + 1)
        levels: Array = np.ceil(np.minimum(shares, 1) * 255)
        return levels

    def line(before: int, inside: int, after: int) -> Array:
        return np.concatenate([rise(before)[::-1], np.zeros(inside), rise(after)]).astype(np.uint8)

    across, down = (
        line(margins.left, size[0], margins.right),
        line(margins.top, size[1], margins.bottom),
    )
    return Image.fromarray(np.maximum(across, down[:, None]))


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
        flag, lacks_mask = as_flag(name), name in _NEED_A_MASK and not has_mask
        if request.image is None:
            also = " and --mask FILE" if lacks_mask else ""
            raise InputError(f"{flag} needs a picture to start from. Add --image FILE{also}.")
        if lacks_mask:
            raise InputError(f"{flag} needs a part to repaint. Add --mask FILE, or --outpaint.")
