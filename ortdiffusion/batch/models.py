"""A batch's models and add-ons, and whether they are still those that drew its images.

Images' names hold `ModelInfo.fingerprint`, which must stay as it is so that older batches resume.
It leaves out some of the manifest, and trusts the manifest's hashes. So a batch's folder remembers
those details as it first saw them, and names hold them too once they differ.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ortdiffusion import AddOnInfo, ModelInfo, Request, list_add_ons
from ortdiffusion.aliases import RESIZERS
from ortdiffusion.batch.jobs import digest, file_hash, stamp
from ortdiffusion.errors import DownloadError, InputError, ModelError
from ortdiffusion.files import map_files, written_whole
from ortdiffusion.options import ADD_ON_FIELDS

STATE_FILE = ".models.json"
_MANIFEST = "ortdiffusion.json"
_NOT_FOR_DRAWING = ("validation.png", "licences/")
_MODEL_KEYS = ("family", "static", "recipe", "add_on")
_PART_KEYS = ("cfg", "tokenization", "scaled_latents", "takes_prompt_length")
_OPTIMUM_GRAPHS = ("*/model.onnx*", "*/weights.pb")


class Models:
    """A batch's model, refiner and add-ons, as they were when it was planned."""

    def __init__(self, infos: Iterable[ModelInfo], folder: Path) -> None:
        self._path = folder / STATE_FILE
        self._first, self._known = _read_state(self._path)
        self._hashes: dict[str, str] = {}  # by path
        self.keys = [self.key_of(info) for info in infos]  # what images' names hash

    def save(self) -> None:
        """Remember the details, and the hashes, which are slow to work out for large weights."""
        hashes = {key: self._known[key] for key in map(stamp, self._hashes) if key in self._known}
        with written_whole(self._path) as file:
            file.write(json.dumps({"first_seen": self._first, "hashes": hashes}).encode())

    def check_unchanged(self) -> None:
        for path, planned in self._hashes.items():
            with suppress(InputError):
                if file_hash(path, self._known) == planned:
                    continue
            raise ModelError(f"{path} has changed since the batch began. Run the command again.")

    def key_of(self, info: ModelInfo | AddOnInfo) -> str:
        details = digest(self._details(info.folder)).hex()
        is_as_first_seen = self._first.setdefault(info.fingerprint, details) == details
        return info.fingerprint if is_as_first_seen else f"{info.fingerprint} {details}"

    def _details(self, folder: Path) -> Any:
        if self._hash(folder / _MANIFEST) is None:  # optimum-onnx's fingerprint has every file
            for path in (path for pattern in _OPTIMUM_GRAPHS for path in folder.glob(pattern)):
                self._hash(path)
            return None
        # As it is stored, so that a field which a later version adds changes nothing.
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        replaced = {
            name: actual
            for name, record in manifest.get("files", {}).items()
            if not name.startswith(_NOT_FOR_DRAWING)
            and (actual := self._hash(folder / name)) not in (None, record["sha256"])
        }
        parts = {name: _stated(part, _PART_KEYS) for name, part in manifest["parts"].items()}
        return [_stated(manifest, _MODEL_KEYS), parts, replaced]

    def _hash(self, path: Path) -> str | None:
        if stamp(str(path)) is None:  # if it is needed, the pipeline says so
            return None
        self._hashes[str(path)] = file_hash(str(path), self._known)
        return self._hashes[str(path)]


class AddOnFinder:
    """Finds each ControlNet, IP-Adapter and upscaler once, and adds it to the models."""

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


def _read_state(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    try:
        state = json.loads(path.read_bytes())
        return dict(state["first_seen"]), dict(state["hashes"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}, {}


def _stated(value: Any, keys: Iterable[str] | None = None) -> Any:
    """Return JSON without its nulls, which mean the same as absent keys."""
    if not isinstance(value, dict):
        return value
    return {key: _stated(value[key]) for key in keys or value if value.get(key) is not None}
