"""`generate --from`: its errors and warnings, where an image's record can't be followed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortdiffusion import Pipeline, Result, Stream
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.errors import InputError
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.messages import as_flag, warn
from ortdiffusion.options import FILE_FIELDS
from ortdiffusion.runtime.adapters.embeddings import folded
from ortdiffusion.runtime.library import adapter_folders, named_exports
from ortdiffusion.runtime.results import record_of
from ortdiffusion.runtime.settings import Difference, Repetition

log = logging.getLogger(__name__)

_FILES_SHOWN = 16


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
                    f"models here. Give its folder, or another, with {as_flag(field)}."
                )
                raise InputError(detail or message, field=field)
            if reason == "not given":
                which = "each file, in that order," if value[1:] else "that file"
                wanted.append(f"{_quoted(value)}. Give {which} with {as_flag(field)}.")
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
                left_out.append(f"{as_flag(field)} {' and '.join(map(str, value))}")
            else:
                unhonoured.append(_unhonoured(difference))
        if unhonoured:
            warn(f"These settings of {path} can't be honoured: {', '.join(unhonoured)}")
        if left_out:
            cause = f"{path} had other ControlNets, so these are left out: {', '.join(left_out)}."
            warn(f"{cause} Give any that you want as flags.")
        if request.fast and "fast" not in self.given:
            warn(f"{path} was generated with --fast, whose images differ between releases.")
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


def _unhonoured(difference: Difference) -> str:
    field, value, reason, detail = difference
    if reason == "unsupported":
        return f"{field}: {str(value)[:60]}" + (f" ({detail})" if detail else "")
    if reason == "not given":
        return f"{field} {_quoted(value)}: give it with {as_flag(field)}"
    if field == "upscaler":
        return f"upscaler {value[:80]!r}: no export here, so replaced by {RESIZERS[0]}"
    if folder := adapter_folders().get(field):
        return f"{FILE_FIELDS[field].file} {value[:80]}: put it in {folder}"
    return f"{field.title()}: {value[:60]}"


def _quoted(names: list[str]) -> str:
    return ", ".join(repr(name[:80]) for name in names[:_FILES_SHOWN])
