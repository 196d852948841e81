"""The table of prompts in an Excel workbook, read within limits on what the file unpacks to.

openpyxl's worksheets either make an object for every cell of a merged range, or say nothing of
merged and hidden cells. So this uses the parser beneath them, which yields only what is stored.
"""

import bisect
import datetime
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from ortdiffusion.batch.tables import (
    HEADER_WITHIN,
    Columns,
    FaultyCell,
    TableLine,
    first_header,
    is_blank,
)
from ortdiffusion.errors import InputError, check_choice, first_line, size_text
from ortdiffusion.messages import option, warn

MAX_CELLS = 5_000_000  # the rows that have a value, times the columns that have one
MAX_CHARACTERS = 50_000_000  # cells can share one text, so the file's size doesn't bound this
_EXACT_BELOW = 10**15
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_AS_TEXT = "Format that column as text, and enter it again"
_NO_VALUE = "is a formula with no saved value. Recalculate the file in a spreadsheet, and save it"
_MERGED = "is merged with one in another column. Unmerge them, or remove the row"

MAX_UNPACKED_BYTES = 50 * 10**6
MAX_ELEMENTS = 2_000_000  # of XML. A cell with a value takes two to four.
_STYLE_WEIGHT = 10  # an element outside the cells costs about that much more memory
_LARGEST_READ = 4 * 10**6
_IS_UNCALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
_UNCALCULATED = "f"  # the `data_type` of a formula that has no value


def read_workbook(path: Path, wanted: str | None, columns: Columns) -> Iterator[TableLine]:
    """Yield the titles, headers and rows of the sheet `wanted`, or of the one with prompts."""
    sheet, header_index = _choose(path, _read_sheets(path, wanted), columns)
    if hidden := sheet.hidden_rows:
        rows = f"{len(hidden)}, from line {hidden[0]}"
        warn(f"Hidden or filtered rows are read too: {rows}. Delete any that are unwanted.")
    if sheet.has_hidden_columns:
        warn("Hidden columns are read too. Delete any that are unwanted.")
    header = None
    for index, (number, cells) in enumerate(sheet.records()):
        another = columns.header(cells) if index >= header_index else None
        if another and (header is None or another.follows(header)):
            header = another
            yield number, header
        else:
            yield number, cells


class _Budget:
    def __init__(self, path: Path) -> None:
        self._path, self._characters, self._cells = path, 0, 0

    def spend(self, characters: int = 0, cells: int = 0) -> None:
        self._characters += characters
        self._cells += cells
        if self._characters > MAX_CHARACTERS:
            raise _too_large(self._path, f"has over {MAX_CHARACTERS:,} characters")
        if self._cells > MAX_CELLS:
            raise _too_large(self._path, f"has values spread across over {MAX_CELLS:,} cells")


class _Sheet:
    """A sheet's cells that have a value, as text."""

    def __init__(self, name: str, is_hidden: bool, parser: Any, budget: _Budget) -> None:
        self.name, self.is_hidden = name, is_hidden
        self.rows: dict[int, dict[int, str]] = {}
        columns, area = set[int](), 0
        for _, cells in parser.parse():
            for cell in cells:
                if (text := _text(cell)).strip() or isinstance(text, FaultyCell):
                    row = self.rows.setdefault(cell["row"], {})
                    if row.setdefault(cell["column"], text) != text:
                        raise ValueError(f"row {cell['row']} has two values for one cell")
                    columns.add(cell["column"])
                    budget.spend(characters=len(text))
            budget.spend(cells=len(self.rows) * len(columns) - area)
            area = len(self.rows) * len(columns)
        self._numbers, self._columns = sorted(self.rows), sorted(columns)
        for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
            self._spread(merged.bounds, budget)
        rows = (int(number) for number, row in parser.row_dimensions.items() if _is_hidden(row))
        self.hidden_rows = sorted(self.rows.keys() & rows)
        self.has_hidden_columns = any(
            _within(self._columns, int(span["min"]), int(span.get("max", span["min"])))
            for span in filter(_is_hidden, parser.column_dimensions.values())
        )
        self.top = [cells for _, cells in itertools.islice(self.records(), HEADER_WITHIN)]

    def records(self) -> Iterator[tuple[int, list[str]]]:
        for number in self._numbers:
            yield number, [self.rows[number].get(column, "") for column in self._columns]

    def _spread(self, bounds: tuple[int, int, int, int], budget: _Budget) -> None:
        """Give a merged cell's value to each of its rows that has something of its own."""
        left, top, right, bottom = bounds
        if (text := self.rows.get(top, {}).get(left)) is None:
            return
        first, *others = _within(self._columns, left, right)
        covered = FaultyCell.of("", _MERGED, merged_with=first)
        for index in _within(self._numbers, top, bottom):
            budget.spend(characters=len(text), cells=1 + len(others))
            row = self.rows[self._numbers[index]]
            row.update({left: text} | {self._columns[other]: covered for other in others})


