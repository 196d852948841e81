"""The image files of `generate` and `upscale`: the one that `--from` repeats, and the new ones."""

import logging
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from ortdiffusion import Pipeline, Result, Step, Stream
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.cli.display import progress_bar
from ortdiffusion.errors import InputError
from ortdiffusion.files import check_writable, is_same_file, slug
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.messages import option, warn
from ortdiffusion.options import FILE_FIELDS
from ortdiffusion.runtime.adapters.embeddings import folded
from ortdiffusion.runtime.library import adapter_folders, named_exports
from ortdiffusion.runtime.results import (
    check_image_path,
    contact_sheet,
    record_of,
    save_as_new_png,
    save_image,
)
from ortdiffusion.runtime.settings import Difference, Repetition

log = logging.getLogger(__name__)

_FILES_SHOWN = 16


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

    def _save(self, result: Result) -> None:
        with _deferring_ctrl_c():
            path = result.save(self._file) if self._file else self._save_new(result.image, result)
            self.paths.append(path)
            self.seeds += result.seeds
            self.timings = result.timings
            self._print(path)

    def _save_new(self, image: Image.Image, result: Result, label: str = "") -> Path:
        record = record_of(result, 0)
        stem = f"{slug(record.request.prompt)}-{record.request.seed}{label}"
        return save_as_new_png(image, self._folder, stem, record)

    def _print(self, path: Path) -> None:
        if self._prints_paths:
            print(path, flush=True)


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


class FromImage(Repetition):
    """The repetition of an image file, whose differences are worded for the terminal."""

    def __init__(self, path: Path, flags: Mapping[str, Any]) -> None:
        super().__init__(read_record(path), flags)
        self._path = path

    def models(self, model: str | None, refiner: str | None) -> tuple[str | None, str | None]:
        """Return the model and the refiner. Raise if a record of ours lacks one, or a file."""
        self.find_files(adapter_folders())
        model = model or self.find_export("model", self.record.model, named_exports())
        refiner = refiner or self.find_export("refiner", self.record.refiner, named_exports())
        wanted = []
        for field, value, reason, detail in self.differences if self.record.is_exact else ():
            if reason == "not installed":
                title = f"the {FILE_FIELDS[field].file} " if field in FILE_FIELDS else ""
                message = (
                    f"{self._path} was made with {title}{value[:80]!r}, which isn't among the "
                    f"models here. Give its folder, or another, with {option(field)}."
                )
                raise InputError(detail or message, field=field)
            if reason == "not given":
                which = "each file, in that order," if value[1:] else "that file"
                wanted.append(f"{_quoted(value)}. Give {which} with {option(field)}.")
        if wanted:
            raise InputError(f"{self._path} was made from {' And from '.join(wanted)}")
        return model, refiner

    def stream(self, pipeline: Pipeline) -> Stream:
        """Start the request, and warn of all in which it differs from the record."""
        request, path = self.request_for(pipeline.info), self._path
        unhonoured, left_out = [], []
        for difference in self.differences:
            field, value, reason, detail = difference
            if reason == "renamed":
                log.info("%s is the export that %s calls %r.", detail, path, value)
            elif reason == "other add-ons":
                left_out.append(f"{option(field)} {' and '.join(map(str, value))}")
            else:
                unhonoured.append(_unhonoured(difference))
        if unhonoured:
            warn(f"These settings of {path} can't be honoured: {', '.join(unhonoured)}")
        if left_out:
            cause = f"{path} had other ControlNets, so these are left out: {', '.join(left_out)}."
            warn(f"{cause} Give any that you want as flags.")
        if request.fast and "fast" not in self.given:
            cause = f"{path} was generated with {option('fast')}"
            warn(f"{cause}, whose images differ between releases.", "fast")
        steps = pipeline.stream(request)
        for message in self.record.replaced_exports(steps.fingerprints):
            warn(f"{path}: {message}")
        return steps

    def warn_of_lost_embeddings(self, result: Result) -> None:
        """Warn of the embeddings that the image had by name, and that are plain words here."""
        text = folded(f"{result.request.prompt} {result.request.negative or ''}")
        for word in sorted({*self.record.words} - {*record_of(result, 0).words}):
            if word in text:
                cause = f"{self._path} had the embedding {word[:80]!r}, which is plain words here."
                warn(f"{cause} Put it in {adapter_folders()['embedding']}.")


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


def _unhonoured(difference: Difference) -> str:
    field, value, reason, detail = difference
    if reason == "unsupported":
        return f"{field}: {str(value)[:60]}" + (f" ({detail})" if detail else "")
    if reason == "not given":
        return f"{field} {_quoted(value)}: give it with {option(field)}"
    if field == "upscaler":
        return f"upscaler {value[:80]!r}: no export here, so replaced by {RESIZERS[0]}"
    if folder := adapter_folders().get(field):
        return f"{FILE_FIELDS[field].file} {value[:80]}: put it in {folder}"
    return f"{field.title()}: {value[:60]}"


def _quoted(names: list[str]) -> str:
    return ", ".join(repr(name[:80]) for name in names[:_FILES_SHOWN])
