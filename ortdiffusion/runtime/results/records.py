"""How an image was made."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.choices import embedding_choices, lora_choices
from ortdiffusion.runtime.request.request import PICTURES, Request, plain_fields
from ortdiffusion.version import __version__

RECORD_FORMAT = 1


@dataclass(frozen=True)
class Record:
    request: Request
    # Names, never paths: a record may come from anyone.
    model: str | None = None
    refiner: str | None = None
    is_exact: bool = True  # False if it was read from the web UI's text
    pictures: dict[str, str] = field(default_factory=dict)  # the image's and the mask's file names
    unhonoured: dict[str, str] = field(default_factory=dict)
    loras: tuple[tuple[str, float], ...] = ()  # file names, with their scales
    embeddings: tuple[str, ...] = ()

    def to_json(self) -> str:
        names = {"model": self.model, "refiner": self.refiner}
        head = {"ortdiffusion": __version__, "format_version": RECORD_FORMAT}
        return json.dumps(
            {**head, **names, "request": plain_fields(self.request) | self.unhonoured}
        )

    @classmethod
    def from_json(cls, text: str) -> "Record":
        try:
            content = json.loads(text)
            version, fields = int(content["format_version"]), dict(content["request"])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise InputError("Its record is damaged.") from None
        if version > RECORD_FORMAT:
            raise InputError(f"Its record has the newer format {version}. Upgrade ortdiffusion.")
        pictures = {name: str(file) for name in PICTURES if (file := fields.pop(name, None))}
        loras = lora_choices(fields.pop("lora", None) or ())
        embeddings = embedding_choices(fields.pop("embedding", None) or ())
        known = {entry.name for entry in dataclasses.fields(Request)} - {"count"}
        given: dict[str, Any] = {"prompt": None} | {n: fields[n] for n in known & fields.keys()}
        others = {n: str(value) for n, value in fields.items() if n not in {*known, "count"}}
        model, refiner = (content.get(key) and str(content[key]) for key in ("model", "refiner"))
        request, names = Request(**given), (model or None, refiner or None)
        return cls(request, *names, True, pictures, others, loras, embeddings)
