"""Building an export beside its destination, and moving it there only once it is proven."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.manifest import MANIFEST_FILE, Manifest
from ortdiffusion.runtime.catalog import is_export
from ortdiffusion.runtime.images import check_writable

log = logging.getLogger(__name__)


class Staging:
    def __init__(self, destination: Path) -> None:
        self.destination = destination.resolve()
        self._work = self._sibling("partial")
        self._previous = self._sibling("previous")
        self.folder = self._work / "export"
        self.scratch = self._work / "scratch"

    def check(self, may_replace: bool) -> None:
        check_writable(self.destination.parent)
        if is_export(self.destination):
            if not may_replace:
                raise InputError(
                    f"{self.destination} already holds an export. Replace it with --force, "
                    "or choose another folder with -o."
                )
        elif self.destination.exists() and (
            not self.destination.is_dir() or any(self.destination.iterdir())
        ):
            raise InputError(
                f"{self.destination} exists and isn't an export, so it is never replaced. "
                "Choose another folder with -o."
            )

    @contextmanager
    def claimed(self, may_replace: bool, keep_failed: bool) -> Iterator[None]:
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._sibling("lock"), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another export is writing {self.destination}. Wait for it, or use another -o."
            ) from None
        try:
            self._clear_leftovers()
            self.check(may_replace)
            self.folder.mkdir(parents=True)
            self.scratch.mkdir()
            yield
        except Exception:
            if keep_failed and any(self.folder.glob("*")):
                failed = self._sibling("failed")
                shutil.rmtree(failed, ignore_errors=True)
                self.folder.rename(failed)
                log.warning("The failed export is kept in %s", failed)
            raise
        finally:
            shutil.rmtree(self._work, ignore_errors=True)
            with suppress(OSError):  # Windows can't while it is held, and then filelock does it
                Path(lock.lock_file).unlink()
            lock.release()

    def publish(self) -> None:
        self.check(may_replace=True)  # the folder may have changed while we worked
        if self.destination.exists():
            self._keep_foreign_files()
            self.destination.rename(self._previous)
        try:
            self.folder.rename(self.destination)
        finally:
            self._settle_previous()

    def _clear_leftovers(self) -> None:
        self._settle_previous()
        shutil.rmtree(self._work, ignore_errors=True)

    def _settle_previous(self) -> None:
        if is_export(self.destination):
            shutil.rmtree(self._previous, ignore_errors=True)
        elif self._previous.exists():  # stopped between the two renames
            self._previous.rename(self.destination)

    def _keep_foreign_files(self) -> None:
        """What a user put in the old export isn't ours to delete."""
        try:
            ours = {*Manifest.read(self.destination).files}
        except ModelError:
            ours = set()
        link_files(self.destination, self.folder, skip={*ours, MANIFEST_FILE})

    def _sibling(self, role: str) -> Path:
        return self.destination.parent / f".{self.destination.name}.{role}"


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
