"""Reading a call: its uploads, OpenAI's fields, and those of `Request` that name no file."""

import dataclasses
import io
import re
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from PIL import Image, ImageOps

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_choice

MAX_IMAGES = 10
MAX_UPLOAD_PIXELS = 25 * 10**6
_FILE_FIELDS = [field.name for field in dataclasses.fields(Request) if "file" in field.metadata]
_EXTRAS: dict[str, Any] = {
    field.name: (field.type, None)
    for field in dataclasses.fields(Request)
    if field.name not in ("prompt", "count", *_FILE_FIELDS)
}
_Extras = pydantic.create_model("_Extras", **_EXTRAS)
# These tune OpenAI's own models and service.
_IGNORED = (
    *("quality", "style", "moderation", "input_fidelity", "output_compression"),
    *("user", "safety_identifier"),
)


class Call(pydantic.BaseModel):
    prompt: str
    model: str | None = None
    n: int = pydantic.Field(1, ge=1, le=MAX_IMAGES)
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque"] = "auto"
    stream: bool = False
    partial_images: int = pydantic.Field(0, ge=0, le=3)


def read_call(fields: Mapping[str, Any]) -> tuple[Call, Request]:
    given = {name: value for name, value in fields.items() if value is not None}
    for name in given:
        if name in _FILE_FIELDS:
            raise InputError(
                f"A request can't name a file as {name}. Upload pictures to /v1/images/edits, and "
                "ask for the server's LoRAs with <lora:NAME> in the prompt."
            )
        check_choice("field", name[:80], [*Call.model_fields, *_EXTRAS, *_IGNORED])
    try:
        call, extras = Call.model_validate(given), _Extras.model_validate(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]}: {fault['msg']}.") from None
    options = extras.model_dump(exclude_unset=True)
    if call.size != "auto":
        sides = re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", call.size)
        if not sides or options.keys() & {"width", "height"}:
            raise InputError("Give size as auto or as in 512x768, and without width or height.")
        options |= {"width": int(sides[1]), "height": int(sides[2])}
    return call, Request(call.prompt, count=call.n, **options)


def open_upload(name: str, data: bytes) -> Image.Image:
    """Return an uploaded image, of which only the header has been read."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
    except Image.DecompressionBombError:
        image = None
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"Can't read the {name}. Send a PNG, JPEG or WebP file.") from None
    if image is None or image.width * image.height > MAX_UPLOAD_PIXELS:
        raise InputError(f"The {name} has over {MAX_UPLOAD_PIXELS // 10**6} megapixels. Shrink it.")
    return image


def mask_for(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """Return our mask for OpenAI's: what is transparent in the mask, or else in the picture."""
    source = mask or picture
    if not source.has_transparency_data:
        return mask
    try:
        holes = ImageOps.invert(ImageOps.exif_transpose(source).convert("RGBA").getchannel("A"))
    except Exception:
        raise InputError("An image is cut short or damaged. Send it again.") from None
    return holes if holes.getbbox() else mask
