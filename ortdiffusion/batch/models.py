"""A batch's models and add-ons, and whether they are still those that generated its images.

Images' names hold `ModelInfo.fingerprint`, which must stay as it is so that older batches resume.
It leaves out some of the manifest, and trusts the manifest's hashes. So a batch's folder remembers
those details as it first saw them, and names hold them too once they differ.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortdiffusion import AddOnInfo, ModelInfo, OrtDiffusionError, add_on_info
from ortdiffusion.batch.jobs import digest, file_hash, stamp
from ortdiffusion.errors import DownloadError, InputError, ModelError
from ortdiffusion.files import written_whole
from ortdiffusion.manifest import MANIFEST_FILE

STATE_FILE = ".models.json"
_NOT_FOR_GENERATING = ("validation.png", "licences/")
_MODEL_KEYS = ("family", "static", "recipe", "add_on")
_PART_KEYS = ("cfg", "tokenization", "scaled_latents", "takes_prompt_length")
_OPTIMUM_GRAPHS = ("*/model.onnx*", "*/weights.pb")


class ModelState:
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
        if self._hash(folder / MANIFEST_FILE) is None:  # optimum-onnx's fingerprint has every file
            for path in (path for pattern in _OPTIMUM_GRAPHS for path in folder.glob(pattern)):
                self._hash(path)
            return None
        # As it is stored, so that a field which a later version adds changes nothing.
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        replaced = {
            name: actual
            for name, record in manifest.get("files", {}).items()
            if not name.startswith(_NOT_FOR_GENERATING)
            and (actual := self._hash(folder / name)) not in (None, record["sha256"])
        }
        parts = {name: _without_nulls(part, _PART_KEYS) for name, part in manifest["parts"].items()}
        return [_without_nulls(manifest, _MODEL_KEYS), parts, replaced]

    def _hash(self, path: Path) -> str | None:
        if stamp(str(path)) is None:  # if it is needed, the pipeline says so
            return None
        self._hashes[str(path)] = file_hash(str(path), self._known)
        return self._hashes[str(path)]


class AddOnFinder:
    """Finds each ControlNet, IP-Adapter and upscaler once, and adds it to the models' state."""

    def __init__(self, locate: Callable[..., Path], state: ModelState) -> None:
        self._locate, self._state = locate, state
        self._found: dict[tuple[str, Path], Path | OrtDiffusionError] = {}
        self.keys: dict[str, str] = {}  # what images' names hash of each, by its folder

    def folder(self, start: Path, field: str, name: str) -> Path:
        """Return the folder for an option's name, hub id, or path from `start`."""
        if (name, start) not in self._found:
            try:
                info = add_on_info(self._locate(name, start=start))
                self.keys[str(info.folder)] = self._state.key_of(info)
                self._found[name, start] = info.folder
            except (InputError, DownloadError) as error:
                self._found[name, start] = error
        if isinstance(found := self._found[name, start], OrtDiffusionError):
            raise InputError(found.template, field=field)
        return found


def _read_state(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    try:
        state = json.loads(path.read_bytes())
        return dict(state["first_seen"]), dict(state["hashes"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}, {}


def _without_nulls(value: Any, keys: Iterable[str] | None = None) -> Any:
    """Return JSON without its nulls, which mean the same as absent keys."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(value[key]) for key in keys or value if value.get(key) is not None}
