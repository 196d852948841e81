"""Building an export beside its destination, and moving it there only once it is validated."""

import filecmp
import itertools
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ortdiffusion.errors import ExportError, InputError, ModelError
from ortdiffusion.files import check_writable, written_whole
from ortdiffusion.manifest import DATA_FILE, GRAPH_FILE, LICENCES_FOLDER, MANIFEST_FILE, Manifest
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.runtime.library import is_export

log = logging.getLogger(__name__)

OTHER_FOLDER = f"Choose another folder with {option('output')}."
# Windows renames no folder with an open file in it, and virus scanners open new ones for a moment.
_PAUSES = (0.25, 0.5, 1, 2, 4)
_IN_USE = "Close any program that has files open there"
_TAKEN = "exists and isn't an export, so it is never replaced"


class Staging:
    """The hidden folders beside a destination, where an export is built and the old one waits."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination.resolve()
        self._work = self._sibling("partial")
        self._previous = self._sibling("previous")
        self.folder = self._work / "export"
        self.scratch = self._work / "scratch"
        self._mark = self._work / "finished"  # tells later exports to leave `folder` alone
        self._must_stay = False

    def check(self, may_replace: bool) -> None:
        check_writable(self.destination.parent)
        if self._is_taken():
            raise InputError(f"{self.destination} {_TAKEN}. {OTHER_FOLDER}", field="output")
        if is_export(self.destination) and not may_replace:
            raise InputError(
                f"{self.destination} already holds an export. Replace it with "
                f"{option('force', True)}, or choose another folder with {option('output')}.",
                field="output",
            )

    @contextmanager
    def claimed(self, may_replace: bool, keep_failed: bool) -> Iterator[None]:
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._sibling("lock"), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another export is writing {self.destination}. Wait for it, or use another "
                f"{option('output')}.",
                field="output",
            ) from None
        try:
            self._clear_leftovers()
            self.check(may_replace)
            self.folder.mkdir(parents=True)
            self.scratch.mkdir()
            yield
        except Exception:
            if keep_failed and not self._must_stay and any(self.folder.glob("*")):
                self._keep_failed()
            raise
        finally:
            shutil.rmtree(self.scratch if self._must_stay else self._work, ignore_errors=True)
            with suppress(OSError):  # Windows can't while it is held, and then filelock does it
                Path(lock.lock_file).unlink()
            lock.release()

    def publish(self) -> None:
        """Move the export to its destination. If that fails, the old and the new are left whole."""
        self._must_stay = True
        try:
            if self._is_taken():  # the folder may have changed while we worked
                raise FileExistsError(f"it {_TAKEN}")
            if self.destination.exists():
                self._keep_foreign_files()
                _rename(self.destination, self._previous)
            _rename(self.folder, self.destination)
        except BaseException as error:
            with suppress(OSError):
                self._mark.touch()
            with suppress(ExportError):  # the message below says where it is
                self._restore_previous()
            if isinstance(error, OSError):
                raise self._not_published(error) from error
            raise
        self._must_stay = False
        self._remove_previous()

    def _is_taken(self) -> bool:
        """Return True if the destination holds something other than an export."""
        place = self.destination
        if is_export(place) or not place.exists():
            return False
        return not place.is_dir() or any(place.iterdir())

    def _not_published(self, error: OSError) -> ExportError:
        place = ", in place of the old one" if is_export(self.destination) else ""
        remedy = f"{_IN_USE}, then move it to {self.destination}{place}"
        if isinstance(error, FileExistsError):
            remedy = "Move it to another folder"
        old = ""
        if is_export(self.destination):
            old = " The old export is as it was."
        elif is_export(self._previous):
            old = f" The old export is whole, in {self._previous}."
        return ExportError(
            f"The export is finished, but can't be moved to {self.destination}: "
            f"{error.strerror or error}.{old} The new one is in {self.folder}, where "
            f"`ortdiffusion generate -m` can use it. {remedy}."
        )

    def _clear_leftovers(self) -> None:
        if self._mark.exists() and is_export(self.folder):
            self._must_stay = True
            raise InputError(
                f"An earlier export is finished but wasn't moved, and is still in {self.folder}. "
                f"Move it to {self.destination}, or delete it to export again."
            )
        self._restore_previous()
        self._remove_previous()
        shutil.rmtree(self._work, ignore_errors=True)

    def _restore_previous(self) -> None:
        """Put the old export back, if publishing stopped between its two renames."""
        if is_export(self._previous) and not is_export(self.destination):
            try:
                _rename(self._previous, self.destination)
            except OSError as error:
                raise ExportError(
                    f"The old export is in {self._previous}, and can't be moved back: "
                    f"{error.strerror}. {_IN_USE}, then move it to {self.destination}."
                ) from error

    def _remove_previous(self) -> None:
        with suppress(OSError):  # first, so that half an export is never restored
            (self._previous / MANIFEST_FILE).unlink()
        shutil.rmtree(self._previous, ignore_errors=True)
        if self._previous.exists():
            log.warning("Can't delete %s, which is no longer needed. Delete it.", self._previous)

    def _keep_failed(self) -> None:
        failed = self._sibling("failed")
        shutil.rmtree(failed, ignore_errors=True)
        try:
            _rename(self.folder, failed)
        except OSError:
            failed, self._must_stay = self.folder, True
        log.warning("The failed export is kept in %s", failed)

    def _keep_foreign_files(self) -> None:
        """Carry over the files that a user put in the old export."""
        try:
            ours = {*Manifest.read(self.destination).files}
        except ModelError:
            ours = set()
        skip = {*ours, MANIFEST_FILE}
        # The user may have put a file just where this export has a licence.
        licences = self.destination / LICENCES_FOLDER
        for path in (licences, *([] if licences.is_symlink() else licences.rglob("*"))):
            name = path.relative_to(self.destination).as_posix()
            if name not in skip and _clashes(path, self.folder / name):
                free = (f"{name}.old{number or ''}" for number in itertools.count())
                aside = next(n for n in free if not os.path.lexists(self.destination / n))
                shutil.copy2(path, self.folder / aside, follow_symlinks=False)
                log.warning("Your %s is now %s: the export has its own.", name, aside)
        link_files(self.destination, self.folder, skip)

    def _sibling(self, suffix: str) -> Path:
        return self.destination.parent / f".{self.destination.name}.{suffix}"


class SavedGraph:
    """The files of `save_onnx`: one graph and its weights, outside any export folder."""

    def __init__(self, path: Path, force: bool) -> None:
        """Raise unless the files can be written there."""
        self.path = path
        if path.suffix.lower() != ".onnx":
            raise InputError(f"{option('save_onnx')} must end in .onnx, unlike {path}.")
        self._data = path.with_name(f"{path.name}.data")
        # Where the graph is first written and validated, as an export of one part.
        self.export = path.with_name(f".{path.name}.export")
        check_writable(path.parent)
        owner = path.resolve().parent.parent
        if is_export(owner) and path.exists():
            raise InputError(
                f"{path} is a file of the export {owner}. Choose another place, or change that "
                f"export with {option('only')}, {option('output')} and {option('force', True)}."
            )
        check_file_is_new(path, force)
        check_file_is_new(self._data, force)
        if is_export(self.export):  # from a run that was killed before it delivered
            shutil.rmtree(self.export)

    def deliver(self, part: str) -> Path:
        """Move the part's graph out of the export, and delete the rest."""
        file = OnnxFile.open(self.export / part / GRAPH_FILE)
        for entry in (entry for tensor in file.tensors() for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = self._data.name
        with written_whole(self.path) as output:
            output.write(file.model.SerializeToString())
            if (data := self.export / part / DATA_FILE).exists():
                data.replace(self._data)
        shutil.rmtree(self.export)
        return self.path


def check_file_is_new(path: Path, force: bool) -> None:
    if path.is_dir() or (path.exists() and not force):
        raise InputError(f"{path} exists. Use another name, or for a file {option('force', True)}.")


def link_files(source: Path, target: Path, skip: Collection[str] = ()) -> None:
    """Give `target` the files of `source` that it lacks, sharing their disk space if possible."""
    for path in source.rglob("*"):
        name = path.relative_to(source).as_posix()
        twin = target / name
        if (path.is_dir() and not path.is_symlink()) or name in skip or os.path.lexists(twin):
            continue
        twin.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, twin, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(path, twin, follow_symlinks=False)


def _clashes(file: Path, twin: Path) -> bool:
    """Return True if `twin` is something other than this file or link, or a copy of it."""
    if not (file.is_file() or file.is_symlink()) or not twin.exists():
        return False
    if file.is_symlink():
        return not twin.is_symlink()
    return not filecmp.cmp(file, twin, shallow=False)


def _rename(source: Path, target: Path) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.rename(target)
            return
        time.sleep(pause)
    source.rename(target)
