"""A call's images: opened, checked, and shrunk to the limit."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TypeAlias

from PIL import Image, ImageOps

from ortdiffusion.errors import InputError, about
from ortdiffusion.imaging import UnreadableError, open_header
from ortdiffusion.imaging.colour import eight_bits, in_srgb, is_wide_grey
from ortdiffusion.messages import option
from ortdiffusion.options import FIELDS, MAX_ADD_ONS

MAX_UPLOAD_PIXELS = 25 * 10**6
MAX_UPLOAD_SIDE = 65_535  # as JPEG's. Each row costs memory, however narrow it is.
MAX_TOTAL_UPLOAD_PIXELS = 4 * MAX_UPLOAD_PIXELS
# The images of each field that has any. Only their headers have been read.
Uploads: TypeAlias = dict[str, list[Image.Image]]


def open_uploads(sent: Mapping[str, Sequence[object]], most_references: int) -> Uploads:
    """Open the images, which are under the names of `Request`'s fields."""
    uploads = {}
    for name in filter(sent.get, sent):
        with about(name):
            _check_count(name, len(sent[name]), most_references)
        uploads[name] = [open_upload(name, value) for value in sent[name]]
    images = (image for name in uploads.keys() - {"mask"} for image in uploads[name])
    if sum(image.width * image.height for image in images) > MAX_TOTAL_UPLOAD_PIXELS:
        most = MAX_TOTAL_UPLOAD_PIXELS // 10**6
        raise InputError(f"The images have over {most} megapixels together. Shrink them.")
    return uploads


def open_upload(name: str, value: object) -> Image.Image:
    """Return an uploaded file's or a data: URL's image, of which only the header has been read."""
    with about(name):
        title, data = option(name), _content(name, value)
        try:
            image = open_header(io.BytesIO(data), ("PNG", "JPEG", "WEBP"))
        except UnreadableError as error:
            raise InputError(f"This server can't read {title}: {error.template}.") from None
        except Image.DecompressionBombError:
            image = None
        except Exception:  # Pillow raises many kinds for a damaged file
            raise InputError(f"Can't read {title}. Send a PNG, JPEG or WebP file.") from None
        if image is None or image.width * image.height > MAX_UPLOAD_PIXELS:
            most = MAX_UPLOAD_PIXELS // 10**6
            raise InputError(f"{title} has over {most} megapixels. Shrink it.")
        if max(image.size) > MAX_UPLOAD_SIDE:
            raise InputError(f"{title} has a side of over {MAX_UPLOAD_SIDE:,} pixels. Shrink it.")
        return image


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report a failure to decode an upload as its sender's fault."""
    with about(name):
        try:
            yield
        except (MemoryError, InputError):
            raise
        except Exception:  # Pillow raises many kinds for a damaged file
            raise InputError(f"{option(name)} is truncated or damaged. Send it again.") from None


def decoded(name: str, upload: Image.Image, max_pixels: int) -> Image.Image:
    """Return the upload upright and in 8-bit sRGB, shrunk if it has more than `max_pixels`.

    A control image may be data, so it keeps its values and its profile, for the pipeline to judge.
    """
    with decoding(name), closing(upload):  # which frees its pixels
        is_data = name == "control_image" and upload.mode != "CMYK"
        image = eight_bits(upload, is_map=True) if name in ("mask", "control_image") else upload
        if is_wide_grey(image):  # whose shadows need all of their bits for this
            image = in_srgb(ImageOps.exif_transpose(image))
        if (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
            height = min(max(int(image.height * scale), 1), max_pixels)
            width = min(max(int(image.width * scale), 1), max_pixels // height)
            # Lanczos would ring around a mask's strokes.
            method = Image.Resampling.BILINEAR if name == "mask" else Image.Resampling.LANCZOS
            image = resizable(image).resize((width, height), method)
        image = ImageOps.exif_transpose(image)
        return image if is_data else in_srgb(image)


def resizable(image: Image.Image) -> Image.Image:
    """Return an 8-bit image in a mode whose values can be averaged."""
    if image.has_transparency_data and image.mode not in ("LA", "RGBA"):
        return image.convert("LA" if image.mode == "L" else "RGBA")
    mode = {"1": "L", "P": "RGB"}.get(image.mode)
    return image.convert(mode) if mode else image


def _check_count(name: str, count: int, most_references: int) -> None:
    if count > 1 and not FIELDS[name].is_list:
        raise InputError("An edit takes one image to repaint, and at most one mask. Send one.")
    if name == "reference" and not most_references:
        raise InputError(
            "This server's model takes no reference images, so an edit takes one image, and at "
            "most one mask. Send only those."
        )
    if count > (most := most_references if name == "reference" else MAX_ADD_ONS):
        raise InputError(f"{option(name)} has {count} images. Send at most {most}.")


def _content(name: str, value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    url = value.get("image_url") if isinstance(value, dict) else value
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise InputError(
            f"A request can't name a file or a web address as {option(name)}: this server "
            "fetches nothing. Upload the image itself, or send it as a data: URL."
        )
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise InputError(f"{option(name)} isn't whole base64. Send it again.") from None
