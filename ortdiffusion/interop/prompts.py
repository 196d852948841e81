"""A prompt's brackets, BREAKs and LoRA tags, with their meaning in the AUTOMATIC1111 web UI."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ortdiffusion.errors import InputError
from ortdiffusion.messages import warn
from ortdiffusion.request import checked_scale

_FACTOR = 1.1
_PIECE = re.compile(
    r"(?P<escaped>\\[][()\\])"
    r"|(?P<open>[\[(])"
    r"|(?P<close>\]|(?::\s*+(?P<weight>[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++))\s*+)?\))"
    r"|(?P<break>\bBREAK\b)"
    r"|\w++|.",
    re.DOTALL,
)
_OTHER_SYNTAX = re.compile(r"\bAND\b|#[^\n]++|<(?:lora|lyco|hypernet):[^<>]*+>")
MAX_CHANGES = 1000
_MARK = re.compile(r"\\.|[][():|]", re.DOTALL)
_NUMBER = re.compile(r"\s*+([+-]?(?:[0-9]{1,9}(?:\.[0-9]*+)?|\.[0-9]++))\s*+")
_TAG = re.compile(r"<(?:lora|lyco):([^<>]*+)>", re.IGNORECASE)
# The web UI's names for a tag's numbers: the encoders' scale, the denoiser's, and the rank.
TAG_ARGUMENTS = ("te", "unet", "dyn")
_EVERY_BLOCK = "lbw=ALL"  # the block weights that change nothing


class Fragment(NamedTuple):
    text: str
    weight: float = 1.0


class Tag(NamedTuple):
    name: str
    scale: float
    text_scale: float
    rank: int | None = None  # how many of a LoRA's ranks to use
    ignored: tuple[str, ...] = ()  # arguments for the web UI's extensions


def parse(prompt: str, weighting: bool = True) -> list[list[Fragment]]:
    """Return the weighted passages between BREAKs. A bracket without a partner stays text."""
    pieces = list(_PIECE.finditer(prompt))
    factors = _bracket_factors(pieces) if weighting else {}
    passages: list[list[Fragment]] = [[]]
    # The two kinds of bracket may overlap, so each has its own running product.
    products = {"(": [1.0], "[": [1.0]}
    for index, piece in enumerate(pieces):
        if piece["break"]:
            passages.append([])
        elif index not in factors:
            text = piece[0][1] if piece["escaped"] and weighting else piece[0]
            passages[-1].append(Fragment(text, products["("][-1] * products["["][-1]))
        elif piece["open"]:
            products[piece[0]].append(products[piece[0]][-1] * factors[index])
        else:
            products[_opener(piece)].pop()
    return list(map(_joined, passages))


def escape(prompt: str) -> str:
    return re.sub(r"[][()\\]", r"\\\g<0>", prompt)


def with_literal_names(prompt: str, names: Iterable[str], weighting: bool = True) -> str:
    """Rewrite each of these folded names, escaped or not, so that `parse` keeps its brackets."""
    bracketed = sorted((name for name in names if escape(name) != name), key=len, reverse=True)
    if not bracketed:
        return prompt
    groups = "|".join(f"({''.join(map(_spelling, name))})" for name in bracketed)
    pattern = re.compile(rf"(?<![\w\\])(?:{groups})(?!\w)", re.IGNORECASE)
    literal = [escape(name) if weighting else name for name in bracketed]
    composed = unicodedata.normalize("NFC", prompt)
    return pattern.sub(lambda match: literal[(match.lastindex or 1) - 1], composed)


def unsupported_syntax(prompt: str) -> str | None:
    """Return the first use of the web UI's other syntax, such as AND or a # comment."""
    match = _OTHER_SYNTAX.search(prompt)
    return match[0] if match else None


def prompt_at_each_step(prompt: str, steps: int) -> list[str]:
    """Return what is left of the prompt at each step. Other brackets stay as they are."""
    if not (changes := _changes(prompt)):
        return [prompt] * steps
    if late := next((c for c in changes if c.when and c.steps_before(steps) >= steps), None):
        warn(
            f"{late.quoted_from(prompt)!r} never switches in {steps} steps. Its number is a share "
            "below 1.0, or a count of steps. For a weight, use round brackets."
        )
    return [_resolved(prompt, changes, index, steps) for index in range(steps)]


