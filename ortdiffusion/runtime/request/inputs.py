"""Reading input images and masks, in any common format and colour mode."""

import contextlib
import io
import logging
import os
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageChops, ImageOps

from ortdiffusion.errors import InputError, first_line
from ortdiffusion.transparency import on_white

log = logging.getLogger(__name__)

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
MAX_PICTURE_PIXELS = 89_478_485  # as Pillow's own limit
_NEARLY_WHITE = 240
_HALF = 128
_FAINTEST_BRUSH = 16


def picture_choices(given: Any, title: str) -> tuple[ImageLike, ...]:
    """Return one picture or several as a tuple, without reading them."""
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    for item in items:
        if not isinstance(item, str | os.PathLike | Image.Image):
            raise InputError(f"{title} must be a path or a PIL image, not {type(item)}.")
    return items


def reference_choices(given: Any) -> tuple[ImageLike, ...]:
    return picture_choices(given, "A reference")


def open_image(source: ImageLike) -> Image.Image:
    """Return the image, loaded and upright. One that is too large is refused from its header."""
    try:
        with contextlib.ExitStack() as files:
            if isinstance(source, Image.Image):
                image = source
            else:
                image = files.enter_context(Image.open(source, formats=_FORMATS))
            if not image.width * image.height:
                raise ValueError("it has no pixels")
            if image.width * image.height > MAX_PICTURE_PIXELS:
                raise ValueError(f"it has over {MAX_PICTURE_PIXELS // 10**6} megapixels")
            return ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow raises many kinds for a damaged file
        name = "the image" if isinstance(source, Image.Image) else source
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Can't read {name}: {reason}. Give a whole PNG, JPEG or WebP.") from error


def read_picture(source: ImageLike, keeps_alpha: bool = False) -> Image.Image:
    """Return the image in RGBA, or else in RGB, on white where it is transparent."""
    if keeps_alpha:
        return _as_rgba(open_image(source))
    if (image := open_image(source)).mode == "RGB" and not image.has_transparency_data:
        return image
    return on_white(_as_rgba(image))


def read_map(source: ImageLike) -> Image.Image:
    """Return an edge, depth or pose map in RGB. Where it is transparent it is empty, so black."""
    image = _as_rgba(open_image(source))
    return Image.composite(image, Image.new("RGB", image.size), image)


def read_mask(source: ImageLike) -> Image.Image:
    """Return 255 where to repaint: white, strokes on transparency, or a transparent hole."""
    image = _as_rgba(open_image(source))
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
    if is_white.all():
        return painted
    is_black = levels <= 255 - _NEARLY_WHITE
    is_black_and_white = is_white.any() and is_black.any() and (is_white | is_black).mean() > 0.5
    edge = min(max(min(image.size) // 64, 2), min(image.size) // 4)
    if np.asarray(ImageOps.crop(painted, edge)).min() >= _HALF:  # no hole, at most a soft edge
        if is_black_and_white:
            return ImageChops.multiply(grey, alpha.point([0] + [255] * 255))
    elif brush <= _HALF:  # too faint to mark what is kept
        return painted
    elif is_black_and_white or brush < _NEARLY_WHITE:
        log.warning(
            "The mask could be read in two ways, and its transparent part is repainted. To "
            "repaint another part, save it without transparency, with that part in white."
        )
    return ImageOps.invert(painted)


def _brush_opacity(alpha: Image.Image) -> int:
    """Return the opacity that counts as full. Translucent strokes exceed it where they cross."""
    counts, most = alpha.histogram(), int(np.asarray(alpha).max())
    common = (n for n in range(_FAINTEST_BRUSH, most) if counts[n] > sum(counts[1:]) / 10)
    return most if most == 255 else next(common, most)


def _as_rgba(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting would clip these
        values = np.nan_to_num(np.asarray(image, np.float32))
        tops = (65535,) if image.mode.startswith("I;") else (1, 255, 65535)
        top = next((top for top in tops if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(0) * (255 / top)).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(Exception):  # without a usable profile, the plain formula serves
            from PIL import ImageCms

            screen = ImageCms.createProfile("sRGB")
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image.convert("RGBA")
