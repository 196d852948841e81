"""Keeping a record in an image file, and reading it back.

A PNG has two texts: `parameters` for the web UI, and `ortdiffusion`, an exact copy in JSON. JPEG
and WebP have them in EXIF, as the user comment and the image description.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Self

from PIL import ExifTags, Image, PngImagePlugin

from ortdiffusion.errors import InputError
from ortdiffusion.imaging import ImageLike, open_image, record_texts
from ortdiffusion.interop.programs import read_foreign
from ortdiffusion.interop.records import Record
from ortdiffusion.interop.webui import has_settings, write_parameters
from ortdiffusion.messages import warn

MAX_TEXT_CHARACTERS = 2_500_000  # two of the longest prompts fit, escaped as JSON
_PARSED = ("ortdiffusion", "parameters", "comment", "prompt", "invokeai_metadata")
_UNICODE = b"UNICODE\0"
_JPEG_SEGMENT = 65533
_EXACT = '{"ortdiffusion"'
# Texts that EXIF holds as `name:text`, as in ComfyUI's WebP.
_NAMED_IN_EXIF = {
    "workflow": ExifTags.Base.Make,
    "prompt": ExifTags.Base.Model,
    "invokeai_metadata": ExifTags.Base.DocumentName,
}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


@dataclass(frozen=True)
class Metadata:
    """What a file holds beside its pixels."""

    texts: dict[str, str]  # under the names that they have in a PNG
    profile: bytes | None = None  # ICC

    @classmethod
    def of_record(cls, record: Record) -> Self:
        return cls({"parameters": write_parameters(record), "ortdiffusion": record.to_json()})

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        """Return an image's record, whoever wrote it, and its colour profile, but no other text."""
        texts = _texts(image)
        if not texts["ortdiffusion"].startswith(_EXACT):  # another program's description
            texts.setdefault("Description", texts.pop("ortdiffusion"))
        if _is_record(comment := texts.get("comment", "")):
            texts.setdefault("parameters", comment)
        return cls(record_texts(texts), image.info.get("icc_profile"))

    def put_in(self, image: Image.Image) -> None:
        """Make this the image's `info`, where `of` finds it again."""
        image.info = {}
        image.info.update(self.texts.items())
        if self.profile:
            image.info["icc_profile"] = self.profile

    def save_options(self, image_format: str) -> dict[str, Any]:
        """Return the keywords that make Pillow's `save` store this metadata."""
        options: dict[str, Any] = {"icc_profile": self.profile} if self.profile else {}
        if image_format == "PNG":
            options["pnginfo"] = PngImagePlugin.PngInfo()
            for name, text in self.texts.items():
                options["pnginfo"].add_text(name, text)
            return options
        exif, most = _exif(self.texts), _JPEG_SEGMENT if image_format == "JPEG" else math.inf
        if len(exif) > most:
            exif = _exif({name: text for name, text in self.texts.items() if name != "workflow"})
            if len(exif) > most:
                exif, loss = b"", "The prompt is too long for a JPEG to keep its settings."
            else:
                loss = "A JPEG keeps the settings, but can't hold so long a ComfyUI workflow."
            warn(f"{loss} PNG and WebP can.")
        return options | {"exif": exif}


def read_record(source: ImageLike, opened: Image.Image | None = None) -> Record:
    texts = _texts(opened or open_image(source))
    name = "this image" if isinstance(source, Image.Image) else source
    try:
        if any(len(texts.get(key, "")) > MAX_TEXT_CHARACTERS for key in _PARSED):
            raise InputError(f"They have over {MAX_TEXT_CHARACTERS:,} characters. Type the prompt.")
        if (exact := texts.get("ortdiffusion", "")).startswith(_EXACT):
            return Record.from_json(exact)
        if record := read_foreign(texts):
            return record
    except InputError as error:
        raise InputError(f"Can't use the settings in {name}. {error.template}") from error
    saver = f", only that {texts['Software'][:60]!r} saved it" if texts.get("Software") else ""
    subject = "This image" if isinstance(source, Image.Image) else source
    raise InputError(
        f"{subject} doesn't say how it was made{saver}. Editors and websites drop that: use the "
        "original."
    )


def _is_record(comment: str) -> bool:
    """Tell a program's settings from a camera's or a person's comment."""
    if has_settings(comment):
        return True
    try:
        record = len(comment) <= MAX_TEXT_CHARACTERS and read_foreign({"comment": comment})
    except InputError:
        return False
    return bool(record and record.request.prompt)


def _exif(texts: dict[str, str]) -> bytes:
    exif = Image.Exif()
    if exact := texts.get("ortdiffusion"):
        exif[ExifTags.Base.ImageDescription] = exact
    if comment := texts.get("parameters"):
        exif[ExifTags.IFD.Exif] = {
            ExifTags.Base.UserComment: _UNICODE + comment.encode("utf-16-be")
        }
    for name, tag in _NAMED_IN_EXIF.items():
        if name in texts:  # which is JSON, and a tag holds only ASCII
            exif[tag] = f"{name}:" + _NOT_ASCII.sub(lambda m: json.dumps(m[0])[1:-1], texts[name])
    return exif.tobytes() if exif else b""


def _texts(image: Image.Image) -> dict[str, str]:
    """Return an image's texts, under the names that they have in a PNG. EXIF's is `comment`."""
    exif, tags = image.getexif(), ExifTags.Base
    comment = exif.get_ifd(ExifTags.IFD.Exif).get(tags.UserComment) or exif.get(tags.UserComment)
    texts = {
        "ortdiffusion": str(exif.get(tags.ImageDescription, "")),
        "Software": str(exif.get(tags.Software, "")),
        "comment": _decoded(comment or ""),
    }
    for tag in _NAMED_IN_EXIF.values():
        name, _, text = str(exif.get(tag, "")).partition(":")
        texts |= {name: text} if name in _NAMED_IN_EXIF else {}
    if isinstance(segment := image.info.get("comment"), bytes):  # stable-diffusion.cpp's JPEG
        texts["comment"] = texts["comment"] or _decoded(segment.removeprefix(b"parameters\0"))
    return texts | {str(name): text for name, text in image.info.items() if isinstance(text, str)}


def _decoded(comment: object) -> str:
    if not isinstance(comment, bytes):
        return str(comment)
    if not comment.startswith(_UNICODE):
        return comment.removeprefix(b"ASCII").decode(errors="replace").strip("\0")
    body = comment[len(_UNICODE) :]
    # Writers differ on the byte order. The settings at the end are ASCII, whose high bytes are 0.
    is_little = body[1::2][-30:].count(0) > body[::2][-30:].count(0)
    return body.decode("utf-16-le" if is_little else "utf-16-be", errors="replace")
