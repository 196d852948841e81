"""Text files, in whichever encoding an editor or a spreadsheet saved them."""

import codecs
import logging
import re
import unicodedata
from pathlib import Path

from ortdiffusion.errors import InputError, size_text

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 200 * 10**6
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED, _BEYOND_ASCII = re.compile("[\udc80-\udcff]"), re.compile("[^\0-\x7f\udc80-\udcff]")


def read_lines(path: Path) -> list[str]:
    """Without their ends. Only line feeds and carriage returns end one."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} has over {size_text(MAX_TEXT_BYTES)}. Split it up.")
        text = _decoded(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} isn't plain text. Save it as text or CSV, in UTF-8.")
    # Files that were joined have a byte order mark at each seam.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _decoded(data: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    even, odd = (data[start:4096:2].count(0) for start in (0, 1))
    if max(even, odd) > 10 * min(even, odd) and max(even, odd) > min(len(data), 4096) / 8:
        return data.decode("utf-16-be" if even > odd else "utf-16-le")
    text = data.decode(errors="surrogateescape")
    if (undecoded := _UNDECODED.search(text)) is None:
        return text
    # In Windows-1252, a pair of letters is seldom valid UTF-8 by chance.
    if _BEYOND_ASCII.subn("", text)[1] * 20 > _UNDECODED.subn("", text)[1]:
        line = text.count("\n", 0, undecoded.start()) + 1
        raise InputError(
            f"{path} is UTF-8 in places, but not on line {line}, so its letters can't be told. "
            "Save all of it as UTF-8."
        )
    log.warning("%s isn't UTF-8: reading it as Windows-1252.", path)
    return data.decode("cp1252", errors="replace")
