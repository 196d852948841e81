"""A model's files, in a folder or on the hub: finding them, and choosing the weights to fetch."""

import json
import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile, list_repo_tree

from ortdiffusion.errors import DownloadError, ModelError, first_line, suggestion
from ortdiffusion.export.sources.presets import PRESETS, Preset
from ortdiffusion.export.sources.terms import Terms, documents_among, read_terms
from ortdiffusion.hub import WEIGHT_SUFFIXES, HubPath, hub_errors, hub_path_at
from ortdiffusion.messages import option
from ortdiffusion.runtime.library import is_export

if TYPE_CHECKING:
    from ortdiffusion.export.sources.checkpoint import Checkpoint

log = logging.getLogger(__name__)

INDEX_FILE = "model_index.json"
CONFIG_FILE = "config.json"
NOTES_FILE = "model_notes.json"
_SMALL_FILE = re.compile(
    r"([^/]+/)?(model_index|model_notes|\w*config|vocab|merges|added_tokens|tokenizer"
    r"|special_tokens_map|chat_template)\.(json|txt|jinja)"
)
_FILES_SHOWN = 5
_SHARD = re.compile(r"-(\d+)-of-(\d+)(?=\.)")
# diffusers once put the variant after the shard's number, and before `index`.
_LIBRARY_NAME = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>\w+))?"
    r"\.(?P<format>safetensors|bin)"
)
# The names that `from_pretrained` looks for: in diffusers, and else in transformers.
_LOADED = {
    True: ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    False: ("model.safetensors", "pytorch_model.bin"),
}


class _WeightFiles(NamedTuple):
    names: list[str]
    loader_options: dict[str, Any] | None  # for `from_pretrained`, if it can take these files


@dataclass
class Source:
    """A model's folder or repository, whose weights may not be downloaded yet."""

    label: str  # a hub id or a folder's name, never a path
    folder: Path
    files: list[str]
    revision: str | None = None
    is_remote: bool = False
    prefer_half: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # of the files on the hub
    prefix: str = ""  # where `folder` is in its repository
    ignores_unexpected: bool = False
    single_file: Path | None = None  # has the weights, and the folder only the configs
    weights: "dict[str, Checkpoint]" = field(default_factory=dict)  # that file's, by subfolder
    base: "Source | None" = None  # has the networks that such a file lacks
    alterations: dict[str, list[str]] = field(default_factory=dict)  # by subfolder
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)  # what changes in its JSON files

    @classmethod
    def of_file(cls, file: "Checkpoint", config: dict[str, Any]) -> "Source":
        """Return the source of a file that holds one network, which has this config."""
        assert file.path is not None
        source = cls(file.label, file.path.parent, [], single_file=file.path, weights={"": file})
        source.edits[CONFIG_FILE] = config
        return source

    @property
    def preset(self) -> Preset | None:
        is_hub = self.revision is not None
        return next((p for p in PRESETS.values() if is_hub and p.repository == self.label), None)

    @cached_property
    def terms(self) -> Terms | None:
        """The licence. A file's `folder` has only configs, which come from another model."""
        if self.single_file:
            return read_terms(self.single_file)
        return read_terms(self.folder, self.label)

    def add_alteration(self, subfolder: str, alteration: str) -> None:
        """Record that a network or a config isn't used as it was published."""
        self.alterations.setdefault(subfolder, []).append(alteration)

    def read_json(self, name: str) -> dict[str, Any]:
        if name not in self.files and (name == NOTES_FILE or name in self.edits):
            return self.edits.get(name, {})
        try:
            content = json.loads((self.folder / name).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Can't read {name} of {self.label}: {first_line(error)}. "
                "Correct or restore that file."
            ) from error
        return content | self.edits.get(name, {})

    def fetch(self, names: list[str]) -> None:
        if self.is_remote:
            for name in names:
                _download(HubPath(self.label, self.revision), self.prefix + name)


