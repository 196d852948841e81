"""Keeping a record in an image file, and reading it back.

A PNG has two texts: `parameters` for the web UI, and `ortdiffusion`, an exact copy in JSON. JPEG
and WebP have them in EXIF, as the user comment and the image description.
"""

import logging
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.request.inputs import open_image
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.runtime.results.webui_text import read_parameters, write_parameters
from ortdiffusion.texts import detect_encoding

log = logging.getLogger(__name__)

_UNICODE = b"UNICODE\0"
_JPEG_SEGMENT = 65533


def save_options(record: Record, image_format: str) -> dict[str, Any]:
    """Return the keywords that make Pillow's `save` store the record."""
    parameters, exact = write_parameters(record), record.to_json()
    if image_format == "PNG":
        texts = PngImagePlugin.PngInfo()
        texts.add_text("parameters", parameters)
        texts.add_text("ortdiffusion", exact)
        return {"pnginfo": texts}
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = exact
    comment = _UNICODE + parameters.encode("utf-16-be")
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: comment}
    data = exif.tobytes()
    if image_format == "JPEG" and len(data) > _JPEG_SEGMENT:
        log.warning("The prompt is too long for a JPEG to keep its settings. PNG and WebP can.")
        return {}
    return {"exif": data}


def read_record(path: Path) -> Record:
    exact, parameters = _texts(open_image(path))
    try:
        if exact.startswith('{"ortdiffusion"'):
            return Record.from_json(exact)
        if parameters.strip():
            return read_parameters(parameters)
    except InputError as error:
        raise InputError(f"Can't use the settings in {path}. {error}") from error
    raise InputError(
        f"{path} doesn't say how it was made. Editors and websites drop that: use the original."
    )


def _texts(image: Image.Image) -> tuple[str, str]:
    if "parameters" in image.info or "ortdiffusion" in image.info:
        return str(image.info.get("ortdiffusion", "")), str(image.info.get("parameters", ""))
    exif = image.getexif()
    comment = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment, "")
    return str(exif.get(ExifTags.Base.ImageDescription, "")), _decoded(comment)


def _decoded(comment: object) -> str:
    if not isinstance(comment, bytes):
        return str(comment)
    body = comment[len(_UNICODE) :]
    if not comment.startswith(_UNICODE):
        return body.decode(errors="replace").strip("\0")
    # Writers differ on the byte order, which the line of settings at the end shows best.
    encoding = detect_encoding(body[-200:], ("utf-16-be", "utf-16-le"), usual="utf-16-be")
    return body.decode(encoding, errors="replace") if encoding else ""
