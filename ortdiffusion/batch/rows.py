"""The rows of a prompt file, whatever its format."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ortdiffusion.batch.cells import FIELDS, field_name, read_cell
from ortdiffusion.batch.tables import find_header, read_table, warn_of_near_miss
from ortdiffusion.errors import InputError, check_choice, first_line
from ortdiffusion.texts import read_lines

MAX_ROWS = 1_000_000
_MOST_COLUMNS_CHECKED = 100
_FENCE = re.compile(r"```[a-z]*")
_Cells: TypeAlias = Iterator[tuple[int, dict[str, Any] | InputError]]


class Row(NamedTuple):
    line: int
    options: dict[str, Any]  # fields of `Request`
    columns: dict[str, Any]  # the others
    error: str | None = None


def read_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    check_choice("kind of prompt file", path.suffix.lower(), (".txt", ".csv", ".tsv", ".jsonl"))
    lines = read_lines(path, encoding, "Give its encoding with --encoding, or save it as UTF-8")
    folder, seen = path.absolute().parent, set(FIELDS)
    if sum(map(bool, lines)) > MAX_ROWS + 1:
        raise InputError(f"{path} has over {MAX_ROWS:,} lines. Split it up.")
    for line, cells in _cells(lines, path):
        if isinstance(cells, InputError):
            yield Row(line, {}, {}, str(cells))
            continue
        columns = {name: value for name, value in cells.items() if name not in FIELDS}
        for name in columns.keys() - seen if len(seen) < _MOST_COLUMNS_CHECKED else ():
            seen.add(name)
            warn_of_near_miss(name)
        try:
            read = {n: read_cell(n, value, folder) for n, value in cells.items() if n in FIELDS}
            if read.get("prompt") in (None, ""):
                raise InputError("It has no prompt. Add one, or remove the row.")
            yield Row(line, {n: value for n, value in read.items() if value is not None}, columns)
        except InputError as error:
            yield Row(line, {"prompt": str(cells.get("prompt", ""))}, columns, str(error))


def _cells(lines: list[str], path: Path) -> _Cells:
    lines = ["" if _FENCE.fullmatch(line) else line for line in lines]  # as chat bots write them
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    first = next((line.strip() for line in lines if line.strip()), "")
    if path.suffix.lower() == ".jsonl":
        if first.startswith("[") or first == "{":
            raise InputError(f"{path} is JSON, not JSON Lines. Write one object to a line.")
        return ((number, _json_object(line)) for number, line in filled)
    header = find_header(lines)
    if path.suffix.lower() == ".txt":  # which is also how Excel names a TSV
        is_table = header and (header.separator == "\t" or field_name(first) == "prompt")
        if not is_table:
            return ((number, {"prompt": line}) for number, line in filled)
    if header is None:
        raise InputError(
            f"{path} has no column named prompt, so which one holds the prompts can't be told. "
            "Add that header, or give a .txt file with one prompt to a line."
        )
    return read_table(lines, header, path)


def _json_object(line: str) -> dict[str, Any] | InputError:
    try:
        content = json.loads(line.strip().removesuffix(","), parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        return InputError(f"It isn't JSON ({first_line(error)}). Write one object to a line.")
    if isinstance(content, str):
        return {"prompt": content}
    if not isinstance(content, dict):
        return InputError('It isn\'t an object. Write {"prompt": "..."}.')
    cells = {field_name(name) or name: value for name, value in content.items()}
    return cells if len(cells) == len(content) else InputError("It names a field twice. Drop one.")
