"""A prompt's brackets and BREAKs, with the meaning that they have in the AUTOMATIC1111 web UI."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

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


class Fragment(NamedTuple):
    text: str
    weight: float = 1.0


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


def _spelling(character: str) -> str:
    if character == " ":
        return r"\s+"
    return (r"\\?" if character in "[]()" else "") + re.escape(character)


def unsupported_syntax(prompt: str) -> str | None:
    """Return the first use of the web UI's other syntax, such as AND or a # comment."""
    match = _OTHER_SYNTAX.search(prompt)
    return match[0] if match else None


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
    return [Fragment("".join(each.text for each in run), weight) for weight, run in runs]
