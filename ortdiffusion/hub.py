"""The Hugging Face hub: its addresses, its failures, and copying one commit to a folder.

`hf_hub_download` won't do for that copy: its Xet transfers run outside Python, where an event can't
stop them, and it starts a stopped file anew.
"""

import hashlib
import io
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

import filelock

from ortdiffusion.errors import (
    CancelledError,
    DownloadError,
    ModelError,
    OrtDiffusionError,
    first_line,
)
from ortdiffusion.manifest import FileRecord
from ortdiffusion.messages import option

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".bin", ".pt", ".pth")
_HOSTS = r"hf:/|(https?://)?(www\.)?(huggingface|hf)\.co"
_PAGE = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<path>.+))?"
)
_LOGIN = "set HF_TOKEN or run `hf auth login`"
_TOKENS_PAGE = "https://huggingface.co/settings/tokens"
_NARROW_TOKEN = "access to public gated repositories"  # as the hub words that refusal

OnDownload: TypeAlias = Callable[[int, int], object]  # takes the bytes done, and the total

_STATE = ".download"  # a folder inside the copy, for the three below
_COMMIT, _LOCK, _PARTIAL = f"{_STATE}/commit", f"{_STATE}/lock", f"{_STATE}/partial"
_LOCK_POLL_SECONDS = 0.2


class HubPath(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""  # of a file or folder inside it

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(WEIGHT_SUFFIXES)


def parse_hub_path(name: object) -> HubPath | None:
    """Read `owner/name`, `owner/name/file.safetensors`, or an address of the hub's pages."""
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 (takes impossible names)
        return None
    hosts = "|".join(filter(None, (_HOSTS, re.escape(os.getenv("HF_ENDPOINT", "").rstrip("/")))))
    if address := re.fullmatch(rf"(?:{hosts})/(?P<rest>[^?#]*)([?#].*)?", name.strip(), re.I):
        page = _PAGE.fullmatch(unquote(address["rest"]).rstrip("/"))
        if not page or page["repository"].startswith(("datasets/", "spaces/")):
            raise ModelError(f"{name} isn't the page of a model. Copy the address of one.")
        # A config's page stands for its folder.
        path = re.sub(r"(^|/)[^/]*\.(json|md)$", "", page["path"] or "")
        return HubPath(page["repository"], page["revision"], path)
    if "://" in name:
        raise ModelError(
            f"{name} isn't on the Hugging Face hub. Download the file, and give its path."
        )
    page = _PAGE.fullmatch(name)
    if page and _is_hub_id(page["repository"]):
        place = HubPath(page["repository"], page["revision"], page["path"] or "")
        return place if place.is_file or place.revision or not place.path else None
    return None


def hub_path_at(name: object, revision: str | None) -> HubPath | None:
    """Return `parse_hub_path` of the name, at a revision that was given apart from it."""
    place = parse_hub_path(name)
    if place and revision and place.revision not in (None, "main", revision):
        raise ModelError(
            f"{name} names the revision {place.revision}. Leave out {option('revision')}.",
            field="revision",
        )
    return place and place._replace(revision=revision or place.revision)


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """Turn the hub client's failures into our errors, each with its remedy."""
    try:
        yield
    except OrtDiffusionError:
        raise
    except Exception as error:  # the transport's own exceptions differ between hub versions
        raise _explain(repository, error) from error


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

        _check_cancel(cancel)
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
        _check_cancel(self.cancel)  # hashing a large file takes seconds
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
            _check_cancel(self.cancel)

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

    def _locked(self) -> AbstractContextManager[object]:
        """Wait for any other download to the same folder."""
        (self.folder / _STATE).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / _LOCK)
        while True:
            _check_cancel(self.cancel)
            with suppress(filelock.Timeout):
                return lock.acquire(_LOCK_POLL_SECONDS)


def _is_hub_id(name: str) -> bool:
    """Return whether a name reads as `owner/name` and not as a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        return False
    owner = name.partition("/")[0]
    is_file_name = name.endswith((*WEIGHT_SUFFIXES, ".onnx"))
    return owner != "models" and not Path(owner).is_dir() and not is_file_name


def _explain(repository: str, error: BaseException) -> OrtDiffusionError:
    from huggingface_hub import errors

    # The client reports some refusals as "not in the cache", with the refusal as the cause.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError) or (status == 403 and _NARROW_TOKEN in str(error)):
        return _gated(repository, error, status)
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision. Name a branch, tag or commit of it.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"There is no folder or hub repository {repository}. Check the name; "
            f"if it is private, {_LOGIN}."
        )
    if status in (401, 403):
        return ModelError(
            f"The hub refused access to {repository} ({status}). Check that your account and "
            f"network may read it and {_LOGIN}, or give a local folder."
        )
    if status == 429:
        return DownloadError(
            f"The hub is limiting requests for {repository}. Wait some minutes, or {_LOGIN} for a "
            "higher limit, then run the same command again: finished files are kept."
        )
    return DownloadError(
        f"Can't download {repository}: {first_line(error)}. Check the connection and free disk "
        "space, then run the same command again: finished files are kept."
    )


def _gated(repository: str, error: BaseException, status: int | None) -> ModelError:
    """Return the remedy that fits. The hub answers 401 to a stranger, and 403 to an account."""
    from huggingface_hub import get_token

    accept = f"Accept its terms at https://huggingface.co/{repository}"
    if _NARROW_TOKEN in str(error):
        cause = "your token may not read gated models"
        remedy = f"Allow that at {_TOKENS_PAGE}. {accept} too, if you haven't."
    elif status == 403:
        cause = "your token's account has no access to it"
        remedy = (
            f"{accept} with the account that `hf auth whoami` names. If you have, its owners have "
            "yet to approve."
        )
    elif get_token():
        cause = "the hub didn't accept your token"
        remedy = (
            f"{accept}, make a new token at {_TOKENS_PAGE}, then set HF_TOKEN to it, or unset "
            "that and run `hf auth login`."
        )
    else:
        cause, remedy = "you aren't logged in", f"{accept}, then {_LOGIN}."
    return ModelError(f"{repository} is gated, and {cause}. {remedy}")


class _CallbackError(OrtDiffusionError):
    """Carries an error of `on_download` past `hub_errors`, which would blame the hub."""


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


def _check_cancel(cancel: threading.Event | None) -> None:
    if cancel and cancel.is_set():
        raise CancelledError("The download was cancelled. The next try goes on from there.")
