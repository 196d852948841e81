"""The record of how an image was made, and its JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ortdiffusion.errors import InputError
from ortdiffusion.options import FIELDS, FILE_FIELDS
from ortdiffusion.request import Request, checked_field, plain_fields
from ortdiffusion.version import __version__

RECORD_FORMAT = 1


@dataclass(frozen=True)
class Record:
    request: Request
    # Names, never paths: a record may come from anyone.
    model: str | None = None
    refiner: str | None = None
    is_exact: bool = True  # False if it was read from another program's settings
    files: dict[str, Any] = field(default_factory=dict)  # the request's files by name, once read
    unhonoured: dict[str, str] = field(default_factory=dict)  # settings that can't be repeated
    program: str = "ortdiffusion"
    words: tuple[str, ...] = ()  # of the embeddings that took part, wherever they came from
    # What another program fed to FLUX's guidance input. Its request's guidance is the usual kind.
    embedded_guidance: float | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)  # of its models and add-ons, by name

    def to_json(self) -> str:
        names = {"model": self.model, "refiner": self.refiner, "fingerprints": self.fingerprints}
        head = {"ortdiffusion": __version__, "format_version": RECORD_FORMAT}
        request = plain_fields(self.request) | self.unhonoured
        words = {"embeddings": self.words} if self.words else {}
        return json.dumps({**head, **names, "request": request, **words})

    @classmethod
    def from_json(cls, text: str) -> "Record":
        try:
            content = json.loads(text)
            version, fields = int(content["format_version"]), dict(content["request"])
            words = tuple(map(str, content.get("embeddings", ())))
            fingerprints = {n: str(v) for n, v in content.get("fingerprints", {}).items()}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise InputError("Its record is damaged.") from None
        if version > RECORD_FORMAT:
            raise InputError(f"Its record has the newer format {version}. Upgrade ortdiffusion.")
        files = {
            name: checked_field(name, value) if row.is_list else str(value)
            for name, row in FILE_FIELDS.items()
            if (value := fields.pop(name, None))
        }
        known = FIELDS.keys() - {"count"}
        given: dict[str, Any] = {"prompt": None} | {n: fields[n] for n in known & fields.keys()}
        # A later version's field that is null asks for nothing.
        unknown = fields.keys() - {*known, "count"}
        others = {n: str(v) for n, v in fields.items() if n in unknown and v is not None}
        model, refiner = (content.get(key) and str(content[key]) for key in ("model", "refiner"))
        return cls(
            Request(**given),
            model=model or None,
            refiner=refiner or None,
            files=files,
            unhonoured=others,
            words=words,
            fingerprints=fingerprints,
        )

    def replaced_exports(self, fingerprints: Mapping[str, str]) -> list[str]:
        """Return a message for each of these exports that has only the name of a recorded one."""
        return [
            f"It was made with another export named {name[:80]!r}, so the image may differ."
            for name, fingerprint in fingerprints.items()
            if self.fingerprints.get(name, fingerprint) != fingerprint
        ]
