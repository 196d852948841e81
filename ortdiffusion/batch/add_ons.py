"""Finding a batch's ControlNets, IP-Adapters and upscalers, each of them once."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ortdiffusion import AddOnInfo, Request, list_add_ons
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.batch.cells import ADD_ON_FIELDS
from ortdiffusion.batch.models import Models
from ortdiffusion.errors import DownloadError, InputError
from ortdiffusion.files import map_files


class AddOnFinder:
    def __init__(self, describe: Callable[[str], AddOnInfo], models: Models) -> None:
        self._describe, self._models = describe, models
        self._found: dict[tuple[str, Path], Path | str] = {}  # a folder, or why there is none
        self.keys: dict[str, str] = {}  # what images' names hash of each, by its folder

    def with_folders(self, options: Mapping[str, Any], start: Path) -> dict[str, Any]:
        """Return the options with each add-on's folder. A path starts from `start`."""
        if not (named := {name: options[name] for name in ADD_ON_FIELDS if name in options}):
            return dict(options)
        request, find = Request("", **named), partial(self._folder, start)  # parts names and scales
        found = {name: map_files(getattr(request, name), find) for name in named}
        return {**options, **found}

    def _folder(self, start: Path, name: str) -> str:
        if name in RESIZERS:
            return name
        if (name, start) not in self._found:
            try:
                info = self._describe(_place(name, start))
                self.keys[str(info.folder)] = self._models.key_of(info)
                self._found[name, start] = info.folder
            except (InputError, DownloadError) as error:
                self._found[name, start] = str(error)
        if isinstance(found := self._found[name, start], str):
            raise InputError(found)
        return str(found)


def _place(name: str, start: Path) -> str:
    """Return a name that the models' folder or the hub may have, or else the path."""
    path = os.path.abspath(start / name)  # noqa: PTH100 (resolving would lose a link's name)
    is_path = name.startswith(".") or os.path.exists(path)  # noqa: PTH110 (takes any name)
    return path if is_path and all(name != each.name for each in list_add_ons()) else name
