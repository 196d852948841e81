"""A call's pictures: taken from its fields, shrunk to the limit, and read as OpenAI's."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion.aliases import option_name
from ortdiffusion.errors import InputError

MAX_UPLOAD_PIXELS = 25 * 10**6
MAX_UPLOAD_SIDE = 65_535  # as JPEG's. Each row costs memory, however narrow it is.
MAX_TOTAL_UPLOAD_PIXELS = 4 * MAX_UPLOAD_PIXELS
_MOST_OF_A_KIND = 8  # as many as there may be add-ons
_EDIT_FIELDS = ("image", "mask", "reference")
ADD_ON_PICTURES = ("control_image", "ip_image")  # a generation may have these too
_NEED_A_START = ("strength", "outpaint")


class Uploads(NamedTuple):
    """A call's pictures, of which only the headers have been read."""

    image: Image.Image | None = None  # to start from
    mask: Image.Image | None = None
    references: Sequence[Image.Image] = ()
    control_image: Sequence[Image.Image] = ()
    ip_image: Sequence[Image.Image] = ()


def take_uploads(
    fields: Iterable[tuple[str, Any]], most_references: int, is_edit: bool = True
) -> tuple[Uploads, list[tuple[str, Any]]]:
    """Return a call's pictures, and its other fields.

    For a model that takes references, every image is one, except that a mask, a strength or
    outpainting makes the first the picture to start from.
    """
    sent: dict[str, list[object]] = {name: [] for name in (*_EDIT_FIELDS, *ADD_ON_PICTURES)}
    taken = sent if is_edit else ADD_ON_PICTURES
    others = []
    for spelling, value in fields:
        stem = spelling[:80].partition("[")[0]  # a form has `image[]` or `images[][image_url]`
        if (name := "image" if stem == "images" else option_name(stem) or stem) in taken:
            sent[name] += value if isinstance(value, list) else [] if value is None else [value]
        elif isinstance(value, bytes):
            raise InputError(
                f"{'An edit' if is_edit else 'A generation'} takes no file as {stem!r}. Send files "
                f"only as {', '.join(taken)}."
            )
        else:
            others.append((spelling, value))
    needs_start = any(option_name(n[:80]) in _NEED_A_START and v is not None for n, v in others)
    starts = int(is_edit and bool(sent["mask"] or needs_start or not most_references))
    images, references = sent["image"][:starts], sent["image"][starts:] + sent["reference"]
    _check_counts(len(references), len(sent["mask"]), most_references)
    if is_edit and not (images if starts else references):
        raise InputError(
            "An edit needs an image, and this server keeps none from earlier requests. Upload "
            'it as multipart/form-data, or send "images": [{"image_url": "data:..."}].'
        )
    pictures = [_open("image", _content("image", each)) for each in (*images, *references)]
    for_add_ons = [_open_all(name, sent[name]) for name in ADD_ON_PICTURES]
    if (
        sum(each.width * each.height for each in chain(pictures, *for_add_ons))
        > MAX_TOTAL_UPLOAD_PIXELS
    ):
        raise InputError(
            f"The images have over {MAX_TOTAL_UPLOAD_PIXELS // 10**6} megapixels together. "
            "Shrink them."
        )
    mask = _open("mask", _content("mask", sent["mask"][0])) if sent["mask"] else None
    return Uploads(pictures[0] if starts else None, mask, pictures[starts:], *for_add_ons), others


def _open_all(name: str, values: list[object]) -> list[Image.Image]:
    if len(values) > _MOST_OF_A_KIND:
        raise InputError(f"{name} has {len(values)} pictures. Send at most {_MOST_OF_A_KIND}.")
    return [_open(name, _content(name, each)) for each in values]


def _check_counts(references: int, masks: int, most_references: int) -> None:
    if masks > 1:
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


def _open(name: str, data: bytes) -> Image.Image:
    """Return an uploaded image, of which only the header has been read."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
    except Image.DecompressionBombError:
        image = None
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"Can't read the {name}. Send a PNG, JPEG or WebP file.") from None
    if image is None or image.width * image.height > MAX_UPLOAD_PIXELS:
        raise InputError(f"The {name} has over {MAX_UPLOAD_PIXELS // 10**6} megapixels. Shrink it.")
    if max(image.size) > MAX_UPLOAD_SIDE:
        raise InputError(f"The {name} has a side of over {MAX_UPLOAD_SIDE:,} pixels. Shrink it.")
    return image


def decoded(name: str, upload: Image.Image, max_pixels: int) -> Image.Image:
    """Return the upload upright, and shrunk if it has more than `max_pixels`."""
    try:
        image = upload
        if (scale := math.sqrt(max_pixels / (upload.width * upload.height))) < 1:
            height = min(max(int(upload.height * scale), 1), max_pixels)
            width = min(max(int(upload.width * scale), 1), max_pixels // height)
            # Lanczos would ring around a mask's strokes.
            method = Image.Resampling.BILINEAR if name == "mask" else Image.Resampling.LANCZOS
            image = _resizable(upload).resize((width, height), method)
        return ImageOps.exif_transpose(image)
    except MemoryError:
        raise
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"The {name} is truncated or damaged. Send it again.") from None
    finally:
        upload.close()  # frees its pixels


def _resizable(image: Image.Image) -> Image.Image:
    """Return the image in a mode whose values can be averaged."""
    if image.mode.startswith("I"):  # 16 bits, which converting would clip
        return image.point(lambda level: level / 257).convert("L")
    if image.has_transparency_data and image.mode not in ("LA", "RGBA"):
        return image.convert("RGBA")
    mode = {"1": "L", "P": "RGB"}.get(image.mode)
    return image.convert(mode) if mode else image


def mask_for(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """Return our mask for OpenAI's: what is transparent in the mask, or else in the picture."""
    source = mask or picture
    if not source.has_transparency_data:
        return mask
    grey, alpha = source.convert("RGBA").convert("LA").split()
    opacity = np.asarray(alpha)
    if mask is None:  # a soft edge marks nothing
        return ImageOps.invert(alpha) if (opacity[2:-2, 2:-2] < 128).any() else None
    has_black = (np.asarray(grey)[opacity > max(opacity.max() // 2, 16)] < 16).any()
    if has_black or opacity.min() == 255:
        return mask
    # The pipeline would repaint white on transparency. In black, that part is kept.
    return Image.merge("LA", (Image.new("L", mask.size), alpha))
