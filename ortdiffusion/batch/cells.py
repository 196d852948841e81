"""Reading what people type in a cell as a field of `Request`."""

import dataclasses
import re
import typing
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from ortdiffusion import Request
from ortdiffusion.errors import InputError

FIELDS = {field.name: field for field in dataclasses.fields(Request)}
FILE_FIELDS = [name for name, field in FIELDS.items() if "file" in field.metadata]
_ALIASES = {"negative_prompt": "negative", "cfg_scale": "guidance", "guidance_scale": "guidance"}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "nein", "faux", "non"), False)
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3}){0,6}")


def field_name(header: str) -> str | None:
    name = re.sub(r"[\s_-]+", "_", header.strip(" \t\xa0\u200b-").lower())
    name = _ALIASES.get(name, name)
    return name if name in FIELDS else None


def read_cell(name: str, value: Any, folder: Path) -> Any:
    """Return a cell's value, or None if it is blank. Paths start from `folder`."""
    if name in ("prompt", "negative"):
        return value.strip() if isinstance(value, str) else value
    if isinstance(value, str) and (value := value.strip()).lower() in _BLANKS:
        return None
    if name in FILE_FIELDS:
        if "as_list" not in FIELDS[name].metadata:
            return _path(value, folder)
        items = value.split("|") if isinstance(value, str) else value
        return [_path(item, folder) for item in items] if isinstance(items, list) else items
    kinds = typing.get_args(FIELDS[name].type) or (FIELDS[name].type,)
    if isinstance(value, str):
        value = _from_text(name, unicodedata.normalize("NFKC", value).lower(), kinds[0])
    elif isinstance(value, float) and int in kinds and abs(value) < 2**53 and value.is_integer():
        value = int(value)
    return None if name == "seed" and value == -1 else value  # the web UI's "any seed"


def _from_text(name: str, text: str, kind: Any) -> Any:
    if kind is bool:
        return _TRUTHS.get(text, text)
    if kind is int:
        return _whole(name, text)
    if kind is float and _NUMBER.fullmatch(digits := text.removesuffix("%").strip()):
        return float(Decimal(digits.replace(",", ".")) / (100 if text.endswith("%") else 1))
    return text


def _whole(name: str, text: str) -> int | str:
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] in ".," and not grouped[2] and text.endswith("000"):
            raise InputError(
                f"{name} is {text!r}, which is {text[:-4]} or {text[:-4]}000, by the country. "
                "Write it without the separator."
            )
        return int(text.replace(grouped[1], ""))
    if not _NUMBER.fullmatch(text):
        return text
    if name == "seed" and "e" in text:
        raise InputError(
            f"The seed {text!r} has lost digits to a spreadsheet. Format that column as text."
        )
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else text


def _path(value: Any, folder: Path) -> Any:
    if isinstance(value, list) and value:  # a LoRA with its scale
        return [_path(value[0], folder) if isinstance(value[0], str) else None, *value[1:]]
    if not isinstance(value, str):
        return value
    text = value.strip().strip('"').replace("\\", "/")
    return text if text.startswith("~") else str(folder / text)
