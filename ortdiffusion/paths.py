"""Taking folders out of messages that others will read, since they name users and their work."""

import re
from collections.abc import Collection, Mapping

# A drive, a network share or a slash, unless it goes on from a word, a relative path or a URL.
_ROOT = r"(?:file:/*)?(?:\\\\+[?.]\\+)?(?:[A-Za-z]:[\\/]+|\\\\+|(?<!:)//|/(?![/\s]))"
# A folder's name may have spaces, so only a colon, a closing quote or a suffix ends a path.
_FOLDER = r"""(?:(?!\.[a-z]\w*+[ ,.)]|'\W)[^\\/:"\n])++(?<!\s)[\\/]++"""
_START = r"(?<![\w.~/\\)\]*<-])"


def without_folders(
    message: str, texts: Collection[str] = (), names: Mapping[str, str] = {}, mark: str = ""
) -> str:
    """Return the message with `mark` in place of the folders of each absolute path.

    A path that one of the user's `texts` has stays. A path in `names` gets its name there.
    """
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

    def shorten(found: re.Match[str]) -> str:
        if any(found[0] in text for text in texts):
            return found[0]
        return names[found["known"]] if found["known"] else mark

    return re.sub(rf"{_START}(?:(?P<known>{known})(?!\w)|{_ROOT}(?:{_FOLDER})+)", shorten, message)
