"""Finding names in a prompt, in any letter case and however their accents are encoded."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

_WORD = re.compile(r"\w+")
_SPACES = re.compile(r"\s{2,}|[^\S ]")
_ESCAPED = re.compile(r"\\([][()\\])")


def folded(text: str) -> str:
    """Return the form in which names are compared. CLIP's tokenizer reads both forms alike."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text).lower())


def pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of these names as a whole word. The longest one wins."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)({longest_first})(?!\w)")


class Vocabulary:
    """Folded names. Finding them takes no longer for thousands than for a few."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, names):
            self._by_word[max(_WORD.findall(name), key=len, default="")].append(name)

    def found_in(self, prompt: str) -> list[str]:
        """Return the names that the prompt holds, in order. Their brackets may be escaped."""
        if not self._by_word:
            return []
        text = _ESCAPED.sub(r"\1", folded(prompt))
        words = self._by_word.keys() & {"", *_WORD.findall(text)}
        names = sorted(name for word in words for name in self._by_word[word] if name in text)
        return list(dict.fromkeys(pattern_of(names).findall(text))) if names else []
