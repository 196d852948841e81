"""Finding LoRAs and embeddings by name. A name may come from anyone, so it is never a path."""

import contextlib
import functools
import os
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ortdiffusion.errors import InputError, suggestion
from ortdiffusion.files import ADAPTER_FILES, adapter_file, stamp
from ortdiffusion.interop.prompts import Tag, take_tags
from ortdiffusion.request import File, Request
from ortdiffusion.runtime.adapters.embeddings import Vocabulary, folded
from ortdiffusion.weights.formats import safetensors_metadata

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
MAX_ENTRIES = 200_000
_MOST_NAMES_SHOWN = 20
_REUSE = 50  # a listing serves for this many times as long as it took to make
_SETTLED_SECONDS = 2  # some file systems' clocks tick this slowly
_recent: dict[str, tuple[object, "Library"]] = {}


class Library:
    """The adapters in a folder and its subfolders, as they were when it was listed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._changed = folder, 0.0
        self._found: dict[str, Path] = {}
        self._entries: dict[str, list[Path]] = {}  # by their folded names
        self._start = time.monotonic()
        for path in self._listed():
            self._entries.setdefault(folded(_name(path)).strip(), []).append(path)
        self._cost = time.monotonic() - self._start
        self._is_settled = abs(time.time() - self._changed) > _SETTLED_SECONDS

    @property
    def is_recent(self) -> bool:
        return self._is_settled and time.monotonic() - self._start < self._cost * _REUSE

    @property
    def names(self) -> list[str]:
        return [_name(paths[0]) for paths in self._entries.values()]

    def find(self, name: str, what: str) -> Path:
        """Return the file or folder with that name, or else the file that has it as its alias."""
        if name not in self._found:
            self._found[name] = self._look_up(name, what)
        return self._found[name]

    def named_in(self, *prompts: str) -> dict[str, list[Path]]:
        """Return the files whose names are words of the prompts, by those words."""
        words = (word for prompt in prompts for word in self._vocabulary.found_in(prompt))
        return {word: self._entries[word] for word in words}

    def ambiguity(self, name: str, paths: list[Path]) -> InputError:
        first, second = (path.relative_to(self.folder).as_posix() for path in paths[:2])
        return InputError(
            f"{len(paths)} files in {self.folder.name} are named {name[:80]!r}, such as {first} "
            f"and {second}. Rename one."
        )

    def _look_up(self, name: str, what: str) -> Path:
        key = folded(name).strip()
        found = self._entries.get(key) or self._with_suffix(key) or self._aliases.get(key, [])
        exact = unicodedata.normalize("NFC", name)
        found = [path for path in found if exact in _spellings(path)] or found
        if len(found := preferred(found)) > 1:
            raise self.ambiguity(name, found)
        if not found:
            names = self.names
            is_few = 0 < len(names) <= _MOST_NAMES_SHOWN
            hint = suggestion(name[:80], names) if is_few else "Put it there."
            raise InputError(
                f"There is no {what} {name[:80]!r} in the {self.folder.name} folder. {hint}"
            )
        return found[0]

    def _with_suffix(self, key: str) -> list[Path]:
        paths = self._entries.get(key.rpartition(".")[0].strip(), [])
        return [path for path in paths if folded(path.name).strip() == key]

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._entries)

    @functools.cached_property
    def _aliases(self) -> dict[str, list[Path]]:
        """The names that Kohya's trainer stores, which the web UI puts in its tags."""
        start, aliases = time.monotonic(), defaultdict(list)
        for path in (path for paths in self._entries.values() for path in paths):
            if path.suffix.lower() == SUFFIXES[0] and (alias := _alias(path, stamp(path))):
                aliases[alias].append(path)
        self._cost += time.monotonic() - start
        return aliases

    def _listed(self) -> list[Path]:
        """List links' targets too, and each folder once, so that a loop of links ends."""
        found, waiting, seen, count = [], [self.folder], set(), 0
        for folder in waiting:
            with contextlib.suppress(OSError, ValueError):
                if (real := os.path.realpath(folder)) in seen:
                    continue
                seen.add(real)
                self._changed = max(self._changed, folder.stat().st_mtime)
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
                if (count := count + len(entries)) > MAX_ENTRIES:
                    break
                # macOS leaves a `._` file beside each file that it copies to another system.
                for entry in (entry for entry in entries if not entry.name.startswith("._")):
                    if os.path.isdir(entry):  # noqa: PTH112 (False for a link to itself too)
                        waiting.append(folder / entry.name)
                    elif entry.name.lower().endswith(SUFFIXES) and os.path.isfile(entry):  # noqa: PTH113
                        found.append(folder / entry.name)
                if folder != self.folder and any(entry.name in ADAPTER_FILES for entry in entries):
                    found.append(folder)
        if count > MAX_ENTRIES:
            raise InputError(
                f"{self.folder.name} holds over {MAX_ENTRIES:,} files and folders. Move those "
                "that aren't adapters, and remove any link that leads to others."
            )
        return found


