"""Control images of the usual kinds, to measure a ControlNet on. No file says which it expects."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter, ImageOps

_LINE_SHARE = 0.06  # of the pixels


def lines(picture: Image.Image) -> Image.Image:
    """Return thin white lines on black, like edges or a pose, where the picture changes most."""
    grey = np.asarray(picture.convert("L").filter(ImageFilter.GaussianBlur(1)), np.float32)
    slopes = np.abs(np.gradient(grey))
    strength = np.hypot(*slopes)
    ridges = [
        (strength >= np.roll(strength, 1, n)) & (strength > np.roll(strength, -1, n))
        for n in (0, 1)
    ]
    strength *= np.where(slopes[0] > slopes[1], *ridges)
    return Image.fromarray(strength > np.quantile(strength, 1 - _LINE_SHARE)).convert("RGB")


def grey_map(picture: Image.Image) -> Image.Image:
    """Return a smooth map from black to white, like depth."""
    smooth = picture.convert("L").filter(ImageFilter.GaussianBlur(min(picture.size) / 40))
    return ImageOps.autocontrast(smooth).convert("RGB")


def colours(picture: Image.Image) -> Image.Image:
    return picture.convert("RGB")


Hint = Callable[[Image.Image], Image.Image]
HINTS: tuple[Hint, ...] = (lines, grey_map, colours)
_BY_MODE = {"pose": lines, "soft-edge": lines, "canny": lines, "depth": grey_map}


def hint_for(mode: str) -> Hint:
    """Return the kind that is most like what a union takes in this mode."""
    return _BY_MODE.get(mode, colours)