@dataclass
class Component:
    """One network's folder inside a source."""

    source: Source
    subfolder: str = ""
    is_replaced: bool = False  # by a fine-tune, so that its own weights are never read
    remedy: str | None = None  # in place of the usual `config_remedy`

    def __post_init__(self) -> None:
        if self.source.base and self.subfolder not in self.source.weights:
            self.source = self.source.base

    @property
    def folder(self) -> Path:
        return self.source.folder / self.subfolder

    @property
    def label(self) -> str:
        return f"{self.source.label}/{self.subfolder}".removesuffix("/")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.source.read_json(self._path(CONFIG_FILE))

    @property
    def class_name(self) -> str:
        return str(self.config.get("_class_name") or (self.config.get("architectures") or ["?"])[0])

    @property
    def config_remedy(self) -> str:
        """The remedy for when the weights and the config disagree."""
        if self.remedy:
            return self.remedy
        if self.subfolder not in self.source.weights:
            return "Use the config.json that came with the weights."
        if not self.subfolder:  # an add-on or a VAE
            return "If it came with a config.json, put the two in a folder, and export that."
        return (
            f"Give {option('config')} the model that it was made from, as a hub id or a folder: "
            "one with blocks added or removed has configs of its own."
        )

    @property
    def is_for_library(self) -> bool:
        """Whether the files are named so that `from_pretrained` finds them."""
        is_held = self.subfolder in self.source.weights
        return not is_held and self._weights.loader_options is not None

    def weight_files(self) -> list[Path]:
        """Return the files of one variant, downloaded if need be."""
        paths = list(map(self._path, self._weights.names))
        self.source.fetch(paths)
        return [self.source.folder / path for path in paths]

    def pending_downloads(self) -> dict[Path, int]:
        """Return the weight files that aren't here yet, with their sizes."""
        if not self.source.is_remote or self.is_replaced:
            return {}
        names = map(self._path, self._weights.names)
        files = {self.source.folder / name: self.source.sizes[name] for name in names}
        return {path: size for path, size in files.items() if not path.exists()}

    def loader_options(self) -> dict[str, Any]:
        """Return the keywords that make `from_pretrained` take those same files."""
        return self._weights.loader_options or {}

    @cached_property
    def _weights(self) -> _WeightFiles:
        """One variant in one format, and of its shards those that the index lists."""
        paths = map(PurePosixPath, self.source.files)
        names = [path.name for path in paths if path.parent == PurePosixPath(self.subfolder)]
        is_diffusers = "_class_name" in self.config
        files = [
            name for name in names if name.lower().endswith(WEIGHT_SUFFIXES) and name[0] != "."
        ]
        wholes = sorted({_SHARD.sub("", name) for name in files})
        if len(wholes) > 1 and not any(map(_LIBRARY_NAME.fullmatch, wholes)):
            # An index may give its shards any names.
            wholes += [name for name in _LOADED[is_diffusers] if f"{name}.index.json" in names]
        whole = _preferred(self.label, wholes, self.source.prefer_half)
        shards = [name for name in files if name != whole and _SHARD.sub("", name) == whole]
        match = _LIBRARY_NAME.fullmatch(whole)
        options = None
        if match and f"{match['stem']}.{match['format']}" in _LOADED[is_diffusers]:
            options = {"variant": match["variant"], "use_safetensors": match["format"] != "bin"}
        index = next((name for name in _index_names(whole) if name in names), None)
        # Where there are both, transformers takes the one file, and diffusers the index.
        takes_index = index and is_diffusers
        if whole in files and not (takes_index and shards):
            return _WeightFiles([whole], None if takes_index else options)
        if index is None:
            return _WeightFiles(_complete_set(self.label, shards), None)
        self.source.fetch([self._path(index)])
        places = self.source.read_json(self._path(index)).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise ModelError(f"In {self.label}, {index} has no weight_map. Restore that file.")
        listed = sorted(set(map(str, places.values())))
        if absent := [name for name in listed if name not in names]:
            raise _missing_shard(self.label, absent[0])
        is_known = is_diffusers or index == _index_names(whole)[0]  # transformers has one form
        return _WeightFiles(listed, options if is_known else None)

    def _path(self, name: str) -> str:
        return PurePosixPath(self.subfolder, name).as_posix()