def named_files(
    request: Request, *, lora_folder: File | None = None, embedding_folder: File | None = None
) -> list[Path]:
    """Return the files that a request's prompts call up by name: LoRAs, and then embeddings.

    They are found as a `Pipeline` with these folders finds them, with the same errors. Embeddings
    for other models are among them, though a pipeline passes over those.
    """
    loras, embeddings = files_in_prompts(request, lora_folder, embedding_folder)
    return list(dict.fromkeys(loras + embeddings))


def files_in_prompts(
    request: Request, lora_folder: File | None, embedding_folder: File | None
) -> tuple[list[Path], list[Path]]:
    """Return each tag's LoRA, repeats too, and the embeddings that the prompts name."""
    prompt, tags = take_tags(request.prompt)
    loras, embeddings = [], []
    if tags:
        library = recent_library(folder_for_tags(lora_folder, tags))
        loras = [library.find(tag.name, "LoRA") for tag in tags]
    if embedding_folder is not None:
        named = recent_library(embedding_folder).named_in(prompt, request.negative or "")
        embeddings = [path for paths in named.values() for path in paths]
    return list(map(adapter_file, loras)), list(dict.fromkeys(map(adapter_file, embeddings)))


def folder_for_tags(lora_folder: File | None, tags: list[Tag]) -> File:
    if lora_folder is None:
        raise InputError(
            f"The prompt asks for the LoRA {tags[0].name[:80]!r}, and there is no folder to look "
            "in. Remove the tag, or open the pipeline with lora_folder.",
            field="prompt",
        )
    return lora_folder


def recent_library(folder: File) -> Library:
    """Return a listing that may be moments old, so that a batch needn't make one for each row."""
    key, state = os.fspath(folder), stamp(folder)
    was, library = _recent.get(key, (None, None))
    if library is None or was != state or not library.is_recent:
        library = Library(Path(folder).absolute())
        if len(_recent) > 8:
            _recent.clear()
        _recent[key] = state, library
    return library


def preferred(paths: Iterable[Path]) -> list[Path]:
    """Return one path to each file. Safetensors win over pickles, which are often copies."""
    if len(paths := list(paths)) < 2:
        return paths
    distinct = {os.path.realpath(path): path for path in reversed(paths)}
    paths = [path for path in paths if path in distinct.values()]
    files = [path for path in paths if path.suffix.lower() == SUFFIXES[0]]
    return files or [path for path in paths if adapter_file(path) != path] or paths


def _name(path: Path) -> str:
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def _spellings(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", name) for name in (_name(path), path.name)]


@functools.lru_cache(maxsize=2**15)
def _alias(path: Path, state: str | None) -> str:
    return folded(safetensors_metadata(path).get("ss_output_name", "")).strip()
