"""Extending a picture by margins, so that inpainting can fill them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.arrays import Array, Size
from ortdiffusion.runtime.request.request import MAX_SIDE
from ortdiffusion.transparency import blended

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
