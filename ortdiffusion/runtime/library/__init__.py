"""Finding exports by name, folder or hub id, and describing them without loading them."""

import dataclasses
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ortdiffusion.errors import DownloadError, InputError, ModelError, suggestion
from ortdiffusion.hub import hub_path_at
from ortdiffusion.manifest import (
    MANIFEST_FILE,
    VAE_ENCODER,
    VALIDATION_IMAGE,
    Manifest,
    is_licence_file,
)
from ortdiffusion.runtime.library.download import OnDownload, Progress, Snapshot, folder_of
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.optimum import MARKS, NEEDED_FILE, read_optimum

log = logging.getLogger(__name__)


DEMO = "demo"
DEMO_FOLDER = Path(__file__).parents[2] / "demo"
BUNDLED = {name: DEMO_FOLDER.with_name(name) for name in (DEMO, "demo-canny")}
_NOT_FINGERPRINTED = (VALIDATION_IMAGE, ".cuda.onnx")


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path = dataclasses.field(repr=False)  # a hub model is downloaded when this is read
    family: str
    # Its defaults.
    width: int
    height: int
    steps: int
    guidance: float
    fingerprint: str  # changes with its graphs, weights, tokenizers or defaults
    most_references: int = 0  # how many reference images it takes
    has_alpha: bool = False  # whether its images are RGBA

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> Path:
            if name != "folder" or "_download" not in vars(self):
                raise AttributeError(f"'ModelInfo' object has no attribute {name!r}")
            vars(self)["folder"] = self._download().absolute()
            return self.folder


def model_info(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
) -> ModelInfo:
    """Describe a model. The arguments are those of `Pipeline`.

    Of an export on the hub only the manifest is fetched, until the result's `folder` is read.
    """
    found = _find(model, revision, Progress(on_download, cancel))
    if isinstance(found, Snapshot) and MANIFEST_FILE in found.files:
        try:
            return _hub_info(found)
        except DownloadError as error:
            found = _earlier_copy(found.folder, error)
    folder = found if isinstance(found, Path) else _download(found)
    return info_of(folder, read_manifest(folder))


def _hub_info(snapshot: Snapshot) -> ModelInfo:
    manifest = _hub_manifest(snapshot)
    info = info_of(snapshot.folder, manifest)
    # Programs open `folder` as a whole copy, so `ModelInfo.__getattr__` makes one on demand.
    del vars(info)["folder"]
    vars(info)["_download"] = partial(_download, snapshot, manifest)
    return info


def info_of(folder: Path, manifest: Manifest) -> ModelInfo:
    recipe = manifest.recipe_to_draw(folder)
    defaults = recipe.defaults
    # Batches' file names hold the fingerprint. So that they resume, it leaves out licences, CUDA's
    # variants and the absent parts of a schedule, which the first exports lacked.
    content = file_hashes(manifest)
    stated = (defaults.width, defaults.height, defaults.steps, defaults.guidance)
    training = recipe.training
    schedule = (training.prediction, training.spacing, training.flow_shift, training.sigmas)
    if training.dynamic_shift:
        *line, few_steps = dataclasses.astuple(training.dynamic_shift)
        content.append(repr((*line, *(few_steps or ()))))
    content += [repr(each) for each in (training.last_time, training.fixed_times) if each]
    facts = (sorted(content), stated, defaults.sampler, defaults.schedule, schedule)
    fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()
    known = (folder.absolute().name, folder.absolute(), str(manifest.family), *stated, fingerprint)
    return ModelInfo(*known, usable_references(manifest), recipe.latents.has_alpha)


def file_hashes(manifest: Manifest) -> list[str]:
    """Return the name and hash of each file that a fingerprint follows."""
    files = [(name, r) for name, r in manifest.files.items() if not is_licence_file(name)]
    return [f"{name} {r.sha256}" for name, r in files if not name.endswith(_NOT_FINGERPRINTED)]


def usable_references(manifest: Manifest) -> int:
    """Return how many reference images it takes. A pack may lack the encoder that reads them."""
    return manifest.most_references if VAE_ENCODER in manifest.parts else 0


