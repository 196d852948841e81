"""`model_notes.json`: the defaults and the description that a model's configs lack."""

import logging
from typing import Any

from ortdiffusion.errors import InputError, ModelError, suggestion
from ortdiffusion.export.sources import NOTES_FILE, Source
from ortdiffusion.runtime.request import Request

log = logging.getLogger(__name__)

_NOTES = ("steps", "guidance", "description", "subjects")


def read_notes(source: Source) -> dict[str, Any]:
    notes = source.preset.notes if source.preset else {}
    stated = source.read_json(NOTES_FILE)
    notes = notes | {key: value for key, value in stated.items() if value is not None}
    for key in notes.keys() - _NOTES:
        log.warning("%s has the unknown key %r. %s", NOTES_FILE, key, suggestion(key, _NOTES))
    try:
        Request("", steps=notes.get("steps"), guidance=notes.get("guidance"))
        if not isinstance(notes.get("description", ""), str):
            raise InputError("description must be text.")
        subjects = notes.get("subjects", [])
        if not isinstance(subjects, list) or not all(isinstance(item, str) for item in subjects):
            raise InputError("subjects must be a list of words.")
    except InputError as error:
        raise ModelError(f"In {NOTES_FILE} of {source.label}: {error}") from error
    return notes
