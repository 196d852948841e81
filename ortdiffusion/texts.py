"""Reading text files as editors and spreadsheets save them."""

import logging
import re
import unicodedata
from pathlib import Path

from ortdiffusion.errors import InputError, size_text

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 200 * 10**6


def read_lines(
    path: Path, encoding: str | None = None, remedy: str = "Save it as text in UTF-8"
) -> list[str]:
    """Return a file's lines without their ends. `remedy` is the advice for a doubtful encoding."""
    import chardet  # late, since only a few commands read text

    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} has over {size_text(MAX_TEXT_BYTES)}. Split it up.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    # DOS ends a file with Ctrl-Z. Older eras have UTF-7 and HZ, for which plain ASCII can pass.
    body, era = data.removesuffix(b"\x1a"), chardet.EncodingEra.MODERN_WEB
    used = encoding or chardet.detect(body, encoding_era=era, max_bytes=MAX_TEXT_BYTES)["encoding"]
    if used is None:
        raise InputError(f"{path} isn't plain text, but perhaps a workbook or document. {remedy}.")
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
    is_guess = not (encoding or text.isascii() or used.lower().startswith("utf"))
    if is_guess and (letter := re.search(r"[^\0-\x7f]", text)):
        sample = " ".join(text[max(letter.start() - 10, 0) : letter.start() + 30].split())
        log.warning("%s is read as %s, by a guess. Is %r wrong? %s.", path, used, sample, remedy)
    # Files that were joined have a byte order mark at each seam.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
