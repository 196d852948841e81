"""Files: their names, reading text as editors save it, and writing each whole or not at all."""

import hashlib
import os
import re
import secrets
import shutil
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from ortdiffusion.errors import InputError, WriteError, size_text
from ortdiffusion.messages import warn

CACHE_VARIABLE = "ORTDIFFUSION_CACHE"
PARTIAL_FILES = ".ortdiffusion-*.partial"  # what a killed writer leaves
# What PEFT and diffusers call an adapter's weights. Its own name is then that of the folder.
ADAPTER_FILES = tuple(
    stem + suffix
    for suffix in (".safetensors", ".bin")
    for stem in ("adapter_model", "pytorch_lora_weights")
)
PEFT_CONFIG = "adapter_config.json"
_FILE_SUFFIX = re.compile(r"\.(safetensors|sft|ckpt|gguf|pth?|bin)$", re.IGNORECASE)

# A drive, a network share or a slash, unless it goes on from a word, a relative path or a URL.
_ROOT = r"(?:file:/*)?(?:\\\\+[?.]\\+)?(?:[A-Za-z]:[\\/]+|\\\\+|(?<!:)//|/(?![/\s]))"
# A folder's name may have spaces, so only a colon, a closing quote or a suffix ends a path.
_FOLDER = r"""(?:(?!\.[a-z]\w*+[ ,.)]|'\W)[^\\/:"\n])++(?<!\s)[\\/]++"""
_START = r"(?<![\w.~/\\)\]*<-])"

MAX_TEXT_BYTES = 200 * 10**6


def adapter_file(path: str | os.PathLike[str]) -> Path:
    """Return the weights in an adapter's folder, or else the path itself."""
    return next(filter(os.path.isfile, (Path(path, name) for name in ADAPTER_FILES)), Path(path))


def companions(path: str | os.PathLike[str]) -> list[Path]:
    """Return the other files that decide an adapter's effect. A folder's include its weights."""
    weights = adapter_file(path)
    found = [] if weights == Path(path) else [weights]
    if weights.name.startswith("adapter_model"):
        found += filter(os.path.isfile, [weights.with_name(PEFT_CONFIG)])
    return found


def file_name(path: object) -> str:
    """Return a model's or an adapter's name, without its folders and its suffix."""
    return _FILE_SUFFIX.sub("", PureWindowsPath(str(path)).name)


def slug(text: str) -> str:
    words = "-".join(re.findall(r"\w+", text[:1000].lower()))
    encoding = sys.getfilesystemencoding()
    return words.encode(encoding, "ignore").decode(encoding)[:48].strip("-") or "image"


def map_files(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each file in a field's value: a file, or a list of files and scales."""
    if isinstance(value, list | tuple):
        return [map_files(item, change) for item in value]
    return value if value is None or isinstance(value, float) else change(value)


def files_text(value: Any) -> str:
    """Return a field's files as they are typed, each with its scale if it has one."""
    items = [value] if isinstance(value, str) else value
    pairs = [(item, None) if isinstance(item, str) else item for item in items]
    return ", ".join(name if scale is None else f"{name}:{scale:g}" for name, scale in pairs)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn the system's errors into ours, which name `path` and a remedy."""
    try:
        yield
    except OSError as error:
        raise WriteError.of(path, error) from error


def check_writable(folder: Path) -> None:
    """Raise unless files can be written in the folder, which is not created."""
    with writing_to(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        # Not tempfile, which on Windows takes "access denied" for a name in use and keeps trying.
        (probe := _partial_name(existing)).touch()
        probe.unlink(missing_ok=True)


def is_same_file(first: Path, second: Path) -> bool:
    """Return True if both name one file, through a link or in another letter case too."""
    try:
        return first.samefile(second)
    except OSError:  # one is absent
        return os.path.realpath(first) == os.path.realpath(second)


def stamp(path: str | os.PathLike[str]) -> str | None:
    """Return a text that changes whenever a file or folder does, or None if there is none.

    A batch's folder stores these.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (a batch calls this for each row)
    except (OSError, ValueError):
        return None
    state = (os.fspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing, which gets its name only once it is whole."""
    with _partial_file(path.parent) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the content
        partial.replace(path)


@contextmanager
def folder_written_whole(folder: Path) -> Iterator[Path]:
    """Yield a new folder, which gets its name once it is whole. It replaces only an empty one."""
    partial = _partial_name(folder.parent)
    partial.mkdir(parents=True)
    try:
        yield partial
        with suppress(FileNotFoundError):
            folder.rmdir()
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_under_new_name(data: bytes, folder: Path, names: Iterable[str]) -> Path:
    """Write under the first of `names` that is free, even if other processes want them too."""
    with _partial_file(folder) as partial:
        with written_whole(partial) as file:
            file.write(data)
        return next(path for name in names if _move_if_free(partial, path := folder / name))


def without_folders(
    message: str, texts: Collection[str] = (), names: Mapping[str, str] = {}, mark: str = ""
) -> str:
    """Return the message with `mark` in place of the folders of each absolute path.

    Folders name users and their work. A path that one of the user's `texts` has stays. A path in
    `names` gets its name there.
    """
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

    def shorten(found: re.Match[str]) -> str:
        if any(found[0] in text for text in texts):
            return found[0]
        return names[found["known"]] if found["known"] else mark

    return re.sub(rf"{_START}(?:(?P<known>{known})(?!\w)|{_ROOT}(?:{_FOLDER})+)", shorten, message)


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
        warn(f"{path} is read as {used}, by a guess. Is {sample!r} wrong? {remedy}.")
    # Files that were joined have a byte order mark at each seam.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _move_if_free(partial: Path, path: Path) -> bool:
    try:
        try:
            os.link(partial, path)
        except (OSError, NotImplementedError):  # taken, or on a disk without links
            path.touch(exist_ok=False)
            partial.replace(path)
    except OSError:
        if os.path.lexists(path):
            return False
        raise
    return True


def _partial_name(folder: Path) -> Path:
    return folder / PARTIAL_FILES.replace("*", secrets.token_hex(8))


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(folder)
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def cache_root() -> Path:
    """Return the folder for what is compiled on this machine."""
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "ortdiffusion"
