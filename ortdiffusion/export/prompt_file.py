"""A user's file of prompts."""

import codecs
import logging
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.request import Request

log = logging.getLogger(__name__)


def read_prompts(path: Path) -> list[str]:
    """One prompt to a line, in UTF-8, UTF-16 or Windows-1252."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
        log.warning("%s isn't UTF-8: reading it as Windows-1252.", path)
    if "\0" in text:
        raise InputError(f"{path} isn't plain text. Save it as UTF-8, one prompt to a line.")
    prompts = [Request(line.strip()).prompt for line in text.splitlines() if line.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts. Write one to a line.")
    return prompts