class _WorkbookFile:
    def __init__(self, file: "_BoundedFile") -> None:
        self._reader = reader = ExcelReader(file, read_only=True, keep_links=False)
        reader.archive = self._archive = _Archive(file)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(self._archive, reader.wb)  # only its style makes a number a date
        settings = self._archive.read(reader.parser.workbook_part_name)
        self._is_uncalculated = bool(_IS_UNCALCULATED.search(settings))
        self._archive.weight = 1
        reader.read_strings()

    def sheets(self) -> Iterator[tuple[str, bool, str]]:
        """Yield each worksheet's name, whether it is hidden, and its place in the archive."""
        for sheet, relation in self._reader.parser.find_sheets():
            if relation.Type.endswith("/worksheet"):
                yield sheet.name, sheet.state in ("hidden", "veryHidden"), relation.target

    def parser(self, place: str) -> Any:
        book = self._reader.wb
        parser = _Parser(
            self._archive.open(place),
            self._reader.shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
        )
        parser.is_uncalculated = self._is_uncalculated
        return parser


class _Parser(WorkSheetParser):  # type: ignore[misc]
    is_uncalculated = False

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        if element.find(FORMULA_TAG) is not None:
            stored = element.findtext(VALUE_TAG)
            is_empty_text = stored == "" and element.get("t") == "str"
            # Programs that can't calculate store nothing, or 0, and ask Excel to do it.
            is_stand_in = self.is_uncalculated and stored in ("0", "")
            if is_stand_in or (cell["value"] is None and not is_empty_text):
                cell |= {"data_type": _UNCALCULATED, "value": ""}
        return cell


