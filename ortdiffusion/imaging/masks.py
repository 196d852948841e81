"""Reading what people paint by hand: the part that a mask marks, and the lines of a sketch."""

import numpy as np
from PIL import Image, ImageChops, ImageOps

from ortdiffusion.imaging.colour import on_white
from ortdiffusion.messages import warn

_NEARLY_WHITE = 240
_HALF = 128
_FAINTEST_BRUSH = 16
_MOST_PAINTS = 8  # a layer with more colours than this is a photo

_DARKEST_PAPER = 160
_GRAIN = 24  # how far blank paper strays from its usual level
_THICKEST_LINE = 1 / 16  # of the longer side


def marked_part(
    mask: Image.Image, start_image: Image.Image | None = None, keeps_opaque: bool = False
) -> Image.Image:
    """Return 255 where to repaint: white, strokes on a clear layer, or a transparent hole.

    `start_image` is what the mask is for. With `keeps_opaque`, which is OpenAI's convention, only
    faint paint counts as strokes.
    """
    image = mask.convert("RGBA")
    grey, alpha = image.convert("L"), image.getchannel("A")
    if np.asarray(alpha).min() == 255:
        return grey
    if not (brush := _brush_opacity(alpha)):
        return ImageOps.invert(alpha)
    painted = alpha.point(lambda level: min(level * 255 // brush, 255))
    is_shown = np.asarray(painted) >= _HALF
    levels, opacity = np.asarray(grey)[is_shown], np.asarray(alpha)[is_shown]
    # Resizing on a clear background may darken a stroke's edge as much as it fades it.
    is_white = levels >= opacity * np.float32(_NEARLY_WHITE / 255)
    is_black = levels <= 255 - _NEARLY_WHITE
    is_black_and_white = is_white.any() and is_black.any() and (is_white | is_black).mean() > 0.5
    edge = min(max(min(image.size) // 64, 2), min(image.size) // 4)
    inner = np.asarray(ImageOps.crop(painted, edge)) >= _HALF
    if inner.all():  # no hole, at most a soft edge
        if is_black_and_white:
            return ImageChops.multiply(grey, alpha.point([0] + [255] * 255))
        return painted if is_white.all() and not keeps_opaque else ImageOps.invert(painted)
    if brush <= _HALF:  # too faint to mark what is kept
        return painted
    if keeps_opaque:
        return ImageOps.invert(painted)
    # Strokes leave most of the rim clear, and a filled layer covers most of it.
    rim = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]]).mean()
    if is_white.all():  # white means "repaint", even all around a subject
        is_strokes, is_ambiguous = True, rim == 1
    elif _is_photo(image, np.asarray(painted) >= _NEARLY_WHITE, start_image):
        is_strokes, is_ambiguous = False, False
    else:
        is_strokes = rim < 0.5
        is_ambiguous = 1 / 3 < rim < 2 / 3 or (not is_strokes and brush < _NEARLY_WHITE)
    if is_ambiguous or is_black_and_white:
        part = "painted" if is_strokes else "transparent"
        cause = f"The mask could be read in two ways, and its {part} part is repainted."
        remedy = "To repaint another part, save it without transparency, with that part in white."
        warn(f"{cause} {remedy}", "mask")
    return painted if is_strokes else ImageOps.invert(painted)


def as_edge_map(image: Image.Image, is_for_edges: bool) -> Image.Image | None:
    """Return a sketch's lines in white on black, or None if the image isn't such a sketch.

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


def _brush_opacity(alpha: Image.Image) -> int:
    """Return the opacity that counts as full. Translucent strokes exceed it where they cross."""
    counts, most = alpha.histogram(), int(np.asarray(alpha).max())
    common = (n for n in range(_FAINTEST_BRUSH, most) if counts[n] > sum(counts[1:]) / 10)
    return most if most == 255 else next(common, most)


def _is_photo(layer: Image.Image, is_solid: np.ndarray, start_image: Image.Image | None) -> bool:
    """Return True if the solid part has more colours than paint, or is cut from `start_image`."""
    colours = np.asarray(layer)[is_solid, :3]
    counts = np.sort(np.bincount(colours // 8 @ np.array([1024, 32, 1], np.uint16)))[::-1]
    paints = 1 + (counts.cumsum() < 0.9 * len(colours)).sum()
    if paints == 1 or paints > _MOST_PAINTS or start_image is None:
        return bool(paints > _MOST_PAINTS)
    under = np.asarray(start_image.convert("RGB").resize(layer.size, Image.Resampling.BILINEAR))
    return bool(np.abs(under[is_solid].astype(np.int16) - colours).mean() < 4)
