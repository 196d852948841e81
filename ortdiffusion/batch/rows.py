"""The rows of a prompt file, whatever its format, and the values of their cells."""

import difflib
import importlib.util
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import OrtDiffusionError, aliases
from ortdiffusion.batch.tables import (
    FENCE,
    HEADER_WITHIN,
    NUMBER,
    Columns,
    HeaderLine,
    NamedCells,
    find_header,
    is_blank,
    is_number,
    option_of,
    read_delimited,
    read_table,
)
from ortdiffusion.errors import InputError, SetupError, check_choice, first_line, install_command
from ortdiffusion.files import read_lines
from ortdiffusion.messages import as_flag, option, warn, worded
from ortdiffusion.options import OPTIONS, request_fields

MAX_ROWS = 1_000_000
MAX_JSON_DEPTH = 50
_TEXTS, _WORKBOOKS = (".txt", ".csv", ".tsv", ".jsonl"), (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_MOST_COLUMNS_CHECKED = 100
_KNOWN_COLUMNS = [
    alias
    for name, row in OPTIONS.items()
    if row.scope != "pipeline"
    for alias in (name, *row.aliases)
]
# Columns that look as if they had an effect, and what to do in their place.
_ADVICE = {
    r"(control(net)?|ipadapter|ip)(conditioning)?(scale|weight|strength)s?": (
        "Write a scale after its model's name, as in NAME:0.8"
    ),
    r"(sd|base)?(model|checkpoint|ckpt|refiner)+(name|id|path)?": (
        "Every row uses the model that the command names, so run one batch for each model"
    ),
    r"references?|ref(erence)?images?": "This model takes no reference images",
}
_INVISIBLE = "has no-break spaces or invisible characters, which can change the image"
_EMPTY_FORMULA = "is 0, which is what a formula gives for an empty cell"
# Values that are used as they are, with one warning for the file.
_SUSPECT = (
    ("seed", re.compile(r"^[0-9]{14}[1-9]0{3,}$"), "ends in zeros, as if a spreadsheet rounded it"),
    ("prompt", re.compile(r"[\0-\x08\x0e-\x1f\xa0\u200b]"), _INVISIBLE),
    ("prompt", re.compile(r"^0$"), _EMPTY_FORMULA),
    ("negative", re.compile(r"^0$"), _EMPTY_FORMULA),
)


# Such as #REF!, #NAME? and #DIV/0!, in any language, and LibreOffice's Err:502.
_FORMULA_ERROR = re.compile(r"#[\xa1\xbf]?[^\W\d_a-z]{3,12}(/0)?[!?]|Err:[0-9]{3}")

_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "nein", "faux", "non"), False)

_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3}){0,6}")


class Row(NamedTuple):
    line: int
    options: dict[str, Any]  # fields of `Request`
    columns: dict[str, Any]  # the others
    error: str | None = None


def read_rows(
    path: Path,
    encoding: str | None = None,
    sheet: str | None = None,
    takes_references: bool = True,
    prompt_column: str | None = None,
) -> Iterator[Row]:
    # For any other model, a column of that name is most likely a customer's or an order's number.
    columns = Columns((prompt_column or "").strip(), () if takes_references else ("reference",))
    folder, seen, suspects = path.absolute().parent, set[str](), list(_SUSPECT)
    line = None
    for line, cells in _cells(path, encoding, sheet, columns):
        if isinstance(cells, InputError):
            yield Row(line, {}, {}, in_columns(cells))
            continue
        named = [(name, columns.option_of(name), value) for name, value in cells]
        copied = {name: value for name, field, value in named if not field}
        for name in copied if len(seen) < _MOST_COLUMNS_CHECKED else ():
            if name not in seen:
                seen.add(name)
                _warn_of_column(name)
        try:
            options = _options(named, folder)
        except InputError as error:
            prompt = next((value for _, field, value in named if field == "prompt"), "")
            yield Row(line, {"prompt": str(prompt)}, copied, in_columns(error))
            continue
        for name, pattern, fault in suspects.copy():
            if pattern.search(str(options.get(name))):
                warn(f"Line {line}, and perhaps others: Its {name} {fault}.", name)
                suspects.remove((name, pattern, fault))
        yield Row(line, options, copied)
    if line is None:
        raise InputError(f"{path} holds no prompts. Write one to a line.")


def in_columns(error: OrtDiffusionError) -> str:
    """Return a row's error, with options named as columns. One that no row can set is a flag."""

    def as_column(name: str, value: str | None) -> str:
        if not option_of(name):
            return as_flag(name, value)
        return repr(name) if value is None else f"{name!r} set to {value}"

    return worded(error.template, as_column)


