"""Reading what people type in a cell as an option."""

import functools
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS, FILE_FIELDS, OPTIONS, option_name

_PLACEHOLDERS = {name: row.blank for name, row in FIELDS.items() if row.blank is not None}
_KINDS = {name: row.kind for name, row in OPTIONS.items()}
_LONGEST_NAME = 60
_BLANKS = {"", "-", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null", "none"}
# Such as #REF!, #NAME? and #DIV/0!, in any language, and LibreOffice's Err:502.
_FORMULA_ERROR = re.compile(r"#[\xa1\xbf]?[^\W\d_a-z]{3,12}(/0)?[!?]|Err:[0-9]{3}")
_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "nein", "faux", "non"), False)
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3}){0,6}")


@functools.lru_cache(maxsize=4096)
def option_of(column: str) -> str | None:
    """Return the option that a column or a key sets, as a key of `OPTIONS`."""
    if len(column) > _LONGEST_NAME or "\xb0" in column:  # N° numbers the rows, and isn't `n`
        return None
    return option_name(re.sub(r"(?i)(?<=prompt)\(?s", "", column))


def is_blank(text: str) -> bool:
    return text.strip().lower() in _BLANKS


def takes_number(option: str | None) -> bool:
    return _KINDS.get(option or "") in (int, float) and option not in _PLACEHOLDERS


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().removesuffix("%").lower()))


def read_cell(name: str, value: Any, folder: Path) -> Any:
    """Return a cell's value for the option `name`, or None if blank. Paths start from `folder`."""
    if isinstance(value, str):
        value = value.strip()
        if _FORMULA_ERROR.fullmatch(value):
            raise InputError(f"{name} is {value}, a spreadsheet's error. Correct that cell.")
        if name == "prompt" or (name == "negative" and not value):  # "" overrides --negative
            return value
        # For a mode or a preparation, "none" is a value, which overrides the flag.
        if is_blank(value) and value.lower() != _PLACEHOLDERS.get(name):
            return None
    if name in FILE_FIELDS:
        start = None if name in ADD_ON_FIELDS else folder  # those may be names
        if not FIELDS[name].is_list:
            return _path(value, start)
        items = _listed(value) if isinstance(value, str) else value
        return [_path(item, start) for item in items] if isinstance(items, list) else items
    if name in _PLACEHOLDERS and value is not None:
        items = _settings(name, value) if isinstance(value, str) else value
        return [_setting(name, item) for item in (items if isinstance(items, list) else [items])]
    if isinstance(value, str) and name != "negative":
        value = _from_text(name, unicodedata.normalize("NFKC", value).lower())
    elif takes_number(name):
        value = _from_json(name, value)
    return None if name == "seed" and value == aliases.ANY_SEED else value


def _listed(text: str) -> list[str]:
    """Return the files in a cell, which has bars or line breaks between them."""
    return [each for each in re.split(r"[|\r\n]", text) if each.strip()]


def _settings(name: str, text: str) -> list[str]:
    """Return a cell's values. A comma parts them too, unless it can be a decimal one."""
    text = text.strip("[]()")  # as pandas saves a list
    has_decimal_commas = _KINDS[name] is float and "." not in text
    comma = r",\s" if has_decimal_commas else ","
    return [each.strip().strip("'\"") for each in re.split(rf"[|;]|\r\n?|\n|{comma}", text)]


def _setting(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and is_blank(value)):
        return _PLACEHOLDERS[name]
    if isinstance(value, str):
        return _from_text(name, value.strip().lower())
    return _from_json(name, value) if _KINDS[name] is float else value


def _from_text(name: str, text: str) -> Any:
    kind = _KINDS.get(name)
    if name == "outpaint":
        return text.strip("[]()").replace("|", ",")
    if name == "hires" and is_number(factor := text.strip("x\xd7 ")):  # as in 2x
        text = factor
    if kind is bool:
        return _TRUTHS.get(text, text)
    if kind is int:
        return _whole(name, text)
    if kind is float and _NUMBER.fullmatch(digits := text.removesuffix("%").strip()):
        return float(Decimal(digits.replace(",", ".")) / (100 if text.endswith("%") else 1))
    if name == "sampler":  # so that two spellings of it agree
        return " ".join(filter(None, aliases.sampler_and_schedule(text)))
    return text


def _from_json(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"{name} must be a number, not {str(value).lower()}.")
    if isinstance(value, int) and abs(value) >= 10**30:
        raise InputError(f"{name} has over 30 digits. Use a smaller number.")
    is_whole = isinstance(value, float) and abs(value) < 2**53 and value.is_integer()
    return int(value) if is_whole and _KINDS[name] is int else value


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
    number = Decimal(text.replace(",", "."))
    if name == "seed" and number.adjusted() >= len(number.as_tuple().digits):
        raise InputError(
            f"The seed {text!r} has lost digits to a spreadsheet. Format that column as text, "
            "and enter the seeds again."
        )
    return int(number) if number == int(number) else text


def _path(value: Any, folder: Path | None) -> Any:
    if isinstance(value, list) and value:  # a name with its scale
        return [_path(value[0], folder) if isinstance(value[0], str) else None, *value[1:]]
    if not isinstance(value, str):
        return value
    text = value.strip().strip('"').replace("\\", "/")
    return text if folder is None or text.startswith("~") else str(folder / text)
