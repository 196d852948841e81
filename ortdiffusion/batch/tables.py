"""A table's headers, rows and cells, whether they come from text or from a workbook."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ortdiffusion import aliases
from ortdiffusion.errors import InputError
from ortdiffusion.messages import option, warn
from ortdiffusion.options import OPTIONS, option_name

_LONGEST_NAME = 60
_BLANKS = {"", "-", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null", "none"}
# Such as #REF!, #NAME? and #DIV/0!, in any language, and LibreOffice's Err:502.
_FORMULA_ERROR = re.compile(r"#[\xa1\xbf]?[^\W\d_a-z]{3,12}(/0)?[!?]|Err:[0-9]{3}")
_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "nein", "faux", "non"), False)
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3}){0,6}")

HEADER_WITHIN = 30  # rows that aren't empty
_TOTALS = ("total", "totals", "grand total", "sum", "summe")
_MARKDOWN_RULE = re.compile(r":?-{3,}:?")

# A row's cells or its fault, after its line number.
TableLine: TypeAlias = "tuple[int, Sequence[str] | Header | InputError]"
NamedCells: TypeAlias = tuple[int, list[tuple[str, Any]] | InputError]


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


@functools.lru_cache(maxsize=4096)
def option_of(column: str) -> str | None:
    """Return the option that a column or a key sets, as a key of `OPTIONS`."""
    if len(column) > _LONGEST_NAME or "\xb0" in column:  # N° numbers the rows, and isn't `n`
        return None
    return option_name(re.sub(r"(?i)(?<=prompt)\(?s", "", column))


def is_blank(text: str) -> bool:
    return text.strip().lower() in _BLANKS


def takes_number(name: str | None) -> bool:
    return name is not None and OPTIONS[name].kind in (int, float) and not OPTIONS[name].is_list


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().removesuffix("%").lower()))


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
    if kind is float and _NUMBER.fullmatch(digits := text.removesuffix("%").strip()):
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
    if not _NUMBER.fullmatch(text):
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