def models_folder() -> Path:
    return Path(os.environ.get("ORTDIFFUSION_MODELS") or "models").expanduser()


def is_export(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113 (False for impossible names too)


def is_model(folder: Path) -> bool:
    """Tell whether it is an export of ours, or of optimum-onnx."""
    return is_export(folder) or all(os.path.isfile(folder / n) for n in MARKS)  # noqa: PTH113


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder) if is_export(folder) else read_optimum(folder)


def lora_folder() -> Path:
    return models_folder() / "loras"


def embedding_folder() -> Path:
    return models_folder() / "embeddings"


def local_exports() -> list[Path]:
    # Hidden folders are exports still being built.
    return sorted(folder for folder in models_folder().glob("[!.]*") if is_model(folder))


def named_exports() -> dict[str, Path]:
    """Return the exports that a name alone finds: the local ones, and the bundled ones."""
    bundled = {name: folder for name, folder in BUNDLED.items() if is_export(folder)}
    return {folder.name: folder for folder in local_exports()} | bundled


def newest_export(kind: str = "text-to-image") -> Path | None:
    """Return the newest export of this kind: by default, one that can draw from a prompt."""
    usable = []
    for folder in local_exports():
        try:
            manifest = read_manifest(folder)
            manifest.check_files(folder)
        except ModelError as error:
            log.warning("Passing over %s: %s", folder.name, error)
        else:
            if manifest.kind == kind:
                usable.append((manifest.created, folder))
    return max(usable)[1] if usable else None


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
) -> Path:
    """Return a model's folder, after downloading it if it is on the hub."""
    found = _find(model, revision, Progress(on_download, cancel))
    return found if isinstance(found, Path) else _download(found)


def _find(
    model: str | os.PathLike[str], revision: str | None, progress: Progress
) -> Path | Snapshot:
    """Return a folder that has the model, or else the hub's list of its files."""
    name = os.fspath(model)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision must name a branch, tag or commit, not {revision!r}.")
    if folder := _local_folder(model):
        if revision:
            raise ModelError(f"A revision is for hub models, and {name} is local. Leave it out.")
        return folder
    place = hub_path_at(model, revision)
    if place is None:
        raise ModelError(
            f"No model {name!r} in {models_folder()}. {suggestion(name, named_exports())} "
            "To add one, run `ortdiffusion export`."
        )
    try:
        snapshot = Snapshot.of(place, progress)
    except DownloadError as error:
        return _earlier_copy(folder_of(place), error)
    if MANIFEST_FILE not in snapshot.files and not set(MARKS) <= set(snapshot.files):
        raise _not_an_export(name, snapshot)
    return snapshot.folder if snapshot.is_copied and _is_whole(snapshot.folder) else snapshot


def _local_folder(model: str | os.PathLike[str]) -> Path | None:
    if isinstance(model, str) and model in BUNDLED:
        return BUNDLED[model]
    given = Path(os.path.expanduser(model))  # noqa: PTH111 (leaves an unknown ~user alone)
    candidates = [models_folder() / given, given] if isinstance(model, str) else [given]
    for folder in candidates:
        if is_model(folder):
            return folder
    for folder in filter(os.path.exists, candidates):
        raise ModelError(
            f"{folder} isn't an export: it has no {MANIFEST_FILE}. If it holds a model's weights, "
            f'run `ortdiffusion export "{folder}"` first.'
        )
    return None


def _not_an_export(name: str, snapshot: Snapshot) -> ModelError:
    remedy = f"Run `ortdiffusion export {name}` first."
    if inside := [file for file in snapshot.files if file.endswith(f"/{MANIFEST_FILE}")]:
        repository, revision, path = snapshot.place
        folder = PurePosixPath(path, inside[0]).parent
        remedy = f"Name a folder that is, such as {repository}/tree/{revision or 'main'}/{folder}."
    return ModelError(f"{name} isn't an ortdiffusion export. {remedy}")


def _hub_manifest(snapshot: Snapshot) -> Manifest:
    with tempfile.TemporaryDirectory() as scratch:
        snapshot.save(MANIFEST_FILE, Path(scratch, MANIFEST_FILE))
        try:
            return Manifest.read(Path(scratch))
        except ModelError as error:
            raise ModelError(str(error).replace(scratch, snapshot.place.repository)) from error


