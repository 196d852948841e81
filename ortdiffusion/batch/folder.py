"""A batch's folder: its images, results.jsonl and the contact sheet."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ortdiffusion.batch import sheet
from ortdiffusion.batch.jobs import IMAGE_NAME, Job, with_files
from ortdiffusion.errors import InputError
from ortdiffusion.files import PARTIAL_FILES, written_whole

RESULTS_FORMAT = 1
RESULTS_FILE = "results.jsonl"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.images, self._superseded = self.path / "images", self.path / "superseded"
        self.present: set[str] = set()  # the names in `images`

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._check_no_foreign_files()
        self.images.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                self._clear_leftovers()
                self.present = _names(self.images)
                yield
                self._clear_leftovers()
        except filelock.Timeout:
            raise InputError(
                f"Another batch is writing {self.path}. Wait for it, or use another -o."
            ) from None

    def is_done(self, job: Job) -> bool:
        return job.error is None and self.present.issuperset(job.images)

    def restore(self, jobs: list[Job]) -> None:
        """Bring back the images of rows that are again as they once were."""
        if kept := _names(self._superseded):
            for name in kept.intersection(name for job in jobs for name in job.images):
                (self._superseded / name).replace(self.images / name)
                self.present.add(name)

    def set_aside_others(self, jobs: list[Job]) -> None:
        for name in self.present.difference(name for job in jobs for name in job.images):
            self._superseded.mkdir(exist_ok=True)
            (self.images / name).replace(self._superseded / name)

    def write_lists(self, jobs: list[Job], title: str) -> None:
        with written_whole(self.path / RESULTS_FILE) as file:
            for job in jobs:
                text = json.dumps(self._entry(job), ensure_ascii=False)
                # Some readers would end the line at these.
                for separator in "\x85\u2028\u2029":
                    text = text.replace(separator, f"\\u{ord(separator):04x}")
                file.write(f"{text}\n".encode(errors="backslashreplace"))
        done = sum(map(self.is_done, jobs))
        failed = sum(job.error is not None for job in jobs)
        totals = {"done": done, "pending": len(jobs) - done - failed, "failed": failed}
        sheet.write_pages(self.path, title, totals, map(self._entry, jobs))

    def _entry(self, job: Job) -> dict[str, Any]:
        status = "done" if self.is_done(job) else "failed" if job.error else "pending"
        return {
            "format_version": RESULTS_FORMAT,
            "line": job.line,
            "status": status,
            "images": [f"images/{name}" for name in job.images if status == "done"],
            "request": with_files(job.options, lambda path: Path(path).name),
            "columns": job.columns,
            "error": job.error,
        }

    def _check_no_foreign_files(self) -> None:
        results, version = self.path / RESULTS_FILE, None
        if results.exists():
            with results.open("rb") as file, suppress(ValueError, AttributeError):
                version = json.loads(file.readline()).get("format_version")
        if isinstance(version, int) and version > RESULTS_FORMAT:
            raise InputError(f"{results} has the newer format {version}. Upgrade ortdiffusion.")
        foreign = [results] if results.exists() and version != RESULTS_FORMAT else []
        for path in foreign + [p for p in sheet.pages_in(self.path) if not sheet.is_our_page(p)]:
            raise InputError(f"{path} isn't a batch's, so it is never replaced. Use another -o.")

    def _clear_leftovers(self) -> None:
        for folder in (self.path, self.images):
            for path in folder.glob(PARTIAL_FILES):
                path.unlink(missing_ok=True)


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*.png") if IMAGE_NAME.fullmatch(path.name)}
