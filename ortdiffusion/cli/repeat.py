"""`generate --from`: what an image's record means on this machine."""

from collections.abc import Collection
from pathlib import Path

from ortdiffusion.cli.display import report
from ortdiffusion.errors import InputError
from ortdiffusion.runtime.catalog import DEMO, local_exports
from ortdiffusion.runtime.metadata import read_record
from ortdiffusion.runtime.request import Request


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
    return record.request, model, refiner
