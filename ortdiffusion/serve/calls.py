"""Reading a call's fields: OpenAI's, and those of `Request`. None of them can name a file."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

import pydantic

from ortdiffusion import Request
from ortdiffusion.aliases import option_name, own_options
from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.files import map_files
from ortdiffusion.serve.add_ons import check_is_no_path
from ortdiffusion.serve.bodies import check_text_size

MAX_IMAGES = 10
_FILE_FIELDS = [field.name for field in dataclasses.fields(Request) if "file" in field.metadata]
_Scaled = str | tuple[str, float | None]
_ADD_ONS = dict.fromkeys(("controlnet", "ip_adapter"), _Scaled | list[_Scaled]) | {"upscaler": str}
_EXTRAS: dict[str, Any] = _ADD_ONS | {
    field.name: field.type
    for field in dataclasses.fields(Request)
    if field.name not in ("prompt", "count", *_FILE_FIELDS)
}
_OTHER_OPTIONS = {"prompt": str, "count": int, "batch_count": int, "size": str, "scheduler": str}
_TYPES = {name: pydantic.TypeAdapter(kind) for name, kind in (_EXTRAS | _OTHER_OPTIONS).items()}
_LISTS = [name for name, kind in _TYPES.items() if "'array'" in str(kind.json_schema())]
_FORM_INDEX = re.compile(r"\[[0-9]{0,3}\]$")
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
    fields = [(name, value) for name, value in fields if value is not None]
    check_text_size(sum(len(each) for field in fields for each in field if isinstance(each, str)))
    given = _with_lists(fields)
    own, options = {}, {}
    for spelling, value in given.items():
        name = "svg" if spelling.startswith("svg[") else spelling  # a form's `svg[model]`
        name = option_name(name) or name
        if name in _FILE_FIELDS and name not in _ADD_ONS:
            raise InputError(
                f"A request can't name a file as {name}. Upload pictures to /v1/images/edits, and "
                "name the server's embeddings, or its LoRAs as <lora:NAME>, in the prompt."
            )
        if name not in _TYPES:
            check_choice("field", name[:80], [*Call.model_fields, *_EXTRAS, *_IGNORED])
            own[name] = value
        elif (name, value) != ("size", "auto"):
            options[spelling] = _validated(spelling, _TYPES[name], value)
    options = own_options(options)
    for name in _ADD_ONS:
        map_files(options.get(name), partial(check_is_no_path, name))
    if "prompt" not in options:
        raise InputError('prompt: Field required. Send {"prompt": "..."}.')
    own |= {"prompt": options.pop("prompt"), "n": options.pop("count", 1)}
    if options.get("width") and options.get("height"):
        own["size"] = f"{options['width']}x{options['height']}"
    call: Call = _validated("", _CALL, own)
    if has_alpha and (call.background, call.output_format) == ("transparent", "jpeg"):
        raise InputError("A JPEG can't be transparent. Ask for the output_format png or webp.")
    warnings = list(_unhonoured(call, own, has_alpha))
    return call, Request(call.prompt, count=call.n, **options), warnings


def _with_lists(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the fields by name. A form has a list as repeats of `name`, `name[]` or `name[0]`."""
    given: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for spelling, value in fields:
        if option_name(stem := _FORM_INDEX.sub("", spelling[:80])) in _LISTS:
            lists.setdefault(stem, []).append(value)
        else:
            given[spelling] = value
    return given | {name: values if values[1:] else values[0] for name, values in lists.items()}


def _validated(name: str, kind: pydantic.TypeAdapter[Any], value: object) -> Any:
    try:
        return kind.validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{name or fault['loc'][0]}: {fault['msg']}.") from None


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