def open_source(name: str | os.PathLike[str], revision: str | None, offline: bool) -> Source:
    """Open a folder or repository. Weights are fetched later, once the model is known to suit."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (leaves an unknown ~user alone)
    if isinstance(name, str) and name in PRESETS:
        return _open_repository(HubPath(PRESETS[name].repository, revision), offline)
    if is_export(path):
        raise ModelError(f"{name} is already an export. Run it with `ortdiffusion generate -m`.")
    if os.path.isdir(path):  # noqa: PTH112 (False for impossible names too)
        _refuse_revision(revision, f"{name} is a folder")
        return open_folder(path)
    place = hub_path_at(name, revision)
    if os.path.exists(path) or (place and place.is_file):  # noqa: PTH110
        raise ModelError(f"{name} is a file. Give a diffusers folder, a hub id or a preset here.")
    if place:
        return _open_repository(place, offline)
    raise ModelError(
        f"{os.fspath(name)!r} is no preset, file, folder or hub id (owner/name). "
        f"{suggestion(name, PRESETS)}"
    )


def open_needed(name: str, offline: bool, need: str, remedy: str, field: str) -> Source:
    """Open a source that the user didn't name. An error says the `need`, and adds a `remedy`."""
    try:
        return open_source(name, None, offline)
    except (ModelError, DownloadError) as error:
        message = f"{need} {error.template} {remedy}"
        raise type(error)(message, field=error.field or field) from error


def open_folder(folder: Path, label: str | None = None, revision: str | None = None) -> Source:
    files = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    return Source(label or folder.resolve().name, folder.absolute(), names, revision)


def find_file(name: str | os.PathLike[str], revision: str | None, offline: bool) -> Path | None:
    """Return the file that `name` stands for, downloaded if need be, or None if it isn't one."""
    if name in PRESETS:
        return None
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113 (False for impossible names too)
        _refuse_revision(revision, f"{name} is a file")
        return path
    place = hub_path_at(name, revision)
    if not (place and place.is_file):
        return None
    if offline or constants.HF_HUB_OFFLINE:
        return _cached(place, [place.path])
    if place.path not in (files := _list_files(place)):
        raise ModelError(
            f"{place.repository} has no file {place.path}. "
            + (_name_a_file(place.repository, files) or "Check the name.")
        )
    log.info("Reading %s from the hub", place.path)
    if (root := _fetch_documents(place, files)) and (terms := read_terms(root / place.path)):
        terms.warn()
    return _download(place, place.path)


def not_a_model(label: str, files: Collection[str], parent: object) -> ModelError:
    """Return the error for a folder or repository, which the user named as `parent`."""
    remedy = _name_a_file(parent, files) or "Give a model in diffusers' folder layout."
    if inside := [name for name in files if name.endswith(f"/{INDEX_FILE}")]:
        remedy = f"Give the folder that has one: {inside[0].rpartition('/')[0]}."
    return ModelError(f"{label} has no {INDEX_FILE} or config.json. {remedy}")


def shards_beside(path: Path) -> list[Path]:
    """Return the whole set that a shard belongs to, or any other file alone."""
    if not (own := _SHARD.search(path.name)):
        return [path]
    start, end = re.escape(path.name[: own.start(1)]), re.escape(path.name[own.end(1) :])
    names = [n.name for n in path.parent.iterdir() if re.fullmatch(rf"{start}\d+{end}", n.name)]
    return [path.with_name(name) for name in _complete_set(f"The folder of {path.name}", names)]


def _refuse_revision(revision: str | None, reason: str) -> None:
    if revision:
        message = f"{option('revision')} is for hub models, and {reason}. Leave it out."
        raise ModelError(message, field="revision")


def _name_a_file(parent: object, files: Collection[str]) -> str:
    weights = [name for name in files if name.lower().endswith(WEIGHT_SUFFIXES)]
    shown = ", ".join(f"{parent}/{name}" for name in weights[:_FILES_SHOWN])
    return shown and f"Name one of its files, such as {shown}."