def _download(snapshot: Snapshot, manifest: Manifest | None = None) -> Path:
    earlier = [MANIFEST_FILE]
    with suppress(ModelError):
        earlier += read_manifest(snapshot.folder).files
    try:
        if MANIFEST_FILE in snapshot.files:
            names = _files_to_download(snapshot, manifest or _hub_manifest(snapshot))
            snapshot.copy(names, [MANIFEST_FILE], earlier)
        else:
            needed = filter(NEEDED_FILE.fullmatch, snapshot.files)
            snapshot.copy([name for name in needed if name not in MARKS], MARKS, earlier)
    except DownloadError as error:
        if manifest:  # the caller was told of this commit, so an earlier one won't do
            raise
        return _earlier_copy(snapshot.folder, error)
    return snapshot.folder


def _files_to_download(snapshot: Snapshot, manifest: Manifest) -> list[str]:
    tops = {name.partition("/")[0] for name in snapshot.files}
    expected = manifest.expected_files(tops.__contains__)
    for name, record in expected.items():
        file = snapshot.files.get(name)
        if not is_licence_file(name) and (file is None or file.size != record.size):
            fault = "lacks" if file is None else "has another export's"
            raise ModelError(
                f"{snapshot.place.repository} {fault} {name}, which its manifest lists. "
                "Its owner must upload the whole export again."
            )
    return [name for name in expected if name in snapshot.files]


def _earlier_copy(folder: Path, error: DownloadError) -> Path:
    if not _is_whole(folder):
        raise error
    log.warning("%s. Using the copy in %s", str(error).partition(". ")[0], folder)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        read_manifest(folder).check_files(folder)
    except ModelError:
        return False
    return True


@dataclass(frozen=True)
class AddOnInfo:
    name: str
    folder: Path = field(repr=False)
    kind: str  # "controlnet", "ip-adapter" or "upscaler"
    family: str | None  # of the models that it suits, or None if it suits all
    scale: float  # its default
    modes: tuple[str, ...]  # of a union ControlNet
    fingerprint: str  # changes with its graphs, weights or defaults


def add_on_info(
    add_on: str | os.PathLike[str],
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
) -> AddOnInfo:
    """Describe an add-on, which is named as a model is. One on the hub is downloaded."""
    folder = locate(add_on, revision=revision, on_download=on_download, cancel=cancel)
    return _info_of(folder, _manifest(folder))


def list_add_ons() -> list[AddOnInfo]:
    """Describe the add-ons that are bundled or in the models' folder, and can be read."""
    found = []
    for folder in named_exports().values():
        with suppress(ModelError):
            found.append(_info_of(folder, _manifest(folder)))
    return found


def fingerprint_of(folder: Path, manifest: Manifest) -> str:
    """Return a model's or an add-on's fingerprint."""
    return (_info_of if manifest.add_on else info_of)(folder, manifest).fingerprint


def fingerprints_of(models: Iterable[Model]) -> dict[str, str]:
    """Return the fingerprints for a record, by name.

    A folder from optimum-onnx is left out, since its fingerprint changes when it is copied.
    """
    exports = (each for each in models if is_export(each.folder))
    return {each.folder.name: fingerprint_of(each.folder, each.manifest) for each in exports}


def _manifest(folder: Path) -> Manifest | None:
    return Manifest.read(folder) if is_export(folder) else None


def _info_of(folder: Path, manifest: Manifest | None) -> AddOnInfo:
    folder = folder.absolute()
    if manifest is None or (add_on := manifest.add_on) is None:
        raise ModelError(
            f"{folder.name} is no ControlNet, IP-Adapter or upscaler. `ortdiffusion models` lists "
            "each export with its kind."
        )
    facts = (add_on.kind, manifest.family, add_on.scale, tuple(add_on.modes))
    content = (sorted(file_hashes(manifest)), facts, add_on.skips_negative)
    return AddOnInfo(
        folder.name, folder, *facts, hashlib.sha256(repr(content).encode()).hexdigest()
    )