def read_cell(name: str, value: Any, folder: Path) -> Any:
    """Return a cell's value for the option `name`, or None if blank. Paths start from `folder`."""
    row = OPTIONS[name]
    if isinstance(value, str):
        value = value.strip()
        if _FORMULA_ERROR.fullmatch(value):
            raise InputError(f"{name} is {value}, a spreadsheet's error. Correct that cell.")
        if name == "prompt" or (name == "negative" and not value):  # "" overrides the default
            return value
        # For a mode or a preparation, "none" is a value, which overrides the flag.
        if is_blank(value) and value.lower() != row.blank:
            return None
    if row.file:
        start = None if row.add_on else folder  # an add-on may be a name
        if not row.is_list:
            return _path(value, start)
        if isinstance(value, str):  # with bars or line breaks between the files
            value = list(filter(str.strip, re.split(r"[|\r\n]", value)))
        return [_path(item, start) for item in value] if isinstance(value, list) else value
    if row.is_list and value is not None:
        items = _split(value, row.kind) if isinstance(value, str) else value
        return [_value(name, item) for item in (items if isinstance(items, list) else [items])]
    value = _value(name, value)
    return None if name == "seed" and value == aliases.ANY_SEED else value


def _options(cells: list[tuple[str, str | None, Any]], folder: Path) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, field, cell in cells:
        value = read_cell(field, cell, folder) if field else None
        name = "prompt" if field == "prompt" else name  # `request_fields` knows fewer names for it
        if value is not None and given.setdefault(name, value) != value:
            raise InputError(f"{name!r} is given twice, and the two differ. Leave out one of them.")
    options = request_fields(given)
    if options.get("prompt", "") == "":
        raise InputError("It has no prompt. Add one, or remove the row.")
    return options


def _warn_of_column(name: str) -> None:
    letters = re.sub(r"[\W_]", "", name[:40].lower())
    near = difflib.get_close_matches(name[:100].lower(), _KNOWN_COLUMNS, n=1, cutoff=0.8)
    if advice := next((text for key, text in _ADVICE.items() if re.fullmatch(key, letters)), None):
        warn(f"The column {name!r} is only copied to the results. {advice}.")
    elif near and not option_of(name):
        warn(f"The column {name!r} isn't a setting. Did you mean {near[0]!r}?")


def _cells(
    path: Path, encoding: str | None, sheet: str | None, columns: Columns
) -> Iterator[NamedCells]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise InputError(f"{suffix} files aren't read. Save {path} as .xlsx, or as CSV in UTF-8.")
    check_choice("kind of prompt file", suffix, _TEXTS + _WORKBOOKS)
    if suffix in _WORKBOOKS:
        if not importlib.util.find_spec("openpyxl"):
            raise SetupError(f"{suffix} files need openpyxl. Run {install_command('xlsx')}.")
        from ortdiffusion.batch.workbook import read_workbook

        return read_table(read_workbook(path, sheet, columns))
    if sheet is not None:
        message = f"{option('sheet')} is for workbooks, and {path} is text. Leave it out."
        raise InputError(message, field="sheet")
    remedy = f"Save it as text in UTF-8, or name its {option('encoding')}"
    lines = read_lines(path, encoding, remedy)
    filled = [n for n, line in enumerate(lines) if line.strip() and not FENCE.fullmatch(line)]
    if len(filled) > MAX_ROWS + 1:
        raise InputError(f"{path} has over {MAX_ROWS:,} lines. Split it up.")
    if not filled:
        return iter(())
    first = lines[filled[0]].strip()
    if suffix == ".jsonl":
        if first.startswith("[") or first == "{":
            raise InputError(f"{path} is JSON, not JSON Lines. Write one object to a line.")
        keys = [_keys(lines[place]) for place in filled[:HEADER_WITHIN]]
        if keys[0] and not any(map(columns.header, keys)):
            raise columns.without_prompts(path, keys)
        return ((place + 1, _json_object(lines[place])) for place in filled)
    if first.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    is_object = first.startswith("{") and columns.header(_keys(first))
    if is_object or first in ("{", "[") or first.startswith('[{"'):
        raise InputError(f"{path} looks like JSON. Write one object to a line, in a .jsonl file.")
    top = find_header(path, lines, columns)
    if top and (suffix != ".txt" or columns.prompt or _is_table(path, top, top.place == filled[0])):
        return read_table(read_delimited(lines, top, columns))
    return ((place + 1, _plain_line(lines[place])) for place in filled)


