"""The image files that `generate` reads its settings from, and writes."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from ortdiffusion.cli.display import progress_bar, report
from ortdiffusion.errors import InputError
from ortdiffusion.files import check_writable, map_files, slug
from ortdiffusion.runtime.adapters.files import find_by_name
from ortdiffusion.runtime.catalog import DEMO, local_exports, models_folder
from ortdiffusion.runtime.request.request import FILE_FIELDS, Request
from ortdiffusion.runtime.results.images import (
    check_image_path,
    contact_sheet,
    save_as_new_png,
    save_image,
)
from ortdiffusion.runtime.results.metadata import read_record
from ortdiffusion.runtime.results.result import Result, Step, record_of


def read_settings(
    path: Path, flags: Collection[str], model: str | None, refiner: str | None
) -> tuple[Request, str | None, str | None]:
    """Return an image's request, model and refiner, unless flags replace them.

    A record may come from anyone, so it can name neither a path nor a download.
    """
    record = read_record(path)
    files = {n: _find_files(path, n, value) for n, value in record.files.items() if n not in flags}
    known = {DEMO, *(folder.name for folder in local_exports())}
    unhonoured = dict(record.unhonoured)

    def find(recorded: str | None, flag: str) -> str | None:
        if recorded is None or recorded in known:
            return recorded
        if record.is_exact:
            raise InputError(
                f"{path} was made with {recorded!r}, which isn't among the models here. "
                f"Give its folder, or another model, with {flag}."
            )
        unhonoured["Model"] = recorded
        return None

    model, refiner = model or find(record.model, "-m"), refiner or find(record.refiner, "--refiner")
    if unhonoured:
        listed = ", ".join(f"{key}: {value[:60]}" for key, value in unhonoured.items())
        report("Warning", f"These settings of {path} can't be honoured: {listed}")
    if record.request.fast and "fast" not in flags:
        report("Warning", f"{path} was drawn with --fast, whose pictures differ between releases.")
    return dataclasses.replace(record.request, **files), model, refiner


def _find_files(image: Path, field: str, names: Any) -> Any:
    marks, flag = FILE_FIELDS[field], field.replace("_", "-")
    if "folder" not in marks:
        raise InputError(f"{image} was made from {names!r}. Give that file with --{flag}.")
    folder = models_folder() / marks["folder"]
    return map_files(names, lambda name: find_by_name(name, folder, marks["file"]))


def save_result(result: Result, file: Path | None, folder: Path, grid: bool) -> list[Path]:
    def save_new(image: Image.Image, index: int, label: str = "") -> Path:
        record = record_of(result, index)
        stem = f"{slug(record.request.prompt)}-{record.request.seed}{label}"
        return save_as_new_png(image, folder, stem, record)

    paths = [result.save(file)] if file else list(map(save_new, result.images, itertools.count()))
    if grid:
        paths.append(save_new(contact_sheet(result.images), 0, "-grid"))
    return paths


def output_file(output: str, count: int) -> Path | None:
    """Return the file that `-o` names, or None for a folder. Raise if it can't be written."""
    path = Path(output)
    if output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix:  # noqa: PTH112
        check_writable(path)
        return None
    if count > 1:
        raise InputError(f"{count} images don't fit in the one file {path}. Give -o a folder.")
    check_image_path(path)
    return path


def show_progress(steps: Iterable[Step], preview: Path | None) -> Result:
    with progress_bar() as show:
        for step in steps:
            show(step.index, step.total)
            if preview:
                save_image(step.preview(quick=True), preview)
    assert step.result is not None
    return step.result
