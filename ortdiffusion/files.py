"""Files: those that belong together, and writing each whole or not at all, under a safe name."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from ortdiffusion.errors import WriteError

PARTIAL_FILES = ".ortdiffusion-*.partial"  # what a killed writer leaves
# What PEFT and diffusers call an adapter's weights. Its own name is then that of the folder.
ADAPTER_FILES = tuple(
    stem + suffix
    for suffix in (".safetensors", ".bin")
    for stem in ("adapter_model", "pytorch_lora_weights")
)
PEFT_CONFIG = "adapter_config.json"
_FILE_SUFFIX = re.compile(r"\.(safetensors|sft|ckpt|gguf|pth?|bin)$", re.IGNORECASE)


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
        return [map_files(each, change) for each in value]
    return value if value is None or isinstance(value, float) else change(value)


def files_text(value: Any) -> str:
    """Return a field's files as they are typed, each with its scale if it has one."""
    items = [value] if isinstance(value, str) else value
    pairs = [(each, None) if isinstance(each, str) else each for each in items]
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
