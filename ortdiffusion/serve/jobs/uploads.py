"""A call's pictures: taken from its fields, opened, and shrunk to the limit."""

import base64
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from ortdiffusion.errors import InputError
from ortdiffusion.imaging.colour import eight_bits, in_srgb, is_wide_grey
from ortdiffusion.imaging.formats import UnreadableError, open_header
from ortdiffusion.options import option_name

MAX_UPLOAD_PIXELS = 25 * 10**6
MAX_UPLOAD_SIDE = 65_535  # as JPEG's. Each row costs memory, however narrow it is.
MAX_TOTAL_UPLOAD_PIXELS = 4 * MAX_UPLOAD_PIXELS
_MOST_OF_A_KIND = 8  # as many as there may be add-ons
ADD_ON_PICTURES = ("control_image", "ip_image")


class Uploads(NamedTuple):
    """A call's pictures, of which only the headers have been read."""

    image: Image.Image | None = None  # to start from
    mask: Image.Image | None = None
    references: Sequence[Image.Image] = ()
    control_image: Sequence[Image.Image] = ()
    ip_image: Sequence[Image.Image] = ()


def split_uploads(
    fields: Iterable[tuple[str, Any]], names: Sequence[str], title: str
) -> tuple[dict[str, list[object]], list[tuple[str, Any]]]:
    """Return what was sent under each of these names, and the other fields."""
    sent: dict[str, list[object]] = {name: [] for name in names}
    others = []
    for spelling, value in fields:
        stem = spelling[:80].partition("[")[0]  # a form has `image[]` or `images[][image_url]`
        if (name := "image" if stem == "images" else option_name(stem) or stem) in sent:
            sent[name] += value if isinstance(value, list) else [] if value is None else [value]
        elif isinstance(value, bytes):
            raise InputError(
                f"{title} takes no file as {stem!r}. Send files only as {', '.join(names)}."
            )
        else:
            others.append((spelling, value))
    return sent, others


def open_uploads(sent: Mapping[str, Sequence[object]], most_references: int) -> Uploads:
    """Open the pictures, which are under the names of `Request`'s fields."""
    images, masks, references = (sent.get(name, ()) for name in ("image", "mask", "reference"))
    _check_counts(len(references), max(len(images), len(masks)), most_references)
    pictures = [open_upload("image", each) for each in (*images, *references)]
    for_add_ons = [_open_all(name, sent.get(name, ())) for name in ADD_ON_PICTURES]
    if (
        sum(each.width * each.height for each in chain(pictures, *for_add_ons))
        > MAX_TOTAL_UPLOAD_PIXELS
    ):
        raise InputError(
            f"The images have over {MAX_TOTAL_UPLOAD_PIXELS // 10**6} megapixels together. "
            "Shrink them."
        )
    mask = open_upload("mask", masks[0]) if masks else None
    return Uploads(pictures[0] if images else None, mask, pictures[len(images) :], *for_add_ons)


def _open_all(name: str, values: Sequence[object]) -> list[Image.Image]:
    if len(values) > _MOST_OF_A_KIND:
        raise InputError(f"{name} has {len(values)} pictures. Send at most {_MOST_OF_A_KIND}.")
    return [open_upload(name, each) for each in values]


def _check_counts(references: int, starts: int, most_references: int) -> None:
    if starts > 1:
        raise InputError("An edit takes one image to repaint, and at most one mask. Send one.")
    if references and not most_references:
        raise InputError(
            "This server's model takes no reference images, so an edit takes one image, and at "
            "most one mask. Send only those."
        )
    if references > most_references:
        raise InputError(
            f"{references} reference images are too many for this server's model. Send at most "
            f"{most_references}."
        )


def _content(name: str, value: object) -> bytes:
    """Return the bytes of an uploaded file, or of a data URL."""
    if isinstance(value, bytes):
        return value
    url = value.get("image_url") if isinstance(value, dict) else value
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise InputError(
            f"A request can't name a file or a web address as its {name}: this server fetches "
            "nothing. Upload the picture itself, or send it as a data: URL."
        )
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise InputError(f"The {name}'s data: URL isn't whole base64. Send it again.") from None


def open_upload(name: str, value: object) -> Image.Image:
    """Return an uploaded image, of which only the header has been read."""
    data = _content(name, value)
    try:
        image = open_header(io.BytesIO(data), ("PNG", "JPEG", "WEBP"))
    except UnreadableError as error:
        raise InputError(f"This server can't read the {name}: {error}.") from None
    except Image.DecompressionBombError:
        image = None
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"Can't read the {name}. Send a PNG, JPEG or WebP file.") from None
    if image is None or image.width * image.height > MAX_UPLOAD_PIXELS:
        raise InputError(f"The {name} has over {MAX_UPLOAD_PIXELS // 10**6} megapixels. Shrink it.")
    if max(image.size) > MAX_UPLOAD_SIDE:
        raise InputError(f"The {name} has a side of over {MAX_UPLOAD_SIDE:,} pixels. Shrink it.")
    return image


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report a failure to decode an upload as its sender's fault."""
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"The {name} is truncated or damaged. Send it again.") from None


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
