"""A request as the JSON that POST /v1/jobs takes, and an image's record as such a request."""

import dataclasses
from pathlib import PurePath
from typing import Any

from PIL import Image

from ortdiffusion import Capabilities, Request, list_add_ons
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name, map_files
from ortdiffusion.interop.metadata import read_record
from ortdiffusion.messages import as_keyword, worded
from ortdiffusion.options import ADD_ON_FIELDS, FILE_FIELDS, option_name
from ortdiffusion.runtime.pipeline import adapter_folders_of
from ortdiffusion.runtime.settings import Difference, Repetition
from ortdiffusion.serve.jobs.fields import OPTIONS
from ortdiffusion.serve.jobs.models import Models, ServedModel

PICTURES = [name for name, row in FILE_FIELDS.items() if row.file == "image"]
_NO_EFFECT = {f.name: f.default for f in dataclasses.fields(Request)} | {"guidance_end": 1}


def plain_settings(request: Request, able: Capabilities) -> dict[str, Any]:
    """Return the fields that have an effect. The seed is text, which JavaScript won't round."""
    settings: dict[str, Any] = {"prompt": request.prompt}
    for name in able.fields:
        if name in OPTIONS and (value := getattr(request, name)) not in (None, _NO_EFFECT[name]):
            if name in ADD_ON_FIELDS:
                value = map_files(value, lambda folder: PurePath(folder).name)
            settings[name] = list(value) if isinstance(value, tuple) else value
    return settings | ({} if request.seed is None else {"seed": str(request.seed)})


def recorded(models: Models, selected: ServedModel, image: Image.Image) -> dict[str, Any]:
    """Return the answer of POST /v1/settings."""
    try:
        record = read_record(image)
    except InputError as error:
        return {"settings": None, "warnings": [{"message": str(error), "param": "image"}]}
    repetition = Repetition(record)
    name = repetition.find_export("model", record.model, {m.name: m.info.folder for m in models})
    model = models.named(name) if name else selected
    capabilities, differences = model.pipeline.capabilities(), repetition.differences
    if record.refiner not in (None, capabilities.refiner):
        differences.append(Difference("refiner", record.refiner, "not installed"))
    repetition.find_files(adapter_folders_of(model.pipeline))
    settings = plain_settings(repetition.request_for(model.info), capabilities)
    if capabilities.refiner and name and not record.refiner:
        settings["refiner_start"] = 1.0
    # LoRAs become tags. Embeddings are words of the prompt already.
    for file, scale in record.files.get("lora", ()):
        settings["prompt"] += f" <lora:{file_name(file)}:{scale}>"
    warnings = [_warning(d) for d in differences if d.reason in ("unsupported", "not installed")]
    renamed = {d.value for d in differences if d.reason == "renamed"}
    fingerprints = {a.name: a.fingerprint for a in list_add_ons() if a.name not in renamed}
    replaced = record.replaced_exports(fingerprints | {model.name: model.info.fingerprint})
    return {
        "model": model.name,
        "settings": settings,
        "pictures": {d.field: d.value for d in differences if d.reason == "not given"},
        "warnings": warnings + [{"message": text, "param": "model"} for text in replaced],
    }


def _warning(difference: Difference) -> dict[str, str | None]:
    field, value, reason, detail = difference
    if reason == "unsupported":
        needs = f" ({worded(detail, as_keyword)})" if detail else ""
        message = f"This setting can't be honoured: {field}: {str(value)[:60]}{needs}"
        return {"message": message, "param": option_name(field)}
    row = FILE_FIELDS.get(field)
    title, param = (row.file, field if row.add_on else "prompt") if row else (field, "model")
    message = f"It was made with the {title} {value[:80]!r}, which this server lacks."
    return {"message": message, "param": param}
