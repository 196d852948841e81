"""The image files that `generate` and `upscale` write."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from ortdiffusion.cli.display import progress_bar
from ortdiffusion.errors import InputError
from ortdiffusion.files import check_writable, is_same_file, slug
from ortdiffusion.imaging.transparency import on_white
from ortdiffusion.runtime.results import (
    Result,
    Step,
    check_image_path,
    contact_sheet,
    record_of,
    save_as_new_png,
    save_image,
)


class SavedImages:
    """Saves each image as it finishes: in `file`, or else under a new name in `folder`."""

    def __init__(self, file: Path | None, folder: Path, prints_paths: bool) -> None:
        self._file, self._folder, self._prints_paths = file, folder, prints_paths
        self.paths: list[Path] = []
        self.seeds: list[int] = []
        self.timings: dict[str, float] = {}
        self.grid: Path | None = None

    def save_each(self, steps: Iterable[Step], preview: Path | None) -> Result:
        """Run the steps under a progress bar, and return the whole result."""
        with progress_bar() as show:
            for step in steps:
                if step.finished:
                    self._save(step.finished)
                show(step.index, step.total)
                if preview and not (self.paths and is_same_file(preview, self.paths[-1])):
                    save_image(on_white(step.preview(quick=True)), preview)
        assert step.result is not None
        self.timings = step.result.timings
        return step.result

    def save_grid(self, result: Result) -> None:
        self.grid = self._save_new(contact_sheet(result.images), result, "-grid")
        self._print(self.grid)

    def _save(self, one: Result) -> None:
        with _deferring_ctrl_c():
            self.paths.append(
                one.save(self._file) if self._file else self._save_new(one.image, one)
            )
            self.seeds += one.seeds
            self.timings = one.timings
            self._print(self.paths[-1])

    def _save_new(self, image: Image.Image, result: Result, label: str = "") -> Path:
        record = record_of(result, 0)
        stem = f"{slug(record.request.prompt)}-{record.request.seed}{label}"
        return save_as_new_png(image, self._folder, stem, record)

    def _print(self, path: Path) -> None:
        if self._prints_paths:
            print(path, flush=True)


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    presses: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if presses:
        signal.raise_signal(signal.SIGINT)


def output_file(output: str, count: int, inputs: Iterable[Any]) -> Path | None:
    """Return the file that `-o` names, or None for a folder. Raise if it mustn't be written."""
    path = Path(output)
    if output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix:  # noqa: PTH112
        check_writable(path)
        return None
    if count > 1:
        raise InputError(f"{count} images don't fit in the one file {path}. Give -o a folder.")
    check_output("-o", path, inputs)
    return path


def check_output(flag: str, path: Path, inputs: Iterable[Any]) -> None:
    """Raise unless an image can be written to `path` without replacing an input.

    `inputs` are the values of the command's flags. Each that is a path, or a list of them, counts.
    """
    check_image_path(path)
    values = (item for value in inputs for item in (value if isinstance(value, list) else [value]))
    if any(isinstance(item, Path) and is_same_file(item, path) for item in values):
        raise InputError(f"{flag} would overwrite {path}, which is an input. Give it another file.")
