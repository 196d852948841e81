"""CSV and TSV, as spreadsheets and people write them."""

import csv
import difflib
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion.batch.cells import FIELDS, field_name
from ortdiffusion.errors import InputError

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # spreadsheets don't always quote commas in a file of one column
_MOST_TITLE_ROWS = 30
_TOTALS = ("total", "totals", "grand total", "sum", "summe")


class Header(NamedTuple):
    place: int  # its line's index
    separator: str
    names: list[str]


def find_header(lines: list[str]) -> Header | None:
    """Return the line near the top that names a prompt column, and the most other fields."""
    filled = (index for index, line in enumerate(lines) if line.strip(" \t,;"))
    headers = [
        Header(index, separator, names)
        for index in itertools.islice(filled, _MOST_TITLE_ROWS)
        for separator in _SEPARATORS
        if len(lines[index]) < csv.field_size_limit()
        and "prompt" in map(field_name, names := next(_reader([lines[index]], separator, False)))
    ]
    return max(headers, key=lambda each: (len(_fields(each)), -each.place), default=None)


def read_table(
    lines: list[str], header: Header, path: Path
) -> Iterator[tuple[int, dict[str, str] | InputError]]:
    """Yield each row's line number, and its filled cells by their column's name."""
    names = _distinct_names(header, path)
    for line, cells in _records(lines, header):
        if isinstance(cells, InputError):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(names) :]):
            fault = f"It has {len(cells)} cells, and the header {len(names)}"
            yield line, InputError(f"{fault}. Put quotes around text with {header.separator!r}.")
        elif cells[1:] and cells[0].strip(" :").lower() in _TOTALS:
            yield line, InputError("It looks like a row of totals. Remove it, or reword it.")
        elif cells != header.names:  # joined files repeat it
            pairs = zip(names, map(str.strip, cells), strict=False)
            if row := {name: cell for name, cell in pairs if cell}:
                yield line, row


def warn_of_near_miss(name: str) -> None:
    if near := difflib.get_close_matches(name.lower(), FIELDS, n=1, cutoff=0.8):
        log.warning("The column %r isn't a setting. Did you mean %r?", name, near[0])


def _fields(header: Header) -> list[str]:
    return list(filter(None, map(field_name, header.names)))


def _distinct_names(header: Header, path: Path) -> list[str]:
    names: dict[str, None] = {}
    for number, stated in enumerate(header.names, start=1):
        name = field_name(stated) or stated.strip() or f"column {number}"
        if name in names and name in FIELDS:
            raise InputError(f"{path} has two {name} columns, and either could be meant. Drop one.")
        names[f"{name} ({number})" if name in names else name] = None
    return list(names)


def _records(lines: list[str], header: Header) -> Iterator[tuple[int, list[str] | InputError]]:
    separator = header.separator if len(header.names) > 1 else _NO_SEPARATOR
    start = header.place + 1
    while start < len(lines):
        # A new reader for each row, so that a stray quote spoils only its own.
        text = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = _reader(text, separator, strict=True)
        try:
            yield start + 1, next(reader)
            start += reader.line_num
        except csv.Error:
            fault = "Its quotes don't pair up, so where its cells end can't be told"
            yield start + 1, InputError(f'{fault}. Inside a quoted cell, write " as "".')
            start += 1


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