def first_change(prompt: str, alternating: bool = True) -> str | None:
    """Return the start of a part that changes between steps: once, or if allowed at every step."""
    changes = (change for change in _changes(prompt) if alternating or change.when)
    return next((change.quoted_from(prompt) for change in changes), None)


def take_tags(prompt: str) -> tuple[str, list[Tag]]:
    """Return the prompt without its `<lora:name:0.7>` tags, and the tags."""
    tags = list(map(_tag, _TAG.finditer(prompt)))
    return _TAG.sub("", prompt).strip() if tags else prompt, tags


def _spelling(character: str) -> str:
    if character == " ":
        return r"\s+"
    return (r"\\?" if character in "[]()" else "") + re.escape(character)


def _bracket_factors(pieces: list[re.Match[str]]) -> dict[int, float]:
    """Return the factor of each bracket that has a partner, by its index."""
    factors = {}
    unclosed: dict[str, list[int]] = {"(": [], "[": []}
    for index, piece in enumerate(pieces):
        if piece["open"]:
            unclosed[piece[0]].append(index)
        elif piece["close"] and unclosed[opener := _opener(piece)]:
            factor = float(piece["weight"] or (_FACTOR if opener == "(" else 1 / _FACTOR))
            factors[index] = factors[unclosed[opener].pop()] = factor
    return factors


def _opener(closing: re.Match[str]) -> str:
    return "[" if closing[0] == "]" else "("


def _joined(fragments: list[Fragment]) -> list[Fragment]:
    runs = itertools.groupby(fragments, lambda fragment: fragment.weight)
    return [Fragment("".join(piece.text for piece in run), weight) for weight, run in runs]


@dataclass(frozen=True)
class _Change:
    """A pair of square brackets, of whose parts one is read at a time."""

    marks: list[int]  # where its brackets and separators are
    when: str | None  # the number, unless the parts alternate

    def quoted_from(self, prompt: str) -> str:
        return prompt[self.marks[0] : self.marks[-1] + 1][:80]

    def steps_before(self, steps: int) -> int:
        """Return the steps before the switch: a number with a point is a share of the steps."""
        return int(float(self.when or 0) * (steps if "." in (self.when or "") else 1))

    def part_at(self, index: int, steps: int) -> int:
        """Return which part a step reads, or -1 for none, as `[after:0.5]` has at first."""
        parts = len(self.marks) - 1
        if self.when is None:
            return index % parts
        return parts - 2 - (index < self.steps_before(steps))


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
            marks += [place for places in reversed(inner) for place in places]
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


def _tag(match: re.Match[str]) -> Tag:
    """Read a tag as the web UI does: each argument is given by its place, or as `name=value`."""
    name, *texts = match[1].split(":")
    placed = [text for text in texts if "=" not in text]
    given = dict(zip(TAG_ARGUMENTS, placed, strict=False))
    pairs = (text.partition("=") for text in texts if "=" in text)
    given |= {key.strip(): value.strip() for key, _, value in pairs}
    for_text, for_denoiser, ranks = map(given.get, TAG_ARGUMENTS)
    try:
        text_scale = 1.0 if for_text is None else float(for_text)
        scale = text_scale if for_denoiser is None else float(for_denoiser)
        rank = None if ranks is None else int(ranks)
        if (rank is not None and rank < 1) or len(placed) > len(TAG_ARGUMENTS):
            raise ValueError
    except ValueError:
        raise InputError(
            f"Can't read {match[0][:80]!r}. Write <lora:NAME> or <lora:NAME:0.7>."
        ) from None
    others = (f"{key}={value}" for key, value in given.items() if key not in TAG_ARGUMENTS)
    ignored = tuple(pair for pair in others if pair != _EVERY_BLOCK)
    return Tag(name.strip(), checked_scale(scale), checked_scale(text_scale), rank, ignored)
