"""Reading the fields of `Request` from a call. None of them can name a file."""

import dataclasses
import json
import re
import string
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import fastapi
import pydantic
from starlette.responses import Response

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.files import map_files
from ortdiffusion.options import FILE_FIELDS, option_name, request_fields
from ortdiffusion.serve.errors import ErrorBody, HttpError
from ortdiffusion.serve.jobs.add_ons import check_is_no_path

MAX_BODY_BYTES = 25 * 10**6
_MAX_TEXT_BYTES = 2 * 10**6  # holds the longest prompts, and parses without stalling the loop
_MAX_FIELDS = 100
_BASE64 = f"{string.ascii_letters}{string.digits}+/".encode()


def check_text_size(size: int) -> None:
    if size > _MAX_TEXT_BYTES:
        message = "The fields have over 2 MB, apart from images. Shorten the prompts."
        raise HttpError(413, "body_too_large", message)


def json_response(content: object) -> Response:
    """Return it in ASCII. Names of files and images' records may hold what UTF-8 can't."""
    return Response(json.dumps(content), media_type="application/json")


async def _json_fields(http: fastapi.Request) -> list[tuple[str, Any]]:
    body = await http.body()
    # A parsed list takes many times its bytes, and each of its items needs punctuation.
    check_text_size(len(body.translate(None, _BASE64)))
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError('The body isn\'t a JSON object. Send {"prompt": "..."}.')
    if len(fields) > _MAX_FIELDS:
        raise InputError(f"The body has over {_MAX_FIELDS} fields. Send fewer.")
    return list(fields.items())


async def read_fields(http: fastapi.Request) -> list[tuple[str, Any]]:
    """Return the fields of JSON or of a form, whose files become bytes."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _json_fields(http)
    limits = {"max_files": 20, "max_fields": _MAX_FIELDS, "max_part_size": MAX_BODY_BYTES}
    async with http.form(**limits) as form:
        return [
            (name, value if isinstance(value, str) else await value.read())
            for name, value in form.multi_items()
        ]


MAX_IMAGES = 10
_Scaled = str | tuple[str, float | None]
_ADD_ONS = dict.fromkeys(("controlnet", "ip_adapter"), _Scaled | list[_Scaled]) | {"upscaler": str}
OPTIONS: dict[str, Any] = _ADD_ONS | {
    field.name: field.type
    for field in dataclasses.fields(Request)
    if field.name not in ("prompt", "count", *FILE_FIELDS)
}
_OTHER_OPTIONS = {"prompt": str, "count": int, "batch_count": int, "size": str, "scheduler": str}
_TYPES = {name: pydantic.TypeAdapter(kind) for name, kind in (OPTIONS | _OTHER_OPTIONS).items()}
_LISTS = [name for name, kind in _TYPES.items() if "'array'" in str(kind.json_schema())]
_FORM_INDEX = re.compile(r"\[[0-9]{0,3}\]$")


def read_options(
    fields: Iterable[tuple[str, Any]], others: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keywords for `Request`, the prompt too, and the fields that `others` names."""
    fields = [(name, value) for name, value in fields if value is not None]
    check_text_size(sum(len(each) for field in fields for each in field if isinstance(each, str)))
    own, options = {}, {}
    for spelling, value in _with_lists(fields).items():
        name = "svg" if spelling.startswith("svg[") else spelling  # a form's `svg[model]`
        name = option_name(name) or name
        if name in FILE_FIELDS and name not in _ADD_ONS:
            raise InputError(
                f"A request can't name a file as {name}. Upload pictures to /v1/images/edits, and "
                "name the server's embeddings, or its LoRAs as <lora:NAME>, in the prompt."
            )
        if name not in _TYPES:
            check_choice("field", name[:80], [*others, *OPTIONS])
            own[name] = value
        elif (name, value) != ("size", "auto"):
            options[spelling] = validated(spelling, _TYPES[name], value)
    options = request_fields(options)
    for name in _ADD_ONS:
        map_files(options.get(name), partial(check_is_no_path, name))
    if "prompt" not in options:
        raise InputError('prompt: Field required. Send {"prompt": "..."}.')
    return options, own


def validated(name: str, kind: pydantic.TypeAdapter[Any], value: object) -> Any:
    try:
        return kind.validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = name or ".".join(str(each)[:40] for each in fault["loc"][:1]) or "The body"
        raise InputError(f"{place}: {fault['msg']}.") from None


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


EVENTS = "text/event-stream"
ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"model": ErrorBody, "description": "The cause, and a remedy."}
}
SECURITY: dict[str, Any] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "basic": {"type": "http", "scheme": "basic", "description": "The key is the password."},
}


def body_of(
    *models: type[pydantic.BaseModel],
    optional: Mapping[str, Any] | None = None,
    takes_forms: bool = False,
    streams: bool = False,
) -> dict[str, Any]:
    """Return a route's `openapi_extra`, for the models' fields and these further ones."""
    schemas = [each.model_json_schema() for each in models]
    further = {n: pydantic.TypeAdapter(kind).json_schema() for n, kind in (optional or {}).items()}
    schema = {
        "type": "object",
        "properties": further | {n: p for each in schemas for n, p in each["properties"].items()},
        "required": [name for each in schemas for name in each.get("required", ())],
    }
    kinds = ("application/json", "multipart/form-data")[: 1 + takes_forms]
    content = {kind: {"schema": schema} for kind in kinds}
    events = {"responses": {"200": {"content": {EVENTS: {"schema": {"type": "string"}}}}}}
    return {"requestBody": {"required": True, "content": content}, **(events if streams else {})}
