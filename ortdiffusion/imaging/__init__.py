"""Reading input images, maps and masks, in any common format and colour mode."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from PIL import Image, ImageOps, UnidentifiedImageError

from ortdiffusion.errors import InputError, first_line
from ortdiffusion.imaging.colour import eight_bits, in_srgb
from ortdiffusion.imaging.formats import UnreadableError, open_header
from ortdiffusion.imaging.masks import marked_part
from ortdiffusion.imaging.transparency import on_white

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_MAX_PIXELS = 89_478_485  # as Pillow's own limit


@contextlib.contextmanager
def reading(source: ImageLike) -> Iterator[Image.Image]:
    """Yield the image before it is decoded, and turn any failure to read it into an `InputError`.

    One that is too large is refused from its header.
    """
    name = "the image" if isinstance(source, Image.Image) else source
    try:
        with contextlib.ExitStack() as files:
            if isinstance(source, Image.Image):
                image = source
            else:
                file: IO[bytes] = files.enter_context(Path(source).open("rb"))
                image = open_header(file if file.seekable() else io.BytesIO(file.read()), _FORMATS)
            if not image.width * image.height:
                raise ValueError("it has no pixels")
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it has over {_MAX_PIXELS // 10**6} megapixels")
            yield image
    except UnreadableError as error:
        raise InputError(f"Can't read {name}: {error.template}.") from error
    except InputError:
        raise
    except Exception as error:  # Pillow raises many kinds for a damaged file
        reason = getattr(error, "strerror", None) or first_line(error)
        remedy = "Give a whole PNG, JPEG or WebP"
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or in an unknown format"
        elif "MAX_TEXT" in reason:  # in a PNG that the caller opened
            reason, remedy = "it has more text than Pillow takes", "Give the file's path"
        raise InputError(f"Can't read {name}: {reason}. {remedy}.") from error


def open_image(source: ImageLike) -> Image.Image:
    """Return the image as it is stored, loaded and upright."""
    with reading(source) as image:
        return ImageOps.exif_transpose(image)


def read_picture(source: ImageLike, keeps_alpha: bool = False) -> Image.Image:
    """Return the image in sRGB: as RGBA, or else as RGB, on white where it is transparent."""
    image = in_srgb(open_image(source))
    return image.convert("RGBA") if keeps_alpha else on_white(image)


def read_map(source: ImageLike) -> Image.Image:
    """Return an edge, depth or pose map in RGB or RGBA. Its values are data, and not colours."""
    image = _with_its_range(source)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.info = {}
    return image


def read_mask(source: ImageLike, start_image: Image.Image | None = None) -> Image.Image:
    """Return 255 where to repaint `start_image`: white, strokes, or a transparent hole."""
    return marked_part(in_srgb(_with_its_range(source)), start_image)


def _with_its_range(source: ImageLike) -> Image.Image:
    with reading(source) as image:
        return ImageOps.exif_transpose(eight_bits(image, is_map=True))
