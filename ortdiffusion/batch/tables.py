"""A table's headers and rows, and reading them from CSV and TSV as people write those."""

import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ortdiffusion.errors import InputError
from ortdiffusion.messages import option, warn
from ortdiffusion.options import OPTIONS, option_name

_LONGEST_NAME = 60
_BLANKS = {"", "-", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null", "none"}
NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")

HEADER_WITHIN = 30  # rows that aren't empty
_TOTALS = ("total", "totals", "grand total", "sum", "summe")
_MARKDOWN_RULE = re.compile(r":?-{3,}:?")

# A row's cells or its fault, after its line number.
TableLine: TypeAlias = "tuple[int, Sequence[str] | Header | InputError]"
NamedCells: TypeAlias = tuple[int, list[tuple[str, Any]] | InputError]

FENCE = re.compile(r"```[a-z]*")  # as chat bots write them
_INCHES = re.compile(r'[0-9]"')
_NO_SEPARATOR = "\x1f"  # spreadsheets don't always quote commas in a file of one column
_QUOTED_CELL = r'(?<![^{0}]) *+"(?:[^"]|"")*+"(?![^{0}])'  # between the given separators
_QUOTED_IN_TSV = re.compile("({})".format(_QUOTED_CELL.format("\t\n")))
_reader = functools.partial(csv.reader, skipinitialspace=True)


class FaultyCell(str):
    """A workbook's cell that can be copied to the results, but can't set an option."""

    __slots__ = ("fault", "merged_with")
    fault: str
    merged_with: int | None  # the index of the cell to its left that it is part of

    @classmethod
    def of(cls, text: str, fault: str, merged_with: int | None = None) -> "FaultyCell":
        cell = cls(text)
        cell.fault, cell.merged_with = fault, merged_with
        return cell


class Header(NamedTuple):
    names: list[str]
    options: list[str | None]  # what each column sets

    @property
    def option_count(self) -> int:
        return sum(map(bool, self.options))

    @property
    def prompt_name(self) -> str:
        return self.names[self.options.index("prompt")]

    @property
    def says_prompt(self) -> bool:
        """Whether the header has the word "prompt". A cell of data may well say "positive"."""
        return "prompt" in self.prompt_name.lower()

    @property
    def may_be_title(self) -> bool:
        """Whether the header says only "Prompt:", "Prompts" or "Positive", as a title can."""
        is_label = ":" in self.prompt_name or "".join(self.names).lower() == "prompts"
        return self.option_count == 1 and (is_label or not self.says_prompt)

    def is_unmistakable(self, known: Sequence[str] = ()) -> bool:
        """Return True if enough cells name options, or `known` columns, to rule out data."""
        filled, others = list(filter(None, self.names)), {name.lower() for name in known if name}
        count = sum(bool(o) or name.lower() in others for name, o in zip(*self, strict=True))
        enough = 2 if self.says_prompt or count == len(filled) else 3
        return count >= enough and not any(map(is_number, filled))

    def follows(self, earlier: "Header") -> bool:
        """Return True if this header starts another table, and is no row of the `earlier` one."""
        if self.names == earlier.names or self.is_unmistakable(earlier.names):
            return True
        place = earlier.options.index("prompt")
        as_prompt = "".join(self.names[place : place + 1])
        is_a_word = as_prompt.isascii() and " " not in as_prompt
        # In another column, "prompts" is as likely a row's category or folder.
        is_a_name = bool(option_of(as_prompt)) or (is_a_word and self.prompt_name[-1] not in "sS")
        return self.says_prompt and is_a_name and not any(map(is_number, self.names))


class Columns(NamedTuple):
    """Which option each column of a table, or each key of a JSON object, sets."""

    prompt: str = ""  # the name of the prompts' column, in place of the usual ones
    copied: Collection[str] = ()  # the options whose columns are only copied to the results

    def option_of(self, name: str) -> str | None:
        if self.prompt and name.strip().casefold() == self.prompt.casefold():
            return "prompt"
        field = option_of(name)
        return None if field in self.copied or (self.prompt and field == "prompt") else field

    def header(self, cells: Sequence[str]) -> Header | None:
        """Return the cells as a header, if one of them names the prompt."""
        names = [cell.strip() for cell in cells]
        options = list(map(self.option_of, names))
        return Header(names, options) if "prompt" in options else None

    def without_prompts(self, path: Path, top: Iterable[Iterable[str]]) -> InputError:
        """Return the error for a table that has no prompt column, given its first rows."""
        rows = [[cell.strip(' "')[:40] for cell in row if cell.strip()] for row in top]
        names = max(rows, key=lambda row: min(len(row), 2), default=[])  # a title has one cell
        return InputError(
            f"{path} has no column named {self.prompt or 'prompt'}. Its columns seem to be "
            f"{', '.join(map(repr, names[:30])) or 'empty'}. Name that of the prompts with "
            f"{option('prompt_column')}, or add a header within the first {HEADER_WITHIN} rows.",
            field="prompt_column",
        )


def read_table(records: Iterable[TableLine]) -> Iterator[NamedCells]:
    """Yield each row's filled cells with their columns' names. Titles are skipped."""
    header, names, has_rows, title = Header([], []), [], False, None
    for line, cells in records:
        if isinstance(cells, Header):
            if title and not names:  # they could be rows that are misplaced
                warn(f"What is above line {line} is skipped as a title: {title[:60]!r}")
            completes = not has_rows and cells.option_count > header.option_count
            if cells != header and not completes:
                warn(f"Line {line} is another header. It names the columns from there on.")
            header, names = cells, _distinct_names(cells)
        elif isinstance(cells, InputError):
            yield line, cells
        elif not names:
            title = title or " ".join(filter(None, cells))
        else:
            filled = [(n, c) for n, c in enumerate(cells) if c.strip() or isinstance(c, FaultyCell)]
            if not all(_MARKDOWN_RULE.fullmatch(cell.strip()) for _, cell in filled):
                has_rows = True
                row = [(names[n], cell.strip()) for n, cell in filled if cell]
                yield line, _fault(filled, header) or row


def first_header(headers: Sequence[Header | None]) -> int | None:
    """Return the index of the header, given what each row at the top would be as one."""
    found = [(header.may_be_title, index) for index, header in enumerate(headers) if header]
    return min(found)[1] if found else None


@functools.lru_cache(maxsize=4096)
def option_of(column: str) -> str | None:
    """Return the option that a column or a key sets, as a key of `OPTIONS`."""
    if len(column) > _LONGEST_NAME or "\xb0" in column:  # N° numbers the rows, and isn't `n`
        return None
    return option_name(re.sub(r"(?i)(?<=prompt)\(?s", "", column))


def is_blank(text: str) -> bool:
    return text.strip().lower() in _BLANKS


def is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text.strip().removesuffix("%").lower()))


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
    start, warnings = top.place, dict[str, list[str]]()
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
            if isinstance(record, list) and (warning := _warning(own, record, top)):
                warnings.setdefault(warning, []).append(str(start + 1))
            yield start + 1, record
        start += length
    for warning, numbers in warnings.items():
        warn(f"Line {', '.join(numbers[:10] + ['...'] * (len(numbers) > 10))}: {warning}")


