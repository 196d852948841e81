"""CSV and TSV, as spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ortdiffusion.batch.tables import (
    HEADER_WITHIN,
    Columns,
    Header,
    TableLine,
    first_header,
    is_blank,
    is_number,
    takes_number,
)
from ortdiffusion.errors import InputError
from ortdiffusion.messages import warn

FENCE = re.compile(r"```[a-z]*")  # as chat bots write them
_INCHES = re.compile(r'[0-9]"')
_NO_SEPARATOR = "\x1f"  # spreadsheets don't always quote commas in a file of one column
_QUOTED_CELL = r'(?<![^{0}]) *+"(?:[^"]|"")*+"(?![^{0}])'  # between the given separators
_QUOTED_IN_TSV = re.compile("({})".format(_QUOTED_CELL.format("\t\n")))
_reader = partial(csv.reader, skipinitialspace=True)


class HeaderLine(NamedTuple):
    place: int  # its index among the lines
    text: str
    separator: str
    header: Header


def find_header(path: Path, lines: list[str], columns: Columns) -> HeaderLine | None:
    """Return the first line near the top that names a prompt column. A .txt file may have none."""
    filled = (index for index, line in enumerate(lines) if _has_text(line))
    places = list(itertools.islice(filled, HEADER_WITHIN))
    separators = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"  # the first wins a tie
    found = [_as_header(lines, place, columns, separators) for place in places]
    for index, line in enumerate(found[:-1]):
        # The title "Prompt" is no header of one column if the line below has room for several.
        is_padded = lines[places[index + 1]].endswith((",,", ";;", "\t\t", "||"))
        if line and not line.header.names[1:] and is_padded and any(found[index + 1 :]):
            found[index] = None
    first = first_header([line and line.header for line in found])
    if first is None and (columns.prompt or path.suffix.lower() != ".txt"):
        raise columns.without_prompts(path, (re.split(r"[;\t|]|,(?! )", lines[n]) for n in places))
    return None if first is None else found[first]


def read_delimited(lines: list[str], top: HeaderLine, columns: Columns) -> Iterator[TableLine]:
    """Yield the titles, then the headers and the rows from `top` down."""
    above = enumerate(lines[: top.place], start=1)
    yield from ((n, [line]) for n, line in above if _has_text(line) and line[:4] != "sep=")
    # Few lines have one of these words, so few are tried as headers.
    words = re.compile(f"prompt|positive|{re.escape(top.header.prompt_name.lower())}")
    start, doubts = top.place, dict[str, list[str]]()
    is_unquoted = top.separator == "\t" and _is_unquoted("\n".join(lines[start:]))
    while start < len(lines):
        length, is_named = 1, words.search(lines[start].lower())
        another = is_named and _as_header(lines, start, columns, top.separator + ",;\t|")
        if another and another.header.follows(top.header):
            top = another
            yield start + 1, top.header
        elif not FENCE.fullmatch(lines[start]):
            length, record = _row(lines, start, top, is_unquoted and top.separator == "\t")
            own = lines[start : start + length]
            if isinstance(record, list) and (doubt := _doubt(own, record, top)):
                doubts.setdefault(doubt, []).append(str(start + 1))
            yield start + 1, record
        start += length
    for doubt, numbers in doubts.items():
        warn(f"Line {', '.join(numbers[:10] + ['...'] * (len(numbers) > 10))}: {doubt}")


def _has_text(line: str) -> bool:
    return bool(line.strip(" \t,;")) and not FENCE.fullmatch(line)


def _as_header(lines: list[str], place: int, columns: Columns, among: str) -> HeaderLine | None:
    """Return the line as a header, with the separator under which it names the most options."""
    line = lines[place]
    found = [
        HeaderLine(place, line, separator, header)
        for separator in (among if len(line) < csv.field_size_limit() else "")
        if (header := columns.header(next(_reader([line], delimiter=separator))))
    ]
    # Punctuation doesn't count in a name, so "prompt;;" is also one name between commas.
    return max(found, key=lambda x: (x.header.option_count, len(x.header.names)), default=None)


def _is_unquoted(tsv: str) -> bool:
    """Return True if a TSV's quotes are all text: some are bare, and no cell needed quoting."""
    parts = _QUOTED_IN_TSV.split(tsv)
    needed_quoting = any(re.search(r'["\t\n]', cell.strip()[1:-1]) for cell in parts[1::2])
    return '"' in "".join(parts[::2]) and not needed_quoting


def _row(
    lines: list[str], start: int, top: HeaderLine, is_unquoted: bool
) -> tuple[int, list[str] | InputError]:
    """Return how many lines the row takes, and its cells."""
    if len(lines[start]) >= (limit := csv.field_size_limit()):
        return 1, InputError(f"It has over {limit:,} characters. Shorten it.")
    width, quote = len(top.header.names), None if is_unquoted else '"'
    # A new reader for line row, so that a stray quote spoils only its own.
    text = (lines[index] + "\n" for index in range(start, len(lines)))
    separator = top.separator if width > 1 else _NO_SEPARATOR
    reader = _reader(text, delimiter=separator, quotechar=quote, strict=True)
    try:
        cells, length = next(reader), reader.line_num
    except csv.Error:
        if top.separator == "\t" and not is_unquoted:
            return _row(lines, start, top, is_unquoted=True)
        fault = "Its quotes don't pair up, so where its cells end can't be told"
        return 1, InputError(f'{fault}. Inside a quoted cell, write " as "".')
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
    """Return True if the lines of one quoted cell would fit the header without that quote."""
    first, *others = (_fits(line, top) for line in lines if line.strip())
    return first and (any(others) if _numbers(lines[0], top) else 2 * sum(others) > len(others))


def _are_rows(lines: list[str], top: HeaderLine) -> bool:
    """Return True if a multi-line cell is almost surely several rows joined by a stray quote."""
    has_cause = len(lines) > 2 or _INCHES.search(lines[-1])
    # Lines of tags often end in a comma.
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
    line = re.sub(_QUOTED_CELL.format(separator), lambda cell: cell[0].replace(separator, ""), line)
    return line.replace('"', "").split(separator)


def _doubt(lines: list[str], cells: list[str], top: HeaderLine) -> str | None:
    """Return a warning if the row is valid, but may not be what was meant."""
    line, options = lines[0], top.header.options
    if lines[1:] and (not options[1:] or _look_like_rows(lines, top)):
        return "An open quote joins the next lines to it. If they are rows, close the quote."
    # A spreadsheet quotes every text, or else only one that has a comma or a quote.
    quoted = _QUOTED_IN_TSV.findall(line) if top.separator == "\t" and '"' not in top.text else []
    if any(cell in cells or not re.search('[,;"\t]', cell.strip()[1:-1]) for cell in quoted):
        read = "kept" if quoted[0] in cells else "dropped"
        return f"The quotes around a whole cell are {read}. If that is wrong, save the file as CSV."
    after = options.index("prompt") + 1
    is_text = after < len(cells) and cells[after].strip() and not takes_number(options[after])
    # Unlike the header, it has a space after that comma, as prose does.
    if is_text and ", " not in top.text and ", ".join(cells[after - 1 : after + 1]) in line:
        return "Its prompt ends at the first comma. If it should go on, put quotes around it."
    return None
