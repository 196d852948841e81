"""Opening an .xlsx file's sheets with openpyxl, within limits on what they unpack to.

openpyxl's worksheets either make an object for every cell of a merged range, or say nothing of
merged and hidden cells. So this uses the parser beneath them, which yields only what is stored.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from ortdiffusion.errors import InputError, size_text

MAX_UNPACKED_BYTES = 50 * 10**6
MAX_ELEMENTS = 2_000_000  # of XML. A cell with a value takes two to four.
_STYLE_WEIGHT = 10  # an element outside the cells costs about that much more memory
_LARGEST_READ = 4 * 10**6
_IS_UNCALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
UNCALCULATED = "f"  # the `data_type` of a formula that has no value


def too_large(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}. Save the sheet of prompts as CSV, or split it up.")


class WorkbookFile:
    def __init__(self, file: "BoundedFile") -> None:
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
                cell |= {"data_type": UNCALCULATED, "value": ""}
        return cell


class BoundedFile(io.FileIO):
    """A file that refuses the one large read with which zipfile takes in a list of members."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _LARGEST_READ:
            raise too_large(Path(self.name), "has too many parts")
        return super().read(size)


class _Archive(zipfile.ZipFile):
    """Counts the members that are read, so pictures cost nothing."""

    def __init__(self, file: BoundedFile) -> None:
        super().__init__(file)
        self._path, self._bytes, self._elements = Path(file.name), 0, 0
        self.weight = _STYLE_WEIGHT

    def open(self, name: Any, *_: Any, **__: Any) -> IO[bytes]:
        member = self.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("its compression isn't a workbook's")  # nor bounded by zipfile
        self._bytes += member.file_size
        if self._bytes > MAX_UNPACKED_BYTES:
            raise too_large(self._path, f"unpacks to over {size_text(MAX_UNPACKED_BYTES)}")
        whole, end = io.BytesIO(), b""
        with super().open(member) as packed:
            while piece := packed.read(2**20):
                self._elements += self.weight * (piece.count(b"<") - piece.count(b"</"))
                if self._elements > MAX_ELEMENTS:
                    raise too_large(self._path, f"has over {MAX_ELEMENTS:,} XML elements")
                if b"<!DOCTYPE" in (end + piece).replace(b"\0", b""):  # entities could multiply
                    raise ValueError("it has a DOCTYPE")
                whole.write(piece)
                end = piece[-40:]
        whole.seek(0)
        return whole
