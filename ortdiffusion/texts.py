"""Reading text files as editors and spreadsheets save them."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ortdiffusion.errors import InputError, size_text

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 200 * 10**6
_READ = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Text in other scripts fits these better than cp1252. A short file is often taken for the wrong
# one, so none is read unasked. cp866 stands for cp1251, which would also take Italian's "è".
_REFUSED = ("cp866", "gb18030", "cp932")


def detect_encoding(data: bytes, candidates: Sequence[str], usual: str | None = None) -> str | None:
    """Return the best candidate for `data`, `usual` if none fits, or None if it's binary."""
    import chardet  # late, since only a few commands read text

    return chardet.detect(
        data,
        max_bytes=MAX_TEXT_BYTES,
        include_encodings=candidates,
        no_match_encoding=usual,
        empty_input_encoding=candidates[0],
        compat_names=False,
        prefer_superset=False,
    )["encoding"]


def read_lines(
    path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8"
) -> list[str]:
    """Return a file's lines without their ends. `remedy` is the advice for a doubtful encoding."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} has over {size_text(MAX_TEXT_BYTES)}. Split it up.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    # DOS ends a file with Ctrl-Z.
    used = encoding or detect_encoding(data.removesuffix(b"\x1a"), _READ + _REFUSED)
    if used is None:
        raise InputError(f"{path} isn't plain text, or its encoding can't be told. {remedy}.")
    if not encoding and used in _REFUSED:
        raise InputError(
            f"{path} isn't UTF-8. It may be cp1251 for Russian, gbk for Chinese, cp932 for "
            f"Japanese or cp1252 for a Western language. {remedy}."
        )
    try:
        text = data.decode(used)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} isn't valid {used} on line {line}. {remedy}.") from None
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {used!r}. Use a name such as cp1251 or gbk.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} isn't plain text: read as {used}, it has a NUL on line {line}. {remedy}, "
            "without such characters."
        )
    if not encoding and used == "cp1252":
        word = next((word for word in re.split(r"[\s,;]", text) if not word.isascii()), "")[:40]
        log.warning("%s is read as cp1252. Is %r wrong? %s.", path, word, remedy)
    # Files that were joined have a byte order mark at each seam.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
