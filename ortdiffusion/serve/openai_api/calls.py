"""Reading a call's fields: OpenAI's, and those of `Request`."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import pydantic

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.serve.jobs.fields import MAX_IMAGES, read_options, validated

# These tune OpenAI's own models and service. Each has the reason that it is ignored.
_IGNORED = {
    **dict.fromkeys(("quality", "complexity"), "steps sets how much work an image gets"),
    "style": "only the prompt sets the style",
    "moderation": "only the server's owner sets that",
    "input_fidelity": "strength sets how much an edit changes",
    "output_compression": "JPEG and WebP always have a quality of 95",
    **dict.fromkeys(("user", "safety_identifier"), "this server doesn't tell users apart"),
    **dict.fromkeys(
        ("store", "previous_request_id", "encrypted_edit_state"), "this server stores nothing"
    ),
    **dict.fromkeys(("frame_count", "frame_duration_ms"), "this server draws no animations"),
    "svg": "this server draws no SVG",
}


class Call(pydantic.BaseModel):
    prompt: str
    model: str | None = None
    n: int = pydantic.Field(1, ge=1, le=MAX_IMAGES)
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    partial_images: int = pydantic.Field(0, ge=0, le=3)


_CALL = pydantic.TypeAdapter(Call)


def read_call(
    fields: Iterable[tuple[str, Any]], has_alpha: bool = False
) -> tuple[Call, Request, list[str]]:
    """Return the call, its request, and a warning for each field that can't be honoured."""
    options, own = read_options(fields, [*Call.model_fields, *_IGNORED])
    own |= {"prompt": options.pop("prompt"), "n": options.pop("count", 1)}
    if options.get("width") and options.get("height"):
        own["size"] = f"{options['width']}x{options['height']}"
    call: Call = validated("", _CALL, own)
    if has_alpha and (call.background, call.output_format) == ("transparent", "jpeg"):
        raise InputError("A JPEG can't be transparent. Ask for the output_format png or webp.")
    warnings = list(_unhonoured(call, own, has_alpha))
    return call, Request(call.prompt, count=call.n, **options), warnings


def _unhonoured(call: Call, given: dict[str, Any], has_alpha: bool) -> Iterator[str]:
    for name, reason in _IGNORED.items():
        value = given.get(name, False)
        if value is not False and value not in ("", "auto", "false"):  # those ask for nothing
            yield f"{name} is ignored: {reason}."
    if call.background == "transparent" and not has_alpha:
        yield "The background is opaque: this model can't draw transparency."
    if call.partial_images and not call.stream:
        yield "partial_images is ignored: only a stream has them."
    if call.response_format == "url" and call.stream:
        yield "response_format is ignored: a stream's images are in b64_json."
