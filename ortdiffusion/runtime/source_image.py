"""The image that img2img, inpainting and outpainting start from, with its mask."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, TypeAlias, cast

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ortdiffusion.arrays import Array, Size
from ortdiffusion.errors import InputError, about
from ortdiffusion.imaging import read_image, read_mask
from ortdiffusion.imaging.colour import blended
from ortdiffusion.manifest import Recipe
from ortdiffusion.messages import option, warn
from ortdiffusion.options import FIELDS, MAX_SIDE
from ortdiffusion.request import Request
from ortdiffusion.runtime.model import Model

Margins: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom

_LANCZOS = Image.Resampling.LANCZOS
_SEAM, _FILL_BLUR = 1 / 64, 1 / 24  # as shares of the extended image's longer side
_LARGEST_AREA = 2.25  # times the model's own: beyond that, models repeat their subjects


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    def padded(self, padding: int, image: Size) -> "Region":
        left, top = max(self.left - padding, 0), max(self.top - padding, 0)
        right, bottom = self.right + padding, self.bottom + padding
        return Region(left, top, min(right, image.width), min(bottom, image.height))

    def shaped_like(self, shape: Size, image: Size) -> "Region":
        """Return the region grown to these proportions, as far as the image reaches."""
        (width, height), ratio = self.size, shape.width / shape.height
        if width / height > ratio:
            top, bottom = _grown(self.top, self.bottom, width / ratio, image.height)
            return self._replace(top=top, bottom=bottom)
        left, right = _grown(self.left, self.right, height * ratio, image.width)
        return self._replace(left=left, right=right)

    def cut_from(self, image: Image.Image, size: Size) -> Image.Image:
        """Return this part at `size`. Where their proportions differ, its edges fill the rest."""
        part = image.crop(self)
        width, height = _in_proportion(self.size, size, covers=False)
        part = part.resize((width, height), _LANCZOS)
        left, top = size.width // 2 - width // 2, size.height // 2 - height // 2
        whole = Image.new(image.mode, size)
        whole.paste(part, (left, top))
        for edge in (0, 1):
            if top:
                line = (0, edge * height, width, edge * height)
                whole.paste(part.resize((width, top), box=line), (0, edge * (top + height)))
            if left:
                line = (edge * width, 0, edge * width, height)
                whole.paste(part.resize((left, height), box=line), (edge * (left + width), 0))
        return whole

    def pasted_into(self, image: Image.Image, generated: Image.Image) -> Image.Image:
        """Return the image with `generated` in this part. It undoes `cut_from`."""
        own, whole = self.size, image.copy()
        width, height = _in_proportion(Size(*generated.size), own, covers=True)
        left, top = width // 2 - own.width // 2, height // 2 - own.height // 2
        middle = (left, top, left + own.width, top + own.height)
        whole.paste(generated.resize((width, height), _LANCZOS).crop(middle), self)
        return whole


@dataclass(frozen=True)
class SourceImage:
    image: Image.Image  # with the margins of `outpaint`
    field: str = "image"  # the option that gave it
    mask: Image.Image | None = None
    shown: Image.Image | None = None  # how much of the repainting shows, if that isn't the mask
    region: Region | None = None  # the part that is generated, if that isn't all of it

    @classmethod
    def of(cls, request: Request, keeps_alpha: bool = False) -> "SourceImage | None":
        if request.image is None:
            return None
        with about("image"):
            image, shown = read_image(request.image, keeps_alpha), None
        with about("mask"):
            mask = None if request.mask is None else read_mask(request.mask, image)
        blur, padding = request.mask_blur, request.mask_padding
        margins = cast(Margins | None, request.outpaint)
        # Blur, padding and margins count the image's pixels, whatever size the mask has.
        if mask and (blur or padding is not None or margins):
            if not (margins and mask.size == _extended_size(image, margins)):
                mask = mask.resize(image.size, Image.Resampling.BILINEAR)
            mask = mask.filter(ImageFilter.GaussianBlur(blur or 0))
        if margins:
            image, mask, shown = _extended(image, mask, margins, blur)
        region = None
        if mask and padding is not None:
            marked = Region(*mask.getbbox() or refuse_empty_mask(request, "a pixel"))
            region = marked.padded(padding, Size(*image.size))
        return cls(image, mask=mask, shown=shown, region=region)

    def size_for(self, request: Request, recipe: Recipe) -> Size:
        """Return the size to generate: the image's, scaled to the request or to the model."""
        size, own = Size(*self.image.size), Size(recipe.defaults.width, recipe.defaults.height)
        if self.region:
            return scaled_to(own, request, recipe.side_multiple)
        times_own = math.prod(size) / math.prod(own)
        scale = 1 / math.sqrt(times_own) if times_own > _LARGEST_AREA else 1.0
        return scaled_to(size, request, recipe.side_multiple, scale)

    def for_size(self, size: Size) -> "SourceImage":
        """Return the source with its region grown to the proportions of this size."""
        region = self.region and self.region.shaped_like(size, Size(*self.image.size))
        return replace(self, region=region)

    def warn_if_scaled_down(self, size: Size, model: Model) -> None:
        """Warn if the image is generated at a smaller size, by more than rounding its sides."""
        width, height = self.region.size if self.region else self.image.size
        if max(width - size.width, height - size.height) < model.recipe.side_multiple:
            return
        remedy = f"{option('width')} chooses another size"
        if model.manifest.static:
            remedy = "An export without --static generates other sizes"
        if self.mask and not self.region:
            remedy += f", and {option('mask_padding')} generates only the masked region"
        title = "masked region" if self.region else FIELDS[self.field].label.lower()
        back = ", and what is repainted is enlarged again" if self.mask else ""
        warn(
            f"The {title} is scaled down from {width} x {height} to {size.width} x {size.height}"
            f"{back}. {remedy}.",
            "mask" if self.region else self.field,
        )

    def resized(self, size: Size) -> Image.Image:
        return self._generated_part(self.image, size)

    def repainted(self, size: Size) -> Array:
        """Return the mask as [1, 1, height, width] of booleans."""
        mask = self.mask or Image.new("L", size, 255)
        return (np.asarray(self._generated_part(mask, size)) > 127)[None, None]

    def composite(self, generated: Image.Image) -> Image.Image:
        """For inpainting, return the image at its own size, changed only under the mask."""
        if self.mask is None:
            return generated
        size = self.image.size
        if self.region:
            generated = self.region.pasted_into(self.image, generated)
        mask = (self.shown or self.mask).resize(size, Image.Resampling.BILINEAR)
        return blended(generated.resize(size, _LANCZOS), self.image, mask)

    def _generated_part(self, image: Image.Image, size: Size) -> Image.Image:
        if self.region:
            return self.region.cut_from(image, size)
        return image.resize(size, _LANCZOS)


