"""CSV and TSV, as spreadsheets and people write them."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ortdiffusion.aliases import OPTIONS
from ortdiffusion.batch.cells import is_blank, is_number, takes_number
from ortdiffusion.batch.tables import HEADER_WITHIN, Header, Record, first_header, warn_of_titles
from ortdiffusion.errors import InputError

log = logging.getLogger(__name__)

FENCE = re.compile(r"```[a-z]*")  # as chat bots write them
_SEPARATORS = ",;\t|"
_INCHES = re.compile(r'[0-9]"')
_MOST_WARNINGS = 5  # of each kind
_NO_SEPARATOR = "\x1f"  # spreadsheets don't always quote commas in a file of one column
# Few lines have one of these words, so few are tried as headers.
_MAY_BE_HEADER = re.compile("|".join(name.split("_")[0] for name in ("prompt", *OPTIONS["prompt"])))


class HeaderLine(NamedTuple):
    place: int  # its index among the lines
    text: str
    separator: str
    header: Header


def find_header(lines: list[str]) -> HeaderLine | None:
    """Return the first line near the top that names a prompt column."""
    filled = (index for index, line in enumerate(lines) if _has_text(line))
    places = list(itertools.islice(filled, HEADER_WITHIN))
    found = [_as_header(lines, place) for place in places]
    for index, each in enumerate(found[:-1]):
        # The title "Prompt" is no header of one column if the line below has room for several.
        below = lines[places[index + 1]]
        is_padded = below.endswith(tuple(2 * separator for separator in _SEPARATORS))
        if each and not each.header.names[1:] and is_padded and any(found[index + 1 :]):
            found[index] = None
    first = first_header([each and each.header for each in found])
    return None if first is None else found[first]


def read_records(lines: list[str], top: HeaderLine) -> Iterator[Record]:
    """Yield the headers and the rows, from `top` down."""
    above = enumerate(lines[: top.place], start=1)
    warn_of_titles([(n, line) for n, line in above if _has_text(line) and line[:4] != "sep="])
    start, doubts = top.place, Counter[str]()
    while start < len(lines):
        length = 1
        if (another := _as_header(lines, start)) and another.header.follows(top.header):
            top = another
            yield start + 1, top.header
        elif not FENCE.fullmatch(lines[start]):
            length, record = _row(lines, start, top)
            own = lines[start : start + length]
            if isinstance(record, list) and (doubt := _doubt(own, record, top)):
                doubts[doubt] += 1
                if doubts[doubt] <= _MOST_WARNINGS:
                    more = " More lines may be so." * (doubts[doubt] == _MOST_WARNINGS)
                    log.warning("Line %d: %s%s", start + 1, doubt, more)
            yield start + 1, record
        start += length


def _has_text(line: str) -> bool:
    return bool(line.strip(" \t,;")) and not FENCE.fullmatch(line)


def _as_header(lines: list[str], place: int) -> HeaderLine | None:
    """Return the line as a header, with the separator under which it names the most options."""
    line = lines[place]
    if len(line) >= csv.field_size_limit() or not _MAY_BE_HEADER.search(line.lower()):
        return None
    found = [
        HeaderLine(place, line, separator, header)
        for separator in _SEPARATORS
        if (header := Header.of(next(_reader([line], separator, strict=False))))
    ]
    # Punctuation doesn't count in a name, so "prompt;;" is also one name between commas.
    return max(found, key=lambda x: (x.header.option_count, len(x.header.names)), default=None)


def _row(lines: list[str], start: int, top: HeaderLine) -> tuple[int, list[str] | InputError]:
    """Return how many lines the row takes, and its cells."""
    width = len(top.header.names)
    # A new reader for each row, so that a stray quote spoils only its own.
    text = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = _reader(text, top.separator if width > 1 else _NO_SEPARATOR, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        if len(lines[start]) > (limit := csv.field_size_limit()):
            return 1, InputError(f"It has over {limit:,} characters. Shorten it.")
        fault = "Its quotes don't pair up, so where its cells end can't be told"
        return 1, InputError(f'{fault}. Inside a quoted cell, write " as "".')
    length = reader.line_num
    if length > 1 and _are_rows(lines[start : start + length], top):
        return length, InputError(
            f"A quote opens here and stays open until line {start + length}, though these lines "
            "look like rows of their own. Close it or remove it. If they are one cell, put it on "
            "one line."
        )
    if any(cell.strip() for cell in cells[width:]):
        fault = f"It has {len(cells)} cells, and the header {width}"
        return length, InputError(f"{fault}. Put quotes around text with {top.separator!r}.")
    return length, cells[:width]


def _look_like_rows(lines: list[str], top: HeaderLine) -> bool:
    """Tell whether the lines of one quoted cell would fit the header without that quote."""
    first, *others = (_fits(line, top) for line in lines if line.strip())
    return first and (any(others) if _numbers(lines[0], top) else 2 * sum(others) > len(others))


def _are_rows(lines: list[str], top: HeaderLine) -> bool:
    """Tell whether that is too sure for a warning. Lines of tags often end in a comma."""
    has_cause = len(lines) > 2 or _INCHES.search(lines[-1])
    has_cells = _numbers(lines[0], top) or not lines[0].endswith(top.separator)
    return bool(has_cause and has_cells) and _look_like_rows(lines, top)


def _fits(line: str, top: HeaderLine) -> bool:
    count, width = len(_unquoted_cells(line, top.separator)), len(top.header.names)
    if numbers := _numbers(line, top):
        return 1 < count <= width and all(map(is_number, numbers))
    return 1 < count == width and f"{top.separator} " not in line  # as prose would have


def _numbers(line: str, top: HeaderLine) -> list[str]:
    """Return the line's filled cells in columns of numbers, if its odd quotes are ignored."""
    pairs = zip(_unquoted_cells(line, top.separator), top.header.options, strict=False)
    return [cell for cell, option in pairs if takes_number(option) and not is_blank(cell)]


def _unquoted_cells(line: str, separator: str) -> list[str]:
    quoted_cell = rf'(?<![^{separator}]) *+"(?:[^"]|"")*+"(?![^{separator}])'
    line = re.sub(quoted_cell, lambda cell: cell[0].replace(separator, ""), line)
    return line.replace('"', "").split(separator)


def _doubt(lines: list[str], cells: list[str], top: HeaderLine) -> str | None:
    """Return a warning if the row is valid, but may not be what was meant."""
    line, options = lines[0], top.header.options
    if lines[1:] and (not options[1:] or _look_like_rows(lines, top)):
        return "An open quote joins the next lines to it. If they are rows, close the quote."
    after = options.index("prompt") + 1
    is_text = after < len(cells) and cells[after].strip() and not takes_number(options[after])
    # Unlike the header, it has a space after that comma, as prose does.
    if is_text and ", " not in top.text and ", ".join(cells[after - 1 : after + 1]) in line:
        return "Its prompt ends at the first comma. If it should go on, put quotes around it."
    return None


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
