"""Copying one commit of a hub repository to a folder, with progress, cancelling and resuming.

`hf_hub_download` won't do: its Xet transfers run outside Python, where an event can't stop them,
and it starts a stopped file anew.
"""

import hashlib
import io
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import filelock

from ortdiffusion.errors import CancelledError, DownloadError, OrtDiffusionError
from ortdiffusion.hub import HubPath, hub_errors
from ortdiffusion.manifest import FileRecord

OnDownload: TypeAlias = Callable[[int, int], object]  # takes the bytes done, and the total

_STATE = ".download"  # a folder inside the copy, for the three below
_COMMIT, _LOCK, _PARTIAL = f"{_STATE}/commit", f"{_STATE}/lock", f"{_STATE}/partial"
_LOCK_POLL_SECONDS = 0.2


class _CallbackError(OrtDiffusionError):
    """Carries an error of `on_download` past `hub_errors`, which would blame the hub."""


class HubFile(NamedTuple):
    size: int
    blob_id: str
    sha256: str | None  # the hub states it only for large and binary files

    def is_at(self, path: Path) -> bool:
        has_size = path.is_file() and path.stat().st_size == self.size
        return has_size and self.sha256 is not None and FileRecord.of(path).sha256 == self.sha256


def cache_folder() -> Path:
    # Not the hub's own cache: ONNX Runtime refuses weights that are reached through its links.
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "ortdiffusion")


def folder_of(place: HubPath) -> Path:
    """Return where a repository's copy is kept. Each revision has a folder of its own."""
    owner, name = place.repository.split("/")
    revision = place.revision or "main"
    if revision != "main" or place.path:
        name = "@".join(quote(part, safe="") for part in (name, revision, place.path) if part)
    return cache_folder() / owner / name


@dataclass(frozen=True)
class Snapshot:
    """The files of a repository, or of a folder in one, at the commit that its revision names."""

    place: HubPath
    commit: str
    files: dict[str, HubFile]
    on_download: OnDownload | None
    cancel: threading.Event | None

    @classmethod
    def of(
        cls, place: HubPath, on_download: OnDownload | None, cancel: threading.Event | None
    ) -> "Snapshot":
        from huggingface_hub.hf_api import RepoFile, list_repo_tree, model_info

        _check(cancel)
        with hub_errors(place.repository):
            commit = str(model_info(place.repository, revision=place.revision).sha)
            # Some mirrors state files' sizes only here.
            tree = list(list_repo_tree(place.repository, recursive=True, revision=commit))
        prefix, files = place.path and f"{place.path}/", {}
        for entry in tree:
            if isinstance(entry, RepoFile) and entry.path.startswith(prefix):
                file = HubFile(entry.size, entry.blob_id, entry.lfs.sha256 if entry.lfs else None)
                files[entry.path.removeprefix(prefix)] = file
        return cls(place, commit, files, on_download, cancel)

    @property
    def folder(self) -> Path:
        return folder_of(self.place)

    @property
    def is_copied(self) -> bool:
        stamp = self.folder / _COMMIT
        return stamp.is_file() and stamp.read_bytes() == self.commit.encode()

    def save(self, name: str, path: Path, on_write: Callable[[int], None] | None = None) -> None:
        """Download a file, or what `path` lacks of it. `on_write` is told the size so far."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

        repository, file = self.place.repository, self.files[name]
        url = hf_hub_url(repository, name, subfolder=self.place.path, revision=self.commit)
        is_quiet = on_write is None or self.on_download is not None
        bar: Any = partial(tqdm, disable=True) if is_quiet else None
        with _ReportingFile(path, on_write) as written, hub_errors(repository):
            http_get(
                url,
                written,
                resume_size=written.tell(),
                headers=build_hf_headers(),
                expected_size=file.size,
                displayed_filename=name,
                tqdm_class=bar,
            )
        if file.sha256 and not file.is_at(path):
            path.unlink()
            raise DownloadError(f"{name} of {repository} arrived damaged. Try again.")

    def copy(self, names: Sequence[str], marks: Sequence[str], earlier: Collection[str]) -> None:
        """Make `folder` hold these files. `marks` are further files, which say that it is whole.

        An earlier copy, whose files are `earlier`, stays usable until every new file has arrived.
        """
        try:
            with hub_errors(self.place.repository), self._locked():
                wanted = [*names, *marks]
                arrived = self._fetch([name for name in wanted if not self._has(name)])
                self._install(arrived, marks, obsolete={*earlier} - {*wanted})
        except _CallbackError as error:
            raise (error.__cause__ or error) from None

    def _has(self, name: str) -> bool:
        _check(self.cancel)  # hashing a large file takes seconds
        path, file = self.folder / name, self.files[name]
        if self.is_copied:
            return path.is_file() and path.stat().st_size == file.size
        return file.is_at(path)

    def _fetch(self, names: list[str]) -> dict[str, Path]:
        """Download the files beside the copy, and return where each is."""
        (self.folder / _PARTIAL).mkdir(exist_ok=True)
        paths = {name: self._partial_path(name) for name in names}
        sizes = {name: path.stat().st_size if path.exists() else 0 for name, path in paths.items()}
        total = sum(self.files[name].size for name in names)

        def report(name: str, size: int) -> None:
            sizes[name] = size
            try:
                if self.on_download:
                    self.on_download(sum(sizes.values()), total)
            except Exception as error:
                raise _CallbackError from error
            _check(self.cancel)

        for name, path in paths.items():
            report(name, sizes[name])
            self.save(name, path, partial(report, name))
        return paths

    def _partial_path(self, name: str) -> Path:
        """Return a path that changes with the content, so that no other version is resumed."""
        key = hashlib.sha256(f"{name} {self.files[name].blob_id}".encode()).hexdigest()
        return self.folder / _PARTIAL / key[:32]

    def _install(self, arrived: dict[str, Path], marks: Sequence[str], obsolete: set[str]) -> None:
        folder = self.folder
        # The marks go first and return last, so that two commits' files never pass for a model.
        (folder / _COMMIT).unlink(missing_ok=True)
        for name in marks:
            if name not in arrived:
                arrived[name] = (folder / name).replace(self._partial_path(name))
            (folder / name).unlink(missing_ok=True)
        for name in obsolete:
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first that isn't empty
                os.removedirs((folder / name).parent)
        for name in sorted(arrived, key=marks.__contains__):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            arrived[name].replace(folder / name)
        (folder / _COMMIT).write_bytes(self.commit.encode())
        shutil.rmtree(folder / _PARTIAL)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Wait for any other download to the same folder."""
        (self.folder / _STATE).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / _LOCK)
        while not lock.is_locked:
            _check(self.cancel)
            with suppress(filelock.Timeout):
                lock.acquire(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()


class _ReportingFile(io.BufferedWriter):
    """A file that is appended to, and tells its size after each write."""

    def __init__(self, path: Path, on_write: Callable[[int], None] | None) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._on_write = on_write

    def write(self, data: Any) -> int:
        count = super().write(data)
        if self._on_write:
            self._on_write(self.tell())
        return count


def _check(cancel: threading.Event | None) -> None:
    if cancel and cancel.is_set():
        raise CancelledError("The download was cancelled. The next try goes on from there.")
