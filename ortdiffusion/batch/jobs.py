"""Planning rows as jobs. An image's name hashes all that decides it, so a batch can resume."""

import hashlib
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from ortdiffusion import AddOnInfo, ModelInfo, OrtDiffusionError, Request, add_on_info
from ortdiffusion.aliases import ANY_SEED
from ortdiffusion.batch.rows import Row, in_columns
from ortdiffusion.errors import DownloadError, InputError, ModelError
from ortdiffusion.files import (
    adapter_file,
    companions,
    map_files,
    slug,
    stamp,
    without_folders,
    written_whole,
)
from ortdiffusion.manifest import MANIFEST_FILE, FileRecord
from ortdiffusion.messages import option, warn
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS, FILE_FIELDS, NONE
from ortdiffusion.request import DEFAULTS
from ortdiffusion.runtime.library import find_installed, with_folders
from ortdiffusion.runtime.library.adapter_files import files_in_prompts

IMAGE_NAME = re.compile(r"[a-z0-9_-]+-[0-9a-f]{16}(-[0-9]+)?\.(png|flagged)")

STATE_FILE = ".models.json"
_NOT_FOR_GENERATING = ("validation.png", "licences/")
_MODEL_KEYS = ("family", "static", "recipe", "add_on")
_PART_KEYS = ("cfg", "tokenization", "scaled_latents", "takes_prompt_length")
_OPTIMUM_GRAPHS = ("*/model.onnx*", "*/weights.pb")


@dataclass(slots=True)
class RowJob:
    line: int
    options: dict[str, Any]
    columns: dict[str, Any]
    stem: str = ""
    error: str | None = None
    refused: dict[str, Any] | None = None  # the options that it had, if they can't be used

    @property
    def images(self) -> list[str]:
        return image_names(self.stem, self.options.get("count", 1)) if self.stem else []

    @property
    def files(self) -> list[str]:
        """The names that the row may have in the folder of images."""
        return [*self.images, *map(flag_name, self.images)]

    @property
    def inputs(self) -> list[str]:
        """The images, adapters and add-ons that the options name."""
        found: list[object] = []
        with_files(self.refused or self.options, found.append)
        return [str(file) for file in found if isinstance(file, str | os.PathLike)]

    def stored_error(self, base: Path) -> str | None:
        """Return the error without absolute paths. `base` is the prompt file's folder."""
        if self.error is None or not (self.stem or self.refused):  # it quotes only the row's cells
            return self.error
        options = self.refused or self.options
        texts = [str(value) for name, value in options.items() if name not in FILE_FIELDS]
        names = {path: name for file in self.inputs for path, name in _short_names(file, base)}
        return without_folders(self.error, texts, names)


@dataclass
class ImageNamer:
    """Names a row's images by a hash of its options, the models and what its files now hold."""

    models: list[str]
    lora_folder: Path | None = None
    embedding_folder: Path | None = None
    add_ons: Mapping[str, str] = field(default_factory=dict)  # what stands for each, by its folder
    _hashes: dict[str, str] = field(default_factory=dict, init=False)

    def stem_and_files(self, request: Request, options: dict[str, Any]) -> tuple[str, list[str]]:
        """Return the start of the images' names, and the files that went into it.

        `options` are the request's, as its job states them.
        """
        files: list[str] = []

        def hashed(path: str | Path) -> str:
            files.append(str(adapter_file(path) if os.path.isdir(path) else path))  # noqa: PTH112
            return file_hash(files[-1], self._hashes)

        loras, named = files_in_prompts(request, self.lora_folder, self.embedding_folder)
        words = [Path(path).stem for path in options.get("embedding", ())]  # its name is its word
        contents = with_files(options, hashed, lambda name: self.add_ons.get(name, name))
        inputs: list[Any] = [contents, list(map(hashed, loras)), words]
        given = set(map(os.path.realpath, options.get("embedding", ())))
        embeddings = [p for p in named if p not in loras and os.path.realpath(p) not in given]
        # Only rows that have these hash them, so that the others keep the names they always had.
        adapters = [*(path for path, _ in options.get("lora", ())), *loras]
        more = [(n, hashed(file)) for n, path in enumerate(adapters) for file in companions(path)]
        if more or embeddings:
            inputs += [more, [(path.stem, hashed(path)) for path in embeddings]]
        letters = unicodedata.normalize("NFKD", options["prompt"][:200]).encode("ascii", "ignore")
        return f"{slug(letters.decode())}-{digest([self.models, inputs]).hex()}", files


class ModelState:
    """A batch's model, refiner and add-ons, as they were when it was planned.

    Images' names hold `ModelInfo.fingerprint`, which must stay as it is so that older batches
    resume. It leaves out some of the manifest, and trusts the manifest's hashes. So a batch's
    folder remembers those details as it first saw them, and names hold them too once they differ.
    """

    def __init__(self, infos: Iterable[ModelInfo], folder: Path) -> None:
        self._path = folder / STATE_FILE
        self._first: dict[str, str] = {}  # the details' digest, by fingerprint
        self._known: dict[str, str] = {}  # the files' hashes, by stamp
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())
            self._first, self._known = dict(stored["first_seen"]), dict(stored["hashes"])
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
        if not os.path.isfile(path):  # noqa: PTH113 (if it is needed, the pipeline says so)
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