class _BoundedFile(io.FileIO):
    """A file that refuses the one large read with which zipfile takes in a list of members."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _LARGEST_READ:
            raise _too_large(Path(self.name), "has too many parts")
        return super().read(size)


class _Archive(zipfile.ZipFile):
    """Counts the members that are read, so images cost nothing."""

    def __init__(self, file: _BoundedFile) -> None:
        super().__init__(file)
        self._path, self._bytes, self._elements = Path(file.name), 0, 0
        self.weight = _STYLE_WEIGHT

    def open(self, name: Any, *_: Any, **__: Any) -> IO[bytes]:
        member = self.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("its compression isn't a workbook's")  # nor bounded by zipfile
        self._bytes += member.file_size
        if self._bytes > MAX_UNPACKED_BYTES:
            raise _too_large(self._path, f"unpacks to over {size_text(MAX_UNPACKED_BYTES)}")
        whole, end = io.BytesIO(), b""
        with super().open(member) as packed:
            while piece := packed.read(2**20):
                self._elements += self.weight * (piece.count(b"<") - piece.count(b"</"))
                if self._elements > MAX_ELEMENTS:
                    raise _too_large(self._path, f"has over {MAX_ELEMENTS:,} XML elements")
                if b"<!DOCTYPE" in (end + piece).replace(b"\0", b""):  # entities could multiply
                    raise ValueError("it has a DOCTYPE")
                whole.write(piece)
                end = piece[-40:]
        whole.seek(0)
        return whole


def _read_sheets(path: Path, wanted: str | None) -> list[_Sheet]:
    try:
        file = _BoundedFile(str(path))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    try:
        with file, warnings.catch_warnings(action="ignore"):  # of what it couldn't write back
            _check_kind(path, file)
            book, budget = _WorkbookFile(file), _Budget(path)
            if not (sheets := list(book.sheets())):
                raise ValueError("it has no sheets, or is in the Strict Open XML format")
            if wanted is not None:
                check_choice("sheet", wanted, [name for name, _, _ in sheets])
            return [
                _Sheet(name, is_hidden, book.parser(place), budget)
                for name, is_hidden, place in sheets
                if wanted in (None, name)
            ]
    except InputError:
        raise
    except MemoryError:
        raise _too_large(path, "doesn't fit in memory") from None
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        raise InputError(
            f"Can't read {path} as a workbook: {first_line(error)}. Open it in a spreadsheet, and "
            "save it again as an ordinary .xlsx file."
        ) from error


def _check_kind(path: Path, file: IO[bytes]) -> None:
    start = file.read(100)
    if not start:
        raise InputError(f"{path} is empty. Save it again.")
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{path} has a password, or is in the old .xls format. Save it as .xlsx, without one."
        )
    if b"opendocument" in start:
        raise InputError(f"{path} is an OpenDocument file under another name. Save it as .xlsx.")
    if not start.startswith(b"PK\3\4"):
        raise InputError(f"{path} isn't a workbook. If it is text, rename it to end in .csv.")


def _choose(path: Path, sheets: list[_Sheet], columns: Columns) -> tuple[_Sheet, int]:
    """Return the sheet that has the prompts, and how many rows lie above its header."""
    places = {sheet: first_header(list(map(columns.header, sheet.top))) for sheet in sheets}
    if not (found := {sheet: place for sheet, place in places.items() if place is not None}):
        raise columns.without_prompts(path, (row for sheet in sheets for row in sheet.top))
    chosen, *others = [sheet for sheet in found if not sheet.is_hidden] or found
    if others:
        names = ", ".join(repr(sheet.name[:40]) for sheet in (chosen, *others[:9]))
        remedy = f"Name one with {option('sheet')}."
        raise InputError(f"{path} has prompts on several sheets: {names}. {remedy}", field="sheet")
    for sheet in sheets:
        if sheet.rows and sheet is not chosen:
            reason = "is hidden" if sheet in found else "has no column of prompts"
            warn(f"The sheet {sheet.name[:40]!r} {reason}, so it is skipped.")
    return chosen, found[chosen]


def _text(cell: dict[str, Any]) -> str:
    """Return the cell as a CSV file would have it."""
    value = cell["value"]
    if cell["data_type"] == _UNCALCULATED:
        return FaultyCell.of("", _NO_VALUE)
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        if cell["data_type"] == "e" and not is_blank(text):
            return FaultyCell.of(text, f"is {text[:40]}, a spreadsheet's error. Correct it")
        return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        text = str(value).removesuffix(" 00:00:00")
        return FaultyCell.of(text, f"is the date or time {text}. {_AS_TEXT}")
    if abs(value) >= _EXACT_BELOW:
        return FaultyCell.of(
            str(value), f"has more than the 15 digits that Excel keeps. {_AS_TEXT}"
        )
    return f"{value:.15g}"


def _is_hidden(attributes: dict[str, str]) -> bool:
    return attributes.get("hidden") in ("1", "true")


def _within(numbers: list[int], low: int, high: int) -> range:
    """Return the indices of the sorted numbers that lie from `low` to `high`."""
    return range(bisect.bisect_left(numbers, low), bisect.bisect_right(numbers, high))


def _too_large(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}. Save the sheet of prompts as CSV, or split it up.")
