"""Prompts that change between steps, with the web UI's `[before:after:0.5]` and `[a|b]`."""

import logging
import re
from dataclasses import dataclass

from ortdiffusion.errors import InputError

log = logging.getLogger(__name__)

MAX_CHANGES = 1000
_MARK = re.compile(r"\\.|[][():|]", re.DOTALL)
_NUMBER = re.compile(r"\s*+([+-]?(?:[0-9]{1,9}(?:\.[0-9]*+)?|\.[0-9]++))\s*+")


@dataclass(frozen=True)
class _Change:
    """A pair of square brackets, of whose parts one is read at a time."""

    marks: list[int]  # where its brackets and separators are
    when: str | None  # the number, unless the parts alternate

    def quoted_from(self, prompt: str) -> str:
        return prompt[self.marks[0] : self.marks[-1] + 1][:80]

    def steps_before(self, steps: int) -> int:
        """Return when it switches: a number with a point is a share of the steps."""
        return int(float(self.when or 0) * (steps if "." in (self.when or "") else 1))

    def part_at(self, index: int, steps: int) -> int:
        """Return which part a step reads, or -1 for none, as `[after:0.5]` has at first."""
        parts = len(self.marks) - 1
        if self.when is None:
            return index % parts
        return parts - 2 - (index < self.steps_before(steps))


def prompt_at_each_step(prompt: str, steps: int) -> list[str]:
    """Return what is left of the prompt at each step. Other brackets stay as they are."""
    if not (changes := _changes(prompt)):
        return [prompt] * steps
    if late := next((c for c in changes if c.when and c.steps_before(steps) >= steps), None):
        log.warning(
            "%r never switches in %d steps. Its number is a share below 1.0, or a count of steps. "
            "For a weight, use round brackets.",
            *(late.quoted_from(prompt), steps),
        )
    return [_resolved(prompt, changes, index, steps) for index in range(steps)]


def first_change(prompt: str) -> str | None:
    """Return the start of a part that changes between steps, if the prompt has one."""
    return next((change.quoted_from(prompt) for change in _changes(prompt)), None)


def first_switch(prompt: str) -> str | None:
    """Like `first_change`, without the parts that alternate."""
    return next((change.quoted_from(prompt) for change in _changes(prompt) if change.when), None)


def _resolved(prompt: str, changes: list[_Change], index: int, steps: int) -> str:
    cuts = []
    for change in changes:
        marks, part = change.marks, change.part_at(index, steps)
        if part < 0:
            cuts.append((marks[0], marks[-1]))
        else:
            cuts += [(marks[0], marks[part]), (marks[part + 1], marks[-1])]
    kept, start = [], 0
    for first, last in sorted(cuts):
        kept.append(prompt[start:first])  # empty inside an earlier cut
        start = max(start, last + 1)
    return "".join([*kept, prompt[start:]])


def _changes(prompt: str) -> list[_Change]:
    changes = []
    unclosed: list[list[int]] = []  # each open bracket, with the separators directly inside it
    squares = 0
    for mark in _MARK.finditer(prompt):
        if mark[0] in "[(":
            unclosed.append([mark.start()])
            squares += mark[0] == "["
        elif mark[0] in ":|" and unclosed:
            unclosed[-1].append(mark.start())
        elif mark[0] == ")" and unclosed and prompt[unclosed[-1][0]] == "(":
            unclosed.pop()
        elif mark[0] == "]" and squares:
            squares -= 1
            inner: list[list[int]] = []
            while prompt[(marks := unclosed.pop())[0]] == "(":  # without a partner it is text
                inner.append(marks[1:])
            marks += [place for each in reversed(inner) for place in each]
            if change := _change(prompt, [*marks, mark.start()]):
                changes.append(change)
    if len(changes) > MAX_CHANGES:
        raise InputError(f"The prompt has over {MAX_CHANGES:,} parts that change. Use fewer.")
    return changes


def _change(prompt: str, marks: list[int]) -> _Change | None:
    separators = "".join(prompt[place] for place in marks[1:-1])
    if set(separators) == {"|"}:
        return _Change(marks, None)
    if separators in (":", "::") and (
        number := _NUMBER.fullmatch(prompt, marks[-2] + 1, marks[-1])
    ):
        return _Change(marks, number[1])
    return None
