"""The add-ons that a request may name: the bundled ones, and those in the models' folder."""

from typing import Any

from ortdiffusion import list_add_ons
from ortdiffusion.errors import InputError


def listing(family: str) -> list[dict[str, Any]]:
    """Describe the add-ons that are made for this family of models."""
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
            "/v1/add-ons lists.",
            field=field,
        )
