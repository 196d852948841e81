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
from ortdiffusion.runtime.results.foreign.programs import read_foreign
from ortdiffusion.runtime.results.foreign.webui_text import write_parameters
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.texts import detect_encoding

log = logging.getLogger(__name__)

MAX_TEXT_CHARACTERS = 2_500_000  # two of the longest prompts fit, escaped as JSON
_PARSED = ("ortdiffusion", "parameters", "comment", "prompt", "invokeai_metadata")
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
    texts = _texts(open_image(path))
    try:
        if any(len(texts.get(name, "")) > MAX_TEXT_CHARACTERS for name in _PARSED):
            raise InputError(f"They have over {MAX_TEXT_CHARACTERS:,} characters. Type the prompt.")
        if (exact := texts.get("ortdiffusion", "")).startswith('{"ortdiffusion"'):
            return Record.from_json(exact)
        if record := read_foreign(texts):
            return record
    except InputError as error:
        raise InputError(f"Can't use the settings in {path}. {error}") from error
    saver = f", only that {texts['Software'][:60]!r} saved it" if texts.get("Software") else ""
    raise InputError(
        f"{path} doesn't say how it was made{saver}. Editors and websites drop that: use the "
        "original."
    )


def _texts(image: Image.Image) -> dict[str, str]:
    """Return an image's texts, under the names that they have in a PNG. EXIF's is `comment`."""
    exif, tags = image.getexif(), ExifTags.Base
    comment = exif.get_ifd(ExifTags.IFD.Exif).get(tags.UserComment) or exif.get(tags.UserComment)
    texts = {
        "ortdiffusion": str(exif.get(tags.ImageDescription, "")),
        "Software": str(exif.get(tags.Software, "")),
        "comment": _decoded(comment or ""),
    }
    for tag in (tags.Make, tags.Model):  # ComfyUI's WebP
        name, _, text = str(exif.get(tag, "")).partition(":")
        texts |= {name: text} if name in ("prompt", "workflow") else {}
    if isinstance(segment := image.info.get("comment"), bytes):  # stable-diffusion.cpp's JPEG
        texts["comment"] = texts["comment"] or _decoded(segment.removeprefix(b"parameters\0"))
    return texts | {str(name): text for name, text in image.info.items() if isinstance(text, str)}


def _decoded(comment: object) -> str:
    if not isinstance(comment, bytes):
        return str(comment)
    if not comment.startswith(_UNICODE):
        return comment.removeprefix(b"ASCII").decode(errors="replace").strip("\0")
    body = comment[len(_UNICODE) :]
    # Writers differ on the byte order, which the line of settings at the end shows best.
    encoding = detect_encoding(body[-200:], ("utf-16-be", "utf-16-le"), usual="utf-16-be")
    return body.decode(encoding, errors="replace") if encoding else ""
