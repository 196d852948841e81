"""The rows of a prompt file, whatever its format."""

import difflib
import importlib.util
import json
import logging
import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion.aliases import OPTIONS, own_options
from ortdiffusion.batch import delimited
from ortdiffusion.batch.cells import option_of, read_cell
from ortdiffusion.batch.tables import XLS_START, ZIP_START, NamedCells, read_table
from ortdiffusion.errors import InputError, SetupError, check_choice, first_line, install_command
from ortdiffusion.texts import read_lines

log = logging.getLogger(__name__)

MAX_ROWS = 1_000_000
MAX_JSON_DEPTH = 50
_TEXTS, _WORKBOOKS = (".txt", ".csv", ".tsv", ".jsonl"), (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_MOST_COLUMNS_CHECKED = 100
_KNOWN_COLUMNS = [name for option, others in OPTIONS.items() for name in (option, *others)]
_FOR_ALL_ROWS = re.compile(r"(sd|base)?(model|checkpoint|ckpt|refiner)+(name|id|path)?")
_SCALE = re.compile(r"(control(net)?|ipadapter|ip)(conditioning)?(scale|weight|strength)s?")
_INVISIBLE = "has no-break spaces or invisible characters, which can change the picture"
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
    path: Path, encoding: str | None = None, sheet: str | None = None, takes_references: bool = True
) -> Iterator[Row]:
    # For any other model, a column of that name is most likely a customer's or an order's number.
    idle = () if takes_references else ("reference",)
    folder, seen, doubts = path.absolute().parent, set[str](), list(_DOUBTS)
    for line, cells in _cells(path, encoding, sheet, idle):
        if isinstance(cells, InputError):
            yield Row(line, {}, {}, str(cells))
            continue
        columns = {name: value for name, value in cells if option_of(name) in (None, *idle)}
        for name in columns if len(seen) < _MOST_COLUMNS_CHECKED else ():
            if name not in seen:
                seen.add(name)
                _warn_of_column(name)
        try:
            options = _options([cell for cell in cells if cell[0] not in columns], folder)
        except InputError as error:
            prompt = next((value for name, value in cells if option_of(name) == "prompt"), "")
            yield Row(line, {"prompt": str(prompt)}, columns, str(error))
            continue
        for name, pattern, doubt in doubts.copy():
            if pattern.search(str(options.get(name))):
                log.warning("Line %d, and perhaps others: Its %s %s.", line, name, doubt)
                doubts.remove((name, pattern, doubt))
        yield Row(line, options, columns)


def _options(cells: list[tuple[str, Any]], folder: Path) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, cell in cells:
        value = read_cell(option, cell, folder) if (option := option_of(name)) else None
        if value is not None and given.setdefault(name, value) != value:
            raise InputError(f"{name!r} is given twice, and the two differ. Leave out one of them.")
    options = own_options(given)
    if options.get("prompt", "") == "":
        raise InputError("It has no prompt. Add one, or remove the row.")
    return options


def _warn_of_column(name: str) -> None:
    letters = re.sub(r"[\W_]", "", name[:40].lower())
    if option_of(name):
        log.warning(
            "The column %r is only copied to the results, since this model takes no reference "
            "images.",
            name,
        )
    elif _SCALE.fullmatch(letters):
        log.warning(
            "The column %r is only copied to the results. Write a scale after its model's name, "
            "as in NAME:0.8.",
            name,
        )
    elif _FOR_ALL_ROWS.fullmatch(letters):
        log.warning(
            "The column %r is only copied to the results. Every row is drawn with the model that "
            "the command names, so run one batch for each model.",
            name,
        )
    elif near := difflib.get_close_matches(name[:100].lower(), _KNOWN_COLUMNS, n=1, cutoff=0.8):
        log.warning("The column %r isn't a setting. Did you mean %r?", name, near[0])


def _cells(
    path: Path, encoding: str | None, sheet: str | None, idle: Collection[str]
) -> Iterator[NamedCells]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise InputError(f"{suffix} files aren't read. Save {path} as .xlsx, or as CSV in UTF-8.")
    check_choice("kind of prompt file", suffix, _TEXTS + _WORKBOOKS)
    if suffix in _WORKBOOKS:
        if not importlib.util.find_spec("openpyxl"):
            raise SetupError(f"{suffix} files need openpyxl. Run {install_command('xlsx')}.")
        from ortdiffusion.batch.workbook import read_workbook

        return read_table(read_workbook(path, sheet), idle)
    if sheet is not None:
        raise InputError(f"--sheet is for workbooks, and {path} is text. Leave it out.")
    lines = _lines(path, encoding)
    filled = [
        number
        for number, line in enumerate(lines, start=1)
        if line.strip() and not delimited.FENCE.fullmatch(line)
    ]
    if not filled:
        return iter(())
    first = lines[filled[0] - 1].strip()
    if suffix == ".jsonl":
        if first.startswith("[") or first == "{":
            raise InputError(f"{path} is JSON, not JSON Lines. Write one object to a line.")
        return ((number, _json_object(lines[number - 1])) for number in filled)
    _check_not_misnamed(path, first)
    top = delimited.find_header(lines)
    if suffix == ".txt" and not (top and _is_table(path, top, top.place + 1 == filled[0])):
        return ((number, _plain_line(lines[number - 1])) for number in filled)
    if top is None:
        raise InputError(
            f"{path} has no column named prompt, so which one holds the prompts can't be told. "
            "Add that header, or give a .txt file with one prompt to a line."
        )
    return read_table(delimited.read_records(lines, top), idle)


def _lines(path: Path, encoding: str | None) -> list[str]:
    if os.path.isfile(path):  # noqa: PTH113 (a pipe can be read only once)
        with suppress(OSError), path.open("rb") as file:  # `read_lines` reports those
            if file.read(4) in (ZIP_START, XLS_START):
                raise InputError(
                    f"{path} isn't plain text. If it is a workbook, open it in a spreadsheet and "
                    "save it as .xlsx."
                )
    lines = read_lines(path, encoding, "Give its encoding with --encoding, or save it as UTF-8")
    if sum(map(bool, lines)) > MAX_ROWS + 1:
        raise InputError(f"{path} has over {MAX_ROWS:,} lines. Split it up.")
    return lines


def _check_not_misnamed(path: Path, first: str) -> None:
    if first.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    cells = _json_object(first) if first.startswith("{") else None
    has_prompt_key = isinstance(cells, list) and any(option_of(k) == "prompt" for k, _ in cells)
    if has_prompt_key or first in ("{", "[") or first.startswith('[{"'):
        raise InputError(f"{path} looks like JSON. Write one object to a line, in a .jsonl file.")


def _is_table(path: Path, top: delimited.HeaderLine, is_first: bool) -> bool:
    """Tell whether a .txt file is a table, which is how Excel names one with tabs."""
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