def scaled_to(size: Size, request: Request, multiple: int, scale: float = 1) -> Size:
    """Return the size scaled to a side that the request gives, or else by `scale`."""
    scale = (request.width or 0) / size.width or (request.height or 0) / size.height or scale
    return Size(*(min(side, MAX_SIDE) for side in size.scaled(scale, multiple)))


def refuse_empty_mask(request: Request, least: str) -> NoReturn:
    if request.outpaint:
        raise InputError(
            f"At the size that is generated, no margin of {option('outpaint')} is as wide as "
            f"{least}. Widen one.",
            field="outpaint",
        )
    blur = f", or lower {option('mask_blur')}" if request.mask_blur else ""
    raise InputError(
        f"The mask marks nothing as wide as {least}. Paint white where the image is to "
        f"change{blur}.",
        field="mask",
    )


def _extended(
    image: Image.Image, mask: Image.Image | None, margins: Margins, seam: int | None
) -> tuple[Image.Image, Image.Image, Image.Image]:
    """Return the extended image, what is repainted, and how much of the repainting shows.

    The margins start as the colours of the image's edges, blurred. The seam lies in the margins,
    so that the image keeps every pixel. `mask` has the image's size, or the extended one.
    """
    size = _extended_size(image, margins)
    seam = round(max(size) * _SEAM) if seam is None else seam
    mask = mask or Image.new("L", image.size)
    mask = mask if mask.size == size else _with_edges(mask, margins)
    fade, edges = _fade(margins, image.size, seam), _with_edges(image, margins)
    by_opacity = edges.convert("RGBa") if edges.mode == "RGBA" else edges
    blurred = by_opacity.filter(ImageFilter.GaussianBlur(max(size) * _FILL_BLUR))
    repainted = ImageChops.lighter(mask, _fade(margins, image.size, 0))
    start = blended(blurred.convert(edges.mode), edges, fade)
    return start, repainted, ImageChops.lighter(mask, fade)


@about("outpaint")
def _extended_size(image: Image.Image, margins: Margins) -> Size:
    (left, top, right, bottom), outpaint = margins, option("outpaint")
    if not any(margins):
        raise InputError(f"All four margins of {outpaint} are 0. Raise one, or leave it out.")
    width, height = left + image.width + right, top + image.height + bottom
    if max(width, height) > MAX_SIDE:
        raise InputError(
            f"{outpaint} would make the image {width} x {height}, and a side can have at most "
            f"{MAX_SIDE} pixels. Use smaller margins, or a smaller image."
        )
    return Size(width, height)


def _with_edges(image: Image.Image, margins: Margins) -> Image.Image:
    levels, (left, top, right, bottom) = np.asarray(image), margins
    widths = [(top, bottom), (left, right), (0, 0)]
    return Image.fromarray(np.pad(levels, widths[: levels.ndim], "edge"))


def _fade(margins: Margins, size: tuple[int, int], seam: int) -> Image.Image:
    """Return black over the image, rising to white in `seam` pixels or half of a margin."""

    def rise(margin: int) -> Array:
        shares = np.arange(1, margin + 1) / (min(seam, margin // 2) + 1)
        levels: Array = np.ceil(np.minimum(shares, 1) * 255)
        return levels

    def line(before: int, inside: int, after: int) -> Array:
        return np.concatenate([rise(before)[::-1], np.zeros(inside), rise(after)]).astype(np.uint8)

    left, top, right, bottom = margins
    across, down = line(left, size[0], right), line(top, size[1], bottom)
    return Image.fromarray(np.maximum(across, down[:, None]))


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