def _open_repository(place: HubPath, offline: bool) -> Source:
    repository, prefix = place.repository, place.path and f"{place.path}/"
    configs, depth = [prefix + INDEX_FILE, prefix + CONFIG_FILE], prefix.count("/")
    if offline or constants.HF_HUB_OFFLINE:
        cached = _cached(place, configs)
        return open_folder(cached.parent, repository, cached.parents[depth].name)
    files = _list_files(place)
    listed = {name: size for name, size in files.items() if name.startswith(prefix)}
    if (first := next((name for name in configs if name in listed), None)) is None:
        raise not_a_model(f"{repository}/{prefix}".rstrip("/"), listed, repository)
    log.info("Reading %s from the hub", repository)
    config = _download(place, first)
    sizes = {name.removeprefix(prefix): size for name, size in listed.items()}
    commit = config.parents[depth].name
    source = Source(repository, config.parent, sorted(sizes), commit, is_remote=True, sizes=sizes)
    source.prefix = prefix
    source.fetch([n for n in source.files if _SMALL_FILE.fullmatch(n) and n != config.name])
    _fetch_documents(place._replace(revision=commit), files)
    return source


def _fetch_documents(place: HubPath, files: Collection[str]) -> Path | None:
    """Download the licences and model cards. Return their snapshot's folder, if there are any."""
    root = None
    for name in documents_among(files, place.path):
        root = _download(place, name).parents[name.count("/")]
    return root


def _download(place: HubPath, name: str) -> Path:
    with hub_errors(place.repository):
        return Path(hf_hub_download(place.repository, name, revision=place.revision))


def _list_files(place: HubPath) -> dict[str, int]:
    """Return every file of the repository, with its size."""
    with hub_errors(place.repository):
        tree = list_repo_tree(place.repository, recursive=True, revision=place.revision)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _cached(place: HubPath, names: list[str]) -> Path:
    """Return the first of these files that an earlier export downloaded."""
    for name in names:
        cached = try_to_load_from_cache(place.repository, name, revision=place.revision)
        if isinstance(cached, str):
            return Path(cached)
    label = f"{place.repository}/{place.path}".rstrip("/")
    raise ModelError(f"{label} isn't in the download cache. Export it once while online.")


def _preferred(label: str, wholes: list[str], prefer_half: bool) -> str:
    matches = [match for name in wholes if (match := _LIBRARY_NAME.fullmatch(name))]
    variants = [None, "fp32", "fp16", "bf16"]
    if prefer_half:
        variants.insert(0, "fp16")
    if len(others := {match["variant"] for match in matches}) == 1:
        variants += others
    if usable := [match for match in matches if match["variant"] in variants]:
        return min(usable, key=lambda m: (variants.index(m["variant"]), m["format"] == "bin"))[0]
    if len(wholes) == 1:
        return wholes[0]
    if wholes:
        raise ModelError(
            f"{label} has several files of weights, and none under the usual name: "
            f"{', '.join(wholes)}. Export from a folder that has only the one you want."
        )
    raise ModelError(
        f"{label} has no weights (.safetensors, .bin or .gguf). Download the whole model, "
        f"and if the files are cached, leave out {option('offline')}."
    )


def _index_names(whole: str) -> list[str]:
    match = _LIBRARY_NAME.fullmatch(whole)
    if not match or not match["variant"]:
        return [f"{whole}.index.json"]
    start, variant = f"{match['stem']}.{match['format']}", match["variant"]
    return [f"{start}.index.{variant}.json", f"{start}.{variant}.index.json"]


def _complete_set(label: str, shards: list[str]) -> list[str]:
    numbers = [match for name in shards if (match := _SHARD.search(name))]
    if len(counts := {match[2] for match in numbers}) > 1:
        raise ModelError(
            f"{label} has {len(counts)} sets of shards, and no index to say which one counts. "
            "Restore its index.json, or move the older shards away."
        )
    for number in range(1, int(numbers[0][2]) + 1):
        if number not in (int(match[1]) for match in numbers):
            raise _missing_shard(label, f"number {number} of {int(numbers[0][2])}")
    return sorted(shards)


def _missing_shard(label: str, name: str) -> ModelError:
    return ModelError(
        f"{label} lacks the shard {name}. Download it into the same folder; if the files are "
        f"cached, leave out {option('offline')}."
    )