def _takes_number(name: str | None) -> bool:
    return name is not None and OPTIONS[name].kind in (int, float) and not OPTIONS[name].is_list


def _distinct_names(header: Header) -> list[str]:
    """Number the columns that would share a name in the results."""
    names, taken = [], set()
    for number, (title, field) in enumerate(zip(*header, strict=True), start=1):
        name = title or f"column {number}"
        names.append(f"{name} ({number})" if name in taken and not field else name)
        taken.add(name)
    return names


def _fault(filled: list[tuple[int, str]], header: Header) -> InputError | None:
    place, first = filled[0]
    may_be_label = header.names[1:] and (place == 0 or header.options[place] == "prompt")
    if may_be_label and first.strip(" :").lower() in _TOTALS:
        return InputError("It looks like a row of totals. Remove it, or reword it.")
    cells = [cell for _, cell in filled]
    are_names = " " not in first.strip() and not any(map(is_number, cells))
    if are_names and sum(bool(option_of(cell)) for cell in cells) > max(len(cells) / 2, 1):
        return InputError("It looks like a header, but names no prompt column. Rename that one.")
    for place, cell in filled:
        name, field = header.names[place], header.options[place]
        if isinstance(cell, FaultyCell):
            joins_option = cell.merged_with is not None and header.options[cell.merged_with]
            if field or (name and joins_option):
                return InputError(f"Its cell under {name!r} {cell.fault}.")
        if field == "prompt" and is_blank(cell):
            return InputError(f"Its prompt is {cell.strip()!r}, which means none. Reword it.")
    return None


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
    # A new reader for each row, so that a stray quote spoils only its own.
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
    return [cell for cell, option in pairs if _takes_number(option) and not is_blank(cell)]


def _unquoted_cells(line: str, separator: str) -> list[str]:
    line = re.sub(_QUOTED_CELL.format(separator), lambda cell: cell[0].replace(separator, ""), line)
    return line.replace('"', "").split(separator)


def _warning(lines: list[str], cells: list[str], top: HeaderLine) -> str | None:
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
    is_text = after < len(cells) and cells[after].strip() and not _takes_number(options[after])
    # Unlike the header, it has a space after that comma, as prose does.
    if is_text and ", " not in top.text and ", ".join(cells[after - 1 : after + 1]) in line:
        return "Its prompt ends at the first comma. If it should go on, put quotes around it."
    return None
