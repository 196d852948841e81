"""Turning a drawing in dark lines into an edge map, which has white lines on black."""

import numpy as np
from PIL import Image

from ortdiffusion.transparency import on_white

_HALF = 128
_DARKEST_PAPER = 160
_GRAIN = 24  # how far blank paper strays from its usual level
_THICKEST_LINE = 1 / 16  # of the longer side


def as_edge_map(image: Image.Image, is_for_edges: bool) -> Image.Image | None:
    """Return a drawing's lines in white on black, or None if the image isn't such a drawing.

    Unless it is known to be meant as edges, it must be thin dark lines on an even ground, so that
    a bright depth map stays as it is.
    """
    if image.mode == "RGBA" and np.median(alpha := np.asarray(image)[..., 3]) < _HALF:
        shown = np.asarray(image)[alpha > alpha.max() // 2, :3].max(1)
        if not shown.size or np.median(shown) >= _HALF:  # it shows on black as it is
            return None
        ink, is_even = alpha.astype(np.float32), True
    else:
        red, green, blue = map(np.asarray, on_white(image).split())
        whiteness = np.minimum(np.minimum(red, green), blue)
        if (paper := np.float32(np.median(whiteness[::3, ::3]))) < _DARKEST_PAPER:
            return None
        ink = paper - whiteness
        is_even = (np.abs(ink) <= _GRAIN).mean() > 2 / 3
        # The usual level hides the lighter half of the grain, and this hides the darker half.
        ink += np.quantile(ink[::3, ::3], 0.02).clip(max=0)
    if (darkest := ink.max()) <= _GRAIN:
        return None
    if not is_for_edges:
        is_line = ink > darkest / 2
        outline = np.diff(is_line, axis=0).sum() + np.diff(is_line, axis=1).sum()
        if not is_even or 2 * is_line.sum() > outline * _THICKEST_LINE * max(image.size):
            return None
    return Image.fromarray((ink.clip(0) * (255 / darkest)).round().astype(np.uint8)).convert("RGB")
