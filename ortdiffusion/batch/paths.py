"""Taking absolute paths out of the messages that a batch stores, since people share its folder."""

# os.path takes any text, where Path's methods raise.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH118

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

# A drive, a network share or a slash, unless it goes on from a word, a relative path or a URL.
_ROOT = re.compile(
    r"(?<![\w.~/\\)\]*<-])(file:/*)?(\\\\+[?.]\\+)?([A-Za-z]:[\\/]|\\\\(?=[\w\\])|(?<!:)//|/(?!/))"
)
_FOLDER = re.compile(r"([^\\/\n]*)([\\/]+)")
_FIRST_WORD = re.compile(r"([\w.-]*\w)?")
_SCALE = re.compile(r":[^\\/]*$")
# Up to five words, with no end of a sentence or of a file's name among them.
_FOLDER_WORDS = re.compile(r"([^\s.,:;'\"]+ ){1,4}[^\s:'\"(=]+")


def without_paths(message: str, files: Iterable[str], base: Path, texts: Collection[str]) -> str:
    """Return a row's message with each absolute path cut down to its last name.

    The row's own `files` keep their paths from `base`, and what its `texts` say stays whole.
    """
    names = {form: name for file in files for form, name in _short_names(file, base)}
    kept, done = "", 0
    for root in _ROOT.finditer(message):
        if (start := root.start()) < done:
            continue
        own = max((form for form in names if message.startswith(form, start)), key=len, default="")
        end = start + len(own) if own else _last_name(message, start, root.end())
        word = _FIRST_WORD.match(message, end)
        path = message[start : word.end() if word else end]
        is_word = end == start + 1 and not (path[1:] and os.path.exists(path))  # as in /imagine
        if not is_word and not any(path in text for text in texts):
            kept, done = kept + message[done:start] + names.get(own, ""), end
    return kept + message[done:]


def _short_names(file: str, base: Path) -> list[tuple[str, str]]:
    """Return each way that a message may spell the file's path, with what to put in its place."""
    file = _SCALE.sub("", file)
    typed = file.removeprefix(os.path.join(base, "")).replace("\\", "/")
    name = PurePosixPath(typed).name if _ROOT.search(typed) else typed
    return [(form, name) for form in (file, os.path.abspath(os.path.expanduser(file))) if name]


def _last_name(message: str, start: int, end: int) -> int:
    """Return where the last name begins in the path at `start`, whose root ends at `end`."""
    quote = message[start - 1] if message.endswith(("'", '"'), 0, start) else None
    while (folder := _FOLDER.match(message, end)) and not folder[1].endswith(":"):
        (name, separator), parent = folder.groups(), message[start:end]
        # A space is either in a folder's name, or after the path.
        if " " in name and not os.path.isdir(parent + name):
            is_quoted = quote and not re.search(rf"{quote}(\W|$)", name)
            if "\\" in parent + separator:
                is_name = "\\" in separator and not re.search(r"[:\"]|[ ']$", name)
            else:
                is_name = bool(_FOLDER_WORDS.fullmatch(name))
                is_name &= not os.path.exists(parent + name.split(" ")[0])
            if parent == "/" or not (is_quoted or is_name):
                break
        end = folder.end()
    return end
