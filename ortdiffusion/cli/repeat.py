"""`generate --from`: what an image's record means on this machine."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ortdiffusion.cli.display import report
from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.files import find_by_name
from ortdiffusion.runtime.catalog import DEMO, local_exports, lora_folder, models_folder
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.results.metadata import read_record


def recall(
    path: Path, flags: Collection[str], model: str | None, refiner: str | None
) -> tuple[Request, str | None, str | None]:
    """The request, and the models where none is given. A record can't name a path or a download."""
    record = read_record(path)
    for flag, name in record.pictures.items():
        if flag not in flags:
            raise InputError(f"{path} was made from {name!r}. Give that file with --{flag}.")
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
    files: dict[str, Any] = {}
    if record.loras and "lora" not in flags:
        files["lora"] = [(find_by_name(n, lora_folder(), "LoRA"), s) for n, s in record.loras]
    if record.embeddings and "embedding" not in flags:
        folder = models_folder() / "embeddings"
        files["embedding"] = [find_by_name(n, folder, "embedding") for n in record.embeddings]
    return dataclasses.replace(record.request, **files), model, refiner
