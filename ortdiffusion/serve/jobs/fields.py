"""Reading the fields of `Request` from a call. None of them can name a file."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import pydantic

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.files import map_files
from ortdiffusion.options import FILE_FIELDS, option_name, request_fields
from ortdiffusion.serve.bodies import check_text_size
from ortdiffusion.serve.jobs.add_ons import check_is_no_path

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
