"""`model_notes.json`: the defaults and the description that a model's configs lack."""

import logging
import re
from typing import Any

from ortdiffusion.errors import InputError, ModelError, suggestion
from ortdiffusion.export.sources.source import NOTES_FILE, Source
from ortdiffusion.runtime.request.request import Request

log = logging.getLogger(__name__)

_NOTES = ("steps", "guidance", "description", "subjects")
_FEW_STEP_NAMES = re.compile(r"turbo|lightning|hyper.?(sd|\d)|(?<![a-z])(lcm|dmd|tcd)", re.I)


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


def warn_if_few_step(
    label: str, scheduler: dict[str, Any], notes: dict[str, Any], steps: int
) -> None:
    """No config says that a model is distilled. Its name hints at it, and so does its spacing."""
    is_trailing = scheduler.get("timestep_spacing") == "trailing"
    # Models with zero terminal SNR need that spacing too, at any number of steps.
    is_distilled = is_trailing and not scheduler.get("rescale_betas_zero_snr")
    if "steps" not in notes and (is_distilled or _FEW_STEP_NAMES.search(label)):
        log.warning(
            "%s looks like a few-step model, such as Turbo or Lightning, and nothing states its "
            "steps and guidance, so it gets the usual %d guided steps. If it is one, draw with "
            "its own, such as --steps 4 --guidance 1, or put them in a %s beside its configs.",
            *(label, steps, NOTES_FILE),
        )