def plan_jobs(
    rows: Iterable[Row],
    defaults: Mapping[str, Any],
    namer: ImageNamer,
    find_add_on: Callable[[str, str], Path] = find_installed,
) -> Iterator[RowJob]:
    """Yield each row's job. `find_add_on` takes an option and a name, and returns a folder."""
    repeats: Counter[bytes] = Counter()
    unused = {name for name, value in defaults.items() if FIELDS[name].needs and value is not None}
    for row in rows:
        # By its prompt alone, so that a row keeps its seed when it moves or its settings change.
        prompt = digest(row.options.get("prompt"))
        seed = int.from_bytes(digest([prompt.hex(), repeats[prompt]])[:4], "big")
        repeats[prompt] += 1
        job = RowJob(row.line, row.options, row.columns, error=row.error)
        try:
            if job.error is None:
                fields = _with_defaults(row.options, defaults)
                unused -= fields.keys()
                if fields.get("seed") in (None, ANY_SEED):
                    fields["seed"] = seed
                request = with_folders(Request(**fields), find_add_on)
                job.options = _set_options(request)
                job.stem, _ = namer.stem_and_files(request, job.options)
        except InputError as error:
            job.refused = {**defaults, **row.options}
            job.options = {"prompt": str(row.options["prompt"])[:1000]}
            job.error = in_columns(error)
        yield job
    for name in sorted(unused):
        needed = ", and ".join(" or ".join(need.options) for need in FIELDS[name].needs)
        warn(f"{option(name)} has no effect, since no row sets {needed}.", name)


def digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8]


def file_hash(path: str, known: dict[str, str]) -> str:
    """Return the file's SHA-256. `known` has earlier ones by their stamps, and gains this one."""
    key = stamp(path)
    if key is None or not os.path.isfile(path):  # noqa: PTH113 (it is called for each row)
        several = " Put | between several files." if re.search(r"\.\w{2,11}[,; ]", path) else ""
        raise InputError(
            f"There is no file {path}. Paths start from the prompt file's folder.{several}"
        )
    if key not in known:
        try:
            known[key] = FileRecord.of(Path(path)).sha256
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror}. Check it.") from error
    return known[key]


def flag_name(image: str) -> str:
    """Return the name of the empty file that stands in a flagged image's place."""
    return f"{image.removesuffix('.png')}.flagged"


def image_seeds(options: Mapping[str, Any]) -> list[int]:
    return [(options["seed"] + offset) % 2**64 for offset in range(options.get("count", 1))]


def image_names(stem: str, count: int) -> list[str]:
    return [f"{stem}{f'-{number}' * (number > 1)}.png" for number in range(1, count + 1)]


def with_files(
    options: Mapping[str, Any],
    change: Callable[[str], Any],
    change_add_on: Callable[[str], Any] | None = None,
) -> dict[str, Any]:
    """Apply `change` to each file, and to each add-on's folder unless that has its own."""
    changes = dict.fromkeys(FILE_FIELDS, change)
    changes |= dict.fromkeys(ADD_ON_FIELDS, change_add_on or change)
    return {n: map_files(v, changes[n]) if n in changes else v for n, v in options.items()}


def _short_names(file: str, base: Path) -> list[tuple[str, str]]:
    """Return the ways to spell a row's file, each with its path from `base` or else its name."""
    file = re.sub(r":[^\\/]*$", "", file)  # a scale
    typed = file.removeprefix(f"{base}{os.sep}")
    path = PureWindowsPath(typed)  # which takes both kinds of slash
    name = path.name if path.anchor or ":" in typed else typed
    return [(spelling, name) for spelling in (file, os.path.normpath(file)) if name]


def _with_defaults(options: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's fields. A default counts only if the row has the options that it needs."""
    fields = {**defaults, **options}
    for name in list(fields):
        is_idle = not all(any(map(fields.get, need.options)) for need in FIELDS[name].needs)
        if is_idle and options.get(name) in (None, [NONE]):
            del fields[name]
    return fields


def _set_options(request: Request) -> dict[str, Any]:
    """Return the fields that aren't at their default, so that a new field changes no name."""
    fields = {name: v for name, v in vars(request).items() if v != DEFAULTS[name]}
    return with_files(fields, _absolute, str)


def _absolute(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError("In a batch, images must be files. Save them, and give their paths.")
    return str(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _without_nulls(value: Any, keys: Iterable[str] | None = None) -> Any:
    """Return JSON without its nulls, which mean the same as absent keys."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(value[key]) for key in keys or value if value.get(key) is not None}
