"""`generate --from`: what an image's record means on this machine."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ortdiffusion.cli.display import report
from ortdiffusion.errors import InputError
from ortdiffusion.files import map_files
from ortdiffusion.runtime.adapters.files import find_by_name
from ortdiffusion.runtime.catalog import DEMO, local_exports, models_folder
from ortdiffusion.runtime.request.request import FILE_FIELDS, Request
from ortdiffusion.runtime.results.metadata import read_record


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
    return dataclasses.replace(record.request, **files), model, refiner


def _find_files(image: Path, field: str, names: Any) -> Any:
    marks, flag = FILE_FIELDS[field], field.replace("_", "-")
    if "folder" not in marks:
        raise InputError(f"{image} was made from {names!r}. Give that file with --{flag}.")
    folder = models_folder() / marks["folder"]
    return map_files(names, lambda name: find_by_name(name, folder, marks["file"]))
