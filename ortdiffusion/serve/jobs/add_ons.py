"""The add-ons that a request may name: the bundled ones, and those in the models' folder."""

import dataclasses
from functools import partial
from typing import Any

from ortdiffusion import AddOnInfo, Request, list_add_ons
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.errors import InputError, suggestion
from ortdiffusion.files import map_files
from ortdiffusion.options import ADD_ON_FIELDS

KINDS = ADD_ON_FIELDS


def listing(family: str) -> list[dict[str, Any]]:
    """Describe those that are made for this family of models."""
    return [
        {"id": a.name, "object": "add_on", "kind": a.kind, "scale": a.scale, "modes": a.modes}
        for a in list_add_ons()
        if a.family in (None, family)
    ]


def check_is_no_path(field: str, name: object) -> None:
    """Raise for a path or a hub id, before `Request` would look up a ~user in it."""
    if isinstance(name, str) and (name.startswith("~") or "/" in name or "\\" in name):
        raise InputError(
            f"A request can't name a file or a download as {field}. Give one of the names that "
            "/v1/add-ons lists."
        )


def with_folders(request: Request) -> Request:
    """Return the request with a folder for each name, so that the pipeline looks for none."""
    named = {field: value for field in KINDS if (value := getattr(request, field)) is not None}
    if request.upscaler in RESIZERS:
        del named["upscaler"]
    known = list_add_ons() if named else []
    found = {n: map_files(value, partial(_folder, known, n)) for n, value in named.items()}
    return dataclasses.replace(request, **found)


def _folder(known: list[AddOnInfo], field: str, name: str) -> str:
    folders = {each.name: str(each.folder) for each in known if each.kind == KINDS[field]}
    if name in folders:
        return folders[name]
    choices = [*folders, *(RESIZERS if field == "upscaler" else ())]
    remedy = suggestion(name[:80], choices) if choices else "It has none, so leave that out."
    raise InputError(f"This server has no {field} named {name[:80]!r}. {remedy}")
