"""`generate --from`. A record may come from anyone, so it can name no path and no download."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.cli.display import report
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.files import files_text, map_files
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.messages import as_flag
from ortdiffusion.options import FILE_FIELDS, option_name
from ortdiffusion.request import Request, as_request, plain_fields
from ortdiffusion.runtime.adapters.embeddings import folded
from ortdiffusion.runtime.library import (
    embedding_folder,
    fingerprint_of,
    list_add_ons,
    models_folder,
    named_exports,
    read_manifest,
)
from ortdiffusion.runtime.library.adapter_files import Library
from ortdiffusion.runtime.results import Result, record_of
from ortdiffusion.runtime.settings import fitted_request

log = logging.getLogger(__name__)

_FILES_SHOWN = 16
_CONTROL_SETTINGS = ("control_mode", "control_prep", "control_start", "control_end")


class ImageSettings:
    """An image's model, refiner and request, except for what the flags replace."""

    def __init__(
        self, path: Path, flags: Mapping[str, Any], model: str | None, refiner: str | None
    ) -> None:
        self._path, self._flags, self._record = path, flags, read_record(path)
        self._unhonoured = dict(self._record.unhonoured)
        self._wanted: list[str] = []  # the pictures to ask for
        recorded = self._record.files.items()
        replaced = {*flags, *(["upscaler"] if flags.get("hires") == 0 else [])}
        self._files = {n: self._find_files(n, value) for n, value in recorded if n not in replaced}
        if self._wanted:
            raise InputError(f"{path} was made from {' And from '.join(self._wanted)}")
        self.model = model or self._find_model(self._record.model, "-m")
        self.refiner = refiner or self._find_model(self._record.refiner, "--refiner")

    def request_for(self, export: Path) -> Request:
        """Return the request, flags included, and warn of all that it leaves out."""
        request, dropped = fitted_request(self._record, read_manifest(export), self._flags)
        kept = {n: v for n, v in dropped.items() if (option_name(n) or n) not in self._flags}
        unhonoured = self._unhonoured | kept
        if unhonoured:
            listed = ", ".join(f"{key}: {str(value)[:60]}" for key, value in unhonoured.items())
            report("Warning", f"These settings of {self._path} can't be honoured: {listed}")
        if request.fast and "fast" not in self._flags:
            text = f"{self._path} was drawn with --fast, whose pictures differ between releases."
            report("Warning", text)
        request = dataclasses.replace(request, **self._files)
        return self._with_other_add_ons(as_request(request, dict(self._flags)))

    def _with_other_add_ons(self, request: Request) -> Request:
        """Keep the recorded scales and settings only for flags that name the same add-ons."""
        changes: dict[str, Any] = {}
        for field in self._flags.keys() & {"controlnet", "ip_adapter"}:
            recorded, given = self._record.files.get(field, ()), getattr(request, field)
            if [name for name, _ in recorded] == [name for name, _ in plain_fields(request)[field]]:
                pairs = zip(given, recorded, strict=True)
                changes[field] = [(name, old if s is None else s) for (name, s), (_, old) in pairs]
            elif field == "controlnet":
                stale = [
                    n for n in _CONTROL_SETTINGS if getattr(request, n) and n not in self._flags
                ]
                changes |= dict.fromkeys(stale)
                if stale:
                    flags = (f"{as_flag(n)} {_listed(getattr(request, n))}" for n in stale)
                    listed = ", ".join(flags)
                    cause = f"{self._path} had other ControlNets, so these are left out: {listed}."
                    report("Warning", f"{cause} Give any that you want as flags.")
        return dataclasses.replace(request, **changes)

    def check_exports(self, fingerprints: Mapping[str, str]) -> None:
        """Warn of each model or add-on that has only the name of the image's own."""
        for message in self._record.replaced_exports(fingerprints):
            report("Warning", f"{self._path}: {message}")

    def check_embeddings(self, result: Result) -> None:
        """Warn of those that the image had by name, and that are now plain words."""
        text = folded(f"{result.request.prompt} {result.request.negative or ''}")
        for word in sorted({*self._record.words} - {*record_of(result, 0).words}):
            if word in text:
                cause = f"{self._path} had the embedding {word[:80]!r}, which is plain words here."
                report("Warning", f"{cause} Put it in {embedding_folder()}.")

    def _find_model(self, recorded: str | None, flag: str) -> str | None:
        if renamed := self._renamed(recorded):
            return str(renamed)
        if recorded in (None, *named_exports()):
            return recorded
        if self._record.is_exact:
            raise InputError(
                f"{self._path} was made with {recorded!r}, which isn't among the models here. "
                f"Give its folder, or another model, with {flag}."
            )
        self._unhonoured["Model"] = str(recorded)
        return None

    def _renamed(self, name: str | None) -> Path | None:
        """Return the export with the recorded fingerprint, if it has another name than it had."""
        if not (fingerprint := self._record.fingerprints.get(name or "")):
            return None
        for other, folder in sorted(named_exports().items(), key=lambda pair: pair[0] != name):
            with suppress(ModelError):
                if fingerprint_of(folder, read_manifest(folder)) == fingerprint:
                    if other == name:
                        return None
                    log.info("%s is the export that %s calls %r.", other, self._path, name)
                    return folder
        return None

    def _find_files(self, field: str, names: Any) -> Any:
        row, flag = FILE_FIELDS[field], as_flag(field)
        if row.add_on:
            return self._find_add_ons(field, names)
        if not row.folder:
            listed = [names] if isinstance(names, str) else names
            shown = ", ".join(repr(name[:80]) for name in listed[:_FILES_SHOWN])
            if self._record.is_exact:
                which = "each file, in that order," if listed[1:] else "that file"
                self._wanted.append(f"{shown}. Give {which} with {flag}.")
            self._unhonoured[f"{field} {shown}"] = f"give it with {flag}"
            return None
        folder = models_folder() / row.folder
        library = Library(folder)
        if self._record.is_exact:
            return map_files(names, lambda name: library.find(name, str(row.file)))
        # Another program's embeddings are words of the prompt, which the pipeline looks up itself.
        for name in names:
            try:
                library.find(name, str(row.file))
            except InputError:
                self._unhonoured[f"{row.file} {name[:80]}"] = f"put it in {folder}"
        return None

    def _find_add_ons(self, field: str, names: Any) -> Any:
        """Return their folders, so that the pipeline looks for no name elsewhere."""
        row = FILE_FIELDS[field]
        known = {a.name: str(a.folder) for a in list_add_ons() if a.kind == row.add_on}
        if field == "upscaler":
            known |= {name: name for name in RESIZERS}
            if not self._record.is_exact:
                return self._nearest_upscaler(files_text(names), known)

        def find(name: str) -> str:
            if renamed := self._renamed(name):
                return str(renamed)
            if name not in known:
                raise InputError(
                    f"{self._path} was made with the {row.file} {name[:80]!r}, which isn't "
                    f"among the models here. Give its folder, or another, with {as_flag(field)}."
                )
            return known[name]

        return map_files(names, find)

    def _nearest_upscaler(self, name: str, known: dict[str, str]) -> str:
        if alike := upscaler_name(name, known):
            return known[alike]
        self._unhonoured[f"upscaler {name[:80]!r}"] = (
            f"no export here, so replaced by {RESIZERS[0]}"
        )
        return RESIZERS[0]


def _listed(values: tuple[Any, ...]) -> str:
    return " and ".join(map(str, values))
