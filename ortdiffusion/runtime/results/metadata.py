"""Keeping a record in an image file, and reading it back.

A PNG has two texts: `parameters` for the web UI, and `ortdiffusion`, an exact copy in JSON. JPEG
and WebP have them in EXIF, as the user comment and the image description.
"""

import json
import logging
import math
import re
from dataclasses import dataclass
from typing import Any, Self

from PIL import ExifTags, Image, PngImagePlugin

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.request.inputs import ImageLike, open_image
from ortdiffusion.runtime.results.foreign.programs import read_foreign
from ortdiffusion.runtime.results.foreign.webui_text import has_settings, write_parameters
from ortdiffusion.runtime.results.records import Record
from ortdiffusion.texts import detect_encoding

log = logging.getLogger(__name__)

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
_PNG_KEY = re.compile(r"[ -~\xa1-\xff]{1,79}")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_RGB, _GREY = b"RGB ", b"GRAY"  # as a profile's header names them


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
        """Return an image's record, whoever wrote it, with its other texts and colour profile."""
        texts = {n: text for n, text in _texts(image).items() if text and _PNG_KEY.fullmatch(n)}
        texts.pop("compression", None)  # Pillow's note on a TIFF
        if not texts.get("ortdiffusion", _EXACT).startswith(_EXACT):  # a camera's description
            texts.setdefault("Description", texts.pop("ortdiffusion"))
        if has_settings(texts.get("comment", "")):
            texts.setdefault("parameters", texts.pop("comment"))
        return cls(texts, image.info.get("icc_profile"))

    def put_in(self, image: Image.Image) -> None:
        """Make it the image's `info`, where `of` finds it again."""
        image.info = {}
        image.info.update(self.texts.items())
        if self._profile_is_for(_GREY if Image.getmodebase(image.mode) == "L" else _RGB):
            image.info["icc_profile"] = self.profile

    def save_options(self, image_format: str) -> dict[str, Any]:
        """Return the keywords that make Pillow's `save` store it."""
        is_lost = image_format == "WEBP" and self._profile_is_for(_GREY)  # it has only colour
        is_kept = self.profile and not is_lost
        options: dict[str, Any] = {"icc_profile": self.profile} if is_kept else {}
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
            log.warning("%s PNG and WebP can.", loss)
        return options | {"exif": exif}

    def _profile_is_for(self, space: bytes) -> bool:
        return self.profile is not None and self.profile[16:20] == space


def _exif(texts: dict[str, str]) -> bytes:
    exif = Image.Exif()
    if exact := texts.get("ortdiffusion"):
        exif[ExifTags.Base.ImageDescription] = exact
    if comment := texts.get("parameters") or texts.get("comment"):
        exif[ExifTags.IFD.Exif] = {
            ExifTags.Base.UserComment: _UNICODE + comment.encode("utf-16-be")
        }
    for name, tag in _NAMED_IN_EXIF.items():
        if name in texts:  # which is JSON, and a tag holds only ASCII
            exif[tag] = f"{name}:" + _NOT_ASCII.sub(lambda m: json.dumps(m[0])[1:-1], texts[name])
    return exif.tobytes() if exif else b""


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
        raise InputError(f"Can't use the settings in {name}. {error}") from error
    saver = f", only that {texts['Software'][:60]!r} saved it" if texts.get("Software") else ""
    subject = "This image" if isinstance(source, Image.Image) else source
    raise InputError(
        f"{subject} doesn't say how it was made{saver}. Editors and websites drop that: use the "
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
    # Writers differ on the byte order, which the line of settings at the end shows best.
    encoding = detect_encoding(body[-200:], ("utf-16-be", "utf-16-le"), usual="utf-16-be")
    return body.decode(encoding, errors="replace") if encoding else ""