def _is_table(path: Path, top: HeaderLine, is_first: bool) -> bool:
    """Return True if a .txt file is a table, which is how Excel names one with tabs."""
    header = top.header
    if not header.names[1:]:
        return is_first and header.says_prompt
    if top.separator == "\t":
        return header.says_prompt or header.is_unmistakable()
    if header.is_unmistakable() or (is_first and header.says_prompt):
        raise InputError(
            f"{path} looks like a table, with its header on line {top.place + 1}. Rename it to "
            f"end in .csv. If that line is a prompt, reword {header.prompt_name!r} in it."
        )
    return False


def _plain_line(line: str) -> list[tuple[str, Any]] | InputError:
    if line.lstrip().startswith("--prompt "):  # as in the web UI's files of prompts
        return InputError("Flags aren't read from a line. Give options as a .csv file's columns.")
    return [("prompt", line)]


class _Object(dict[str, Any]):
    """A JSON object that remembers a key which is given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json_object(line: str) -> list[tuple[str, Any]] | InputError:
    try:
        content = _JSON.decode(line.strip().removesuffix(","))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
        return InputError(f"It isn't JSON ({cause}). Write one object to a line.")
    except (ValueError, RecursionError) as error:
        return InputError(f"It isn't JSON ({first_line(error)}). Write one object to a line.")
    if isinstance(content, str):
        return [("prompt", content)]
    if not isinstance(content, _Object):
        return InputError('It isn\'t an object. Write {"prompt": "..."}.')
    if _is_deeper([value for _, value in content.pairs], MAX_JSON_DEPTH):
        return InputError(f"It is nested over {MAX_JSON_DEPTH} levels deep. Flatten it.")
    return content.pairs


def _keys(line: str) -> list[str]:
    return [key for key, _ in pairs] if isinstance(pairs := _json_object(line), list) else []


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def _split(text: str, kind: type) -> list[str]:
    """Return a cell's values. A comma parts them too, unless it can be a decimal one."""
    text = text.strip("[]()")  # as pandas saves a list
    comma = r",\s" if kind is float and "." not in text else ","
    return [item.strip().strip("'\"") for item in re.split(rf"[|;]|\r\n?|\n|{comma}", text)]


def _value(name: str, value: Any) -> Any:
    """Return one value of an option, in the option's own type if it can be read as that."""
    row = OPTIONS[name]
    if value is None or (isinstance(value, str) and is_blank(value)):
        return row.blank
    if not isinstance(value, str):
        return _from_json(name, value) if row.kind in (int, float) else value
    text, kind = unicodedata.normalize("NFKC", value).strip().lower(), row.kind
    if name == "outpaint":
        return text.strip("[]()").replace("|", ",")
    if name == "hires" and is_number(factor := text.strip("x\xd7 ")):  # as in 2x
        text = factor
    if kind is bool:
        return _TRUTHS.get(text, text)
    if kind is int:
        return _whole(name, text)
    if kind is float and NUMBER.fullmatch(digits := text.removesuffix("%").strip()):
        return float(Decimal(digits.replace(",", ".")) / (100 if text.endswith("%") else 1))
    if name == "sampler":  # so that two spellings of it agree
        return " ".join(filter(None, aliases.sampler_and_schedule(text)))
    is_free_text = kind is str and row.scope == "request" and not (row.choices or row.blank)
    return value if is_free_text else text


def _from_json(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"{name} must be a number, not {str(value).lower()}.")
    if isinstance(value, int) and abs(value) >= 10**30:
        raise InputError(f"{name} has over 30 digits. Use a smaller number.")
    is_whole = isinstance(value, float) and abs(value) < 2**53 and value.is_integer()
    return int(value) if is_whole and OPTIONS[name].kind is int else value


def _whole(name: str, text: str) -> int | str:
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] in ".," and not grouped[2] and text.endswith("000"):
            raise InputError(
                f"{name} is {text!r}, which is {text[:-4]} or {text[:-4]}000, by the country. "
                "Write it without the separator."
            )
        return int(text.replace(grouped[1], ""))
    if not NUMBER.fullmatch(text):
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


# Infinity stays text, which no option takes and which the results can hold.
_JSON = json.JSONDecoder(
    object_pairs_hook=_Object,
    parse_float=lambda text: number if math.isfinite(number := float(text)) else text,
    parse_constant=lambda name: None if name == "NaN" else name,
)
