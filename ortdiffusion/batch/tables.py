"""A table's headers and rows, whether its cells come from text or from a workbook."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ortdiffusion.batch.cells import is_blank, is_number, option_of
from ortdiffusion.errors import InputError

log = logging.getLogger(__name__)

HEADER_WITHIN = 30  # rows that aren't empty
_TOTALS = ("total", "totals", "grand total", "sum", "summe")
_MARKDOWN_RULE = re.compile(r":?-{3,}:?")

# A row's cells or its fault, after its line number.
Record: TypeAlias = "tuple[int, Sequence[str] | Header | InputError]"
NamedCells: TypeAlias = tuple[int, list[tuple[str, Any]] | InputError]


class Doubtful(str):
    """A workbook's cell that can be copied to the results, but can't set an option."""

    __slots__ = ("fault", "merged_with")
    fault: str
    merged_with: int | None  # the index of the cell to its left that it is part of

    @classmethod
    def of(cls, text: str, fault: str, merged_with: int | None = None) -> "Doubtful":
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
        """Whether it has that word, since a cell of data may well say "positive"."""
        return "prompt" in self.prompt_name.lower()

    @property
    def may_be_title(self) -> bool:
        """Whether the header says only "Prompt:", "Prompts" or "Positive", as a title can."""
        is_label = ":" in self.prompt_name or "".join(self.names).lower() == "prompts"
        return self.option_count == 1 and (is_label or not self.says_prompt)

    def is_unmistakable(self, known: Sequence[str] = ()) -> bool:
        """Tell whether enough of its cells name options, or `known` columns, to rule out data."""
        filled, others = list(filter(None, self.names)), {name.lower() for name in known if name}
        count = sum(bool(o) or name.lower() in others for name, o in zip(*self, strict=True))
        enough = 2 if self.says_prompt or count == len(filled) else 3
        return count >= enough and not any(map(is_number, filled))

    def follows(self, earlier: "Header") -> bool:
        """Tell whether it starts another table, and isn't a row of the `earlier` one."""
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
        option = option_of(name)
        return None if option in self.copied or (self.prompt and option == "prompt") else option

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
            f"--prompt-column, or add a header within the first {HEADER_WITHIN} rows."
        )


def first_header(headers: Sequence[Header | None]) -> int | None:
    """Return the index of the header, given what each row at the top would be as one."""
    found = [(header.may_be_title, index) for index, header in enumerate(headers) if header]
    return min(found)[1] if found else None


def read_table(records: Iterable[Record]) -> Iterator[NamedCells]:
    """Yield each row's filled cells with their columns' names. Titles are skipped."""
    header, names, has_rows, title = Header([], []), [], False, None
    for line, cells in records:
        if isinstance(cells, Header):
            if title and not names:  # they could be rows that are misplaced
                log.warning("What is above line %d is skipped as a title: %r", line, title[:60])
            completes = not has_rows and cells.option_count > header.option_count
            if cells != header and not completes:
                log.warning("Line %d is another header. It names the columns from there on.", line)
            header, names = cells, _distinct_names(cells)
        elif isinstance(cells, InputError):
            yield line, cells
        elif not names:
            title = title or " ".join(filter(None, cells))
        else:
            filled = [(n, c) for n, c in enumerate(cells) if c.strip() or isinstance(c, Doubtful)]
            if not all(_MARKDOWN_RULE.fullmatch(cell.strip()) for _, cell in filled):
                has_rows = True
                row = [(names[n], cell.strip()) for n, cell in filled if cell]
                yield line, _fault(filled, header) or row


def _distinct_names(header: Header) -> list[str]:
    """Number the columns that would share a name in the results."""
    names, taken = [], set()
    for number, (stated, option) in enumerate(zip(*header, strict=True), start=1):
        name = stated or f"column {number}"
        names.append(f"{name} ({number})" if name in taken and not option else name)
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
        name, option = header.names[place], header.options[place]
        if isinstance(cell, Doubtful):
            joins_option = cell.merged_with is not None and header.options[cell.merged_with]
            if option or (name and joins_option):
                return InputError(f"Its cell under {name!r} {cell.fault}.")
        if option == "prompt" and is_blank(cell):
            return InputError(f"Its prompt is {cell.strip()!r}, which means none. Reword it.")
    return None
