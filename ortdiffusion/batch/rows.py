"""The rows of a prompt file, whatever its format."""

import difflib
import importlib.util
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion import OrtDiffusionError
from ortdiffusion.batch.delimited import FENCE, HeaderLine, find_header, read_delimited
from ortdiffusion.batch.tables import (
    HEADER_WITHIN,
    Columns,
    NamedCells,
    option_of,
    read_cell,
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
_DOUBTS = (
    ("seed", re.compile(r"^[0-9]{14}[1-9]0{3,}$"), "ends in zeros, as if a spreadsheet rounded it"),
    ("prompt", re.compile(r"[\0-\x08\x0e-\x1f\xa0\u200b]"), _INVISIBLE),
    ("prompt", re.compile(r"^0$"), _EMPTY_FORMULA),
    ("negative", re.compile(r"^0$"), _EMPTY_FORMULA),
)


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
    folder, seen, doubts = path.absolute().parent, set[str](), list(_DOUBTS)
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
        for name, pattern, doubt in doubts.copy():
            if pattern.search(str(options.get(name))):
                warn(f"Line {line}, and perhaps others: Its {name} {doubt}.", name)
                doubts.remove((name, pattern, doubt))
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


# Infinity stays text, which no option takes and which the results can hold.
_JSON = json.JSONDecoder(
    object_pairs_hook=_Object,
    parse_float=lambda text: number if math.isfinite(number := float(text)) else text,
    parse_constant=lambda name: None if name == "NaN" else name,
)
