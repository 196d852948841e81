"""Reading input images and masks, in any common format and colour mode."""

import contextlib
import io
import os
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion.errors import InputError, first_line

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
MAX_PICTURE_PIXELS = 89_478_485  # as Pillow's own limit
_NEARLY_WHITE = 240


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


def read_picture(source: ImageLike) -> Image.Image:
    """Return the image in RGB, on white where it is transparent."""
    if (image := open_image(source)).mode == "RGB" and not image.has_transparency_data:
        return image
    image, picture = _as_rgba(image), Image.new("RGB", image.size, "white")
    picture.paste(image, mask=image)
    return picture


def read_mask(source: ImageLike) -> Image.Image:
    """Return 255 where to repaint: white, a transparent hole, or white strokes on transparency."""
    image = _as_rgba(open_image(source))
    grey, alpha = image.convert("L"), image.getchannel("A")
    opacity = np.asarray(alpha)
    if opacity.min() == 255:
        return grey
    painted = np.asarray(grey)[opacity > 127]
    return alpha if painted.size and painted.min() >= _NEARLY_WHITE else ImageOps.invert(alpha)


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
