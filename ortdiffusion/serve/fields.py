"""The fields of a call, by the table of options: read from its body, and described for OpenAPI.

No field can name a file.
"""

import json
import string
from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import fastapi
import pydantic

from ortdiffusion.aliases import ANY_SEED
from ortdiffusion.errors import InputError, about, check_choice
from ortdiffusion.files import map_files
from ortdiffusion.messages import as_keyword, option, worded
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS, OPTIONS, option_name, request_fields
from ortdiffusion.serve.errors import HttpError

MAX_IMAGES = 10
MAX_BODY_BYTES = 25 * 10**6
EVENTS = "text/event-stream"
# The options that a client sends as values. Images are uploads, and LoRAs are tags in the prompt.
VALUE_FIELDS = [name for name, row in FIELDS.items() if row.add_on or not row.file]
IMAGE_FIELDS = [name for name, row in FIELDS.items() if row.file == "image"]
_MAX_TEXT_BYTES = 2 * 10**6  # holds the longest prompts, and parses without stalling the loop
_MAX_FIELDS = 100
_BASE64 = f"{string.ascii_letters}{string.digits}+/".encode()
_LIMITS = {"count": (1, MAX_IMAGES), "seed": (ANY_SEED, 2**64 - 1)}  # in place of the table's
_LISTS = {"outpaint", *(name for name in VALUE_FIELDS if FIELDS[name].is_list)}


def _json_type(name: str) -> Any:
    """Return an option's type. Its limits and choices are only described: `Request` checks them."""
    row = OPTIONS[name]
    rules: dict[str, Any] = {"enum": list(row.choices)} if row.choices else {}
    rules |= zip(("minimum", "maximum"), _LIMITS.get(name, row.limits or ()), strict=False)
    kind: Any = Annotated[
        str if row.kind is Path else row.kind, pydantic.Field(json_schema_extra=rules)
    ]
    if row.add_on and row.is_list:
        kind |= tuple[str, float | None]  # with its scale
    if row.is_list or name == "outpaint":
        kind |= list[kind] if row.is_list else list[int]
    description = worded(row.help, as_keyword)
    if row.file:
        description += " Here, only a name." if row.add_on else " A data: URL, or a form's file."
    return Annotated[kind, pydantic.Field(title=row.label, description=description)]


TYPES = {name: _json_type(name) for name, row in OPTIONS.items() if row.scope != "pipeline"}
_adapter = cache(pydantic.TypeAdapter)


async def read_fields(http: fastapi.Request) -> list[tuple[str, Any]]:
    """Return the fields of JSON or of a form, whose files become bytes."""
    if http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        limits = {"max_files": 20, "max_fields": _MAX_FIELDS, "max_part_size": MAX_BODY_BYTES}
        async with http.form(**limits) as form:
            return [
                (name, value if isinstance(value, str) else await value.read())
                for name, value in form.multi_items()
            ]
    body = await http.body()
    # A parsed list takes many times its bytes, and each of its items needs punctuation.
    _check_text_size(len(body.translate(None, _BASE64)))
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError('The body isn\'t a JSON object. Send {"prompt": "..."}.')
    if len(fields) > _MAX_FIELDS:
        raise InputError(f"The body has over {_MAX_FIELDS} fields. Send fewer.")
    return list(fields.items())


def read_options(
    fields: Iterable[tuple[str, Any]], images: Collection[str], others: Collection[str]
) -> tuple[dict[str, Any], dict[str, list[Any]], dict[str, Any]]:
    """Return the keywords for `Request`, what was sent as each of `images`, and the `others`."""
    values, sent = _sorted_out(fields, images)
    own, options = {}, {}
    for spelling, value in values.items():
        with about(name := field_name(spelling)):
            if name in FIELDS and name not in VALUE_FIELDS:
                raise InputError(
                    f"A request can't name a file as {option(name)}. Upload images to "
                    "/v1/images/edits, and name the server's embeddings, or its LoRAs as "
                    "<lora:NAME>, in the prompt."
                )
            if name not in TYPES:
                check_choice("field", name, dict.fromkeys([*others, *VALUE_FIELDS]))
                own[name] = value
            elif (name, value) != ("size", "auto"):
                options[spelling] = validated(TYPES[name], value, spelling)
            if name in ADD_ON_FIELDS:
                map_files(options[spelling], partial(_check_is_no_path, name))
    options = request_fields(options)
    if "prompt" not in options:
        raise InputError('prompt: Field required. Send {"prompt": "..."}.', field="prompt")
    return options, sent, own


def field_name(spelling: str) -> str:
    """Return our name for a client's field."""
    return "image" if spelling == "images" else option_name(spelling) or spelling


def stem(key: str) -> str:
    """Return a field's name without a form's index, as in `image[]` or `images[0][image_url]`."""
    return key[:80].partition("[")[0]


def validated(kind: Any, value: object, spelling: str = "") -> Any:
    """Return a whole body as this type, or the value of the field that has this `spelling`."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        field = None if spelling or not fault["loc"] else str(fault["loc"][0])[:40]
        message = f"{spelling or field or 'The body'}: {fault['msg']}."
        raise InputError(message, field=field) from None


def body_of(
    own: Any, options: Iterable[str] = (), takes_forms: bool = False, streams: bool = False
) -> dict[str, Any]:
    """Return a route's `openapi_extra`, for the fields of its `own` type and these options.

    The routes parse their own bodies, so FastAPI can't describe them.
    """
    schema = _adapter(own).json_schema()
    schema["properties"] |= {name: _adapter(TYPES[name]).json_schema() for name in options}
    kinds = ("application/json", "multipart/form-data")[: 1 + takes_forms]
    content = {kind: {"schema": schema} for kind in kinds}
    events = {"responses": {"200": {"content": {EVENTS: {"schema": {"type": "string"}}}}}}
    return {"requestBody": {"required": True, "content": content}, **(events if streams else {})}


def _check_is_no_path(field: str, name: object) -> None:
    """Raise for a path or a hub id, before `Request` would look up a ~user in it."""
    if isinstance(name, str) and (name.startswith("~") or "/" in name or "\\" in name):
        raise InputError(
            f"A request can't name a file or a download as {option(field)}. Give one of the names "
            "that /v1/add-ons lists."
        )


def _check_text_size(size: int) -> None:
    if size > _MAX_TEXT_BYTES:
        message = "The fields have over 2 MB, apart from images. Shorten the prompts."
        raise HttpError(413, "body_too_large", message)


def _sorted_out(
    fields: Iterable[tuple[str, Any]], images: Collection[str]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the values by their spellings, and the images by our names. A form repeats a list."""
    sent: dict[str, list[Any]] = {name: [] for name in images}
    repeats: dict[str, list[Any]] = {}
    text_size = 0
    for key, value in (field for field in fields if field[1] is not None):
        if (name := field_name(stem(key))) in sent:
            sent[name] += value if isinstance(value, list) else [value]
        elif isinstance(value, bytes):
            cause = f"This route takes no file as {stem(key)!r}."
            raise InputError(f"{cause} Send files only as {', '.join(images)}.", field=name)
        else:
            repeats.setdefault(stem(key), []).append(value)
            text_size += len(key) + (len(value) if isinstance(value, str) else 0)
    _check_text_size(text_size)
    lists = {n: values for n, values in repeats.items() if values[1:] and field_name(n) in _LISTS}
    return {spelling: values[-1] for spelling, values in repeats.items()} | lists, sent
