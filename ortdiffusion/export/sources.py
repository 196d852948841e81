"""Where a model's files come from: a folder, or the hub, a few files at a time."""

import json
import logging
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ortdiffusion.errors import ModelError, first_line, suggestion
from ortdiffusion.export.presets import PRESETS, Preset
from ortdiffusion.hub import hub_errors, is_hub_id
from ortdiffusion.runtime.catalog import is_export

if TYPE_CHECKING:
    from ortdiffusion.export.single_file import SingleFile

log = logging.getLogger(__name__)

INDEX_FILE = "model_index.json"
NOTES_FILE = "model_notes.json"
_SMALL_FILE = re.compile(
    r"((text_encoder|tokenizer)(_2)?/|unet/|transformer/|vae/|scheduler/)?"
    r"(model_index|model_notes|config|scheduler_config|vocab|merges|added_tokens|tokenizer"
    r"|tokenizer_config|special_tokens_map|chat_template)\.(json|txt|jinja)"
)
_WEIGHT_FILE = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>fp16|bf16))?(-\d+-of-\d+)?"
    r"\.(?P<format>safetensors|bin)"
)


@dataclass
class Source:
    label: str  # a hub id or a folder's name, never a path
    folder: Path
    files: list[str]
    revision: str | None = None
    is_remote: bool = False
    prefer_half: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # of the files on the hub
    single_file: "SingleFile | None" = None  # has the weights, and the folder only the configs
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)  # laid over its JSON files

    @property
    def preset(self) -> Preset | None:
        is_hub = self.revision is not None
        return next((p for p in PRESETS.values() if is_hub and p.repository == self.label), None)

    def read_json(self, name: str) -> dict[str, Any]:
        if name == NOTES_FILE and name not in self.files:
            return self.edits.get(name, {})
        try:
            content = json.loads((self.folder / name).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Can't read {name} of {self.label}: {first_line(error)}. Restore that file."
            ) from error
        return content | self.edits.get(name, {})

    def fetch(self, names: list[str]) -> None:
        if self.is_remote:
            from huggingface_hub import hf_hub_download

            with hub_errors(self.label):
                for name in names:
                    hf_hub_download(self.label, name, revision=self.revision)


@dataclass
class Component:
    """One network's folder inside a source."""

    source: Source
    subfolder: str = ""

    @property
    def folder(self) -> Path:
        return self.source.folder / self.subfolder

    @property
    def label(self) -> str:
        return self._path(self.subfolder, self.source.label)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.source.read_json(self._path("config.json", self.subfolder))

    @property
    def class_name(self) -> str:
        return str(self.config.get("_class_name") or (self.config.get("architectures") or ["?"])[0])

    def weight_files(self) -> list[Path]:
        """The files of one variant, downloaded if need be."""
        variant, extension, names = self._weights
        indexes = (f".{extension}.index{f'.{variant}' if variant else ''}.json",)
        index = [self._path(name, self.subfolder) for name in self._names if name.endswith(indexes)]
        paths = [self._path(name, self.subfolder) for name in names]
        self.source.fetch([*index, *paths])
        return [self.source.folder / path for path in paths]

    def pending_downloads(self) -> dict[Path, int]:
        """The weight files that aren't here yet, with their sizes."""
        if not self.source.is_remote:
            return {}
        names = (self._path(name, self.subfolder) for name in self._weights[2])
        files = {self.source.folder / name: self.source.sizes[name] for name in names}
        return {path: size for path, size in files.items() if not path.exists()}

    def loader_options(self) -> dict[str, Any]:
        """Makes `from_pretrained` take those same files."""
        variant, extension, _ = self._weights
        return {"variant": variant, "use_safetensors": extension == "safetensors"}

    @property
    def _names(self) -> list[str]:
        paths = map(PurePosixPath, self.source.files)
        return [path.name for path in paths if path.parent == PurePosixPath(self.subfolder)]

    @cached_property
    def _weights(self) -> tuple[str | None, str, list[str]]:
        matches = [match for name in self._names if (match := _WEIGHT_FILE.fullmatch(name))]
        variants = ("fp16", None, "bf16") if self.source.prefer_half else (None, "fp16", "bf16")
        for variant in variants:
            for extension in ("safetensors", "bin"):
                names = [
                    m[0] for m in matches if (m["variant"], m["format"]) == (variant, extension)
                ]
                if names:
                    return variant, extension, [name for name in names if "-of-" in name] or names
        raise ModelError(
            f"{self.label} has no weights (.safetensors or .bin). Download the whole model, "
            "and if the files are cached, leave out --offline."
        )

    @staticmethod
    def _path(name: str, parent: str) -> str:
        return "/".join(filter(None, (parent, name)))


def open_source(name: str | os.PathLike[str], revision: str | None, offline: bool) -> Source:
    """Fetches only configs and tokenizers, so that a wrong model is refused before its weights."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (leaves an unknown ~user alone)
    if isinstance(name, str) and name in PRESETS:
        return _open_repository(PRESETS[name].repository, revision, offline)
    if is_export(path):
        raise ModelError(f"{name} is already an export. Run it with `ortdiffusion generate -m`.")
    if os.path.isdir(path):  # noqa: PTH112 (False for impossible names too)
        if revision:
            raise ModelError(f"--revision is for hub models, and {name} is a folder. Leave it out.")
        return open_folder(path)
    if os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{name} is a file. Give a diffusers folder, a hub id or a preset here.")
    if isinstance(name, str) and is_hub_id(name):
        return _open_repository(name, revision, offline)
    raise ModelError(
        f"{os.fspath(name)!r} is no preset, file, folder or hub id (owner/name). "
        f"{suggestion(name, PRESETS)}"
    )


def open_folder(folder: Path, label: str | None = None, revision: str | None = None) -> Source:
    files = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    return Source(label or folder.resolve().name, folder.absolute(), names, revision)


def _open_repository(repository: str, revision: str | None, offline: bool) -> Source:
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.hf_api import RepoFile

    if offline or constants.HF_HUB_OFFLINE:
        for name in (INDEX_FILE, "config.json"):
            cached = hub.try_to_load_from_cache(repository, name, revision=revision)
            if isinstance(cached, str):
                return open_folder(Path(cached).parent, repository, Path(cached).parent.name)
        raise ModelError(f"{repository} isn't in the download cache. Export it once while online.")
    with hub_errors(repository):
        tree = hub.list_repo_tree(repository, recursive=True, revision=revision)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        files = sorted(sizes)
        first = next((name for name in (INDEX_FILE, "config.json") if name in files), None)
        if first is None:
            raise not_a_model(repository)
        log.info("Reading %s from the hub", repository)
        folder = Path(hub.hf_hub_download(repository, first, revision=revision)).parent
    source = Source(repository, folder, files, revision=folder.name, is_remote=True, sizes=sizes)
    source.fetch([name for name in files if _SMALL_FILE.fullmatch(name) and name != first])
    return source


def not_a_model(label: str) -> ModelError:
    return ModelError(
        f"{label} has no {INDEX_FILE} or config.json. Give a model in diffusers' folder layout."
    )
