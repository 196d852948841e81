"""Finding exports, LoRAs and embeddings, and describing exports without loading them.

`locate` is for a caller who is trusted with a path or a hub id. A name from an image's record or
from an HTTP client may only match what is installed: `installed` and `find_installed` do that for
add-ons, and `adapter_files` for LoRAs and embeddings.
"""

import dataclasses
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.errors import DownloadError, InputError, ModelError, first_line, suggestion
from ortdiffusion.files import map_files
from ortdiffusion.hub import OnDownload, Snapshot, cache_folder, folder_of, hub_path_at
from ortdiffusion.manifest import (
    MANIFEST_FILE,
    VAE_ENCODER,
    VALIDATION_IMAGE,
    Manifest,
    is_licence_file,
)
from ortdiffusion.messages import Message, option
from ortdiffusion.options import ADD_ON_FIELDS, FIELDS
from ortdiffusion.request import File, Request
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.optimum import MARKS, NEEDED_FILE, read_optimum

log = logging.getLogger(__name__)

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parents[2] / "demo"
BUNDLED = {name: DEMO_FOLDER.with_name(name) for name in (DEMO, "demo-canny")}
_NOT_FINGERPRINTED = (VALIDATION_IMAGE, ".cuda.onnx")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path = dataclasses.field(repr=False)  # for a hub model: where its copy is or will be
    family: str
    # Its defaults.
    width: int
    height: int
    steps: int
    guidance: float
    fingerprint: str  # changes with its graphs, weights, tokenizers or defaults
    most_references: int  # how many reference images it takes
    has_alpha: bool  # whether its images are RGBA
    _manifest: Manifest = dataclasses.field(repr=False, compare=False)


@dataclass(frozen=True)
class AddOnInfo:
    name: str
    folder: Path = dataclasses.field(repr=False)
    kind: str  # "controlnet", "ip-adapter" or "upscaler"
    family: str | None  # of the models that it suits, or None if it suits all
    scale: float  # its default
    modes: tuple[str, ...]  # of a union ControlNet
    fingerprint: str  # changes with its graphs, weights or defaults


def locate(
    model: File,
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
    start: Path = Path(),
) -> Path:
    """Return the folder for a name, a path from `start`, or a hub id, which is downloaded."""
    found = _find(model, revision, on_download, cancel, start)
    return found if isinstance(found, Path) else _download(found)


def installed(field: str) -> dict[str, Path]:
    """Return by name the folders of the add-ons that this option takes."""
    return {info.name: info.folder for info in list_add_ons() if info.kind == ADD_ON_FIELDS[field]}


def find_installed(field: str, name: str) -> Path:
    """Return the folder of the add-on with exactly this name, which may come from anyone."""
    if name in (folders := installed(field)):
        return folders[name]
    choices = [*folders, *(RESIZERS if field == "upscaler" else ())]
    remedy = suggestion(name[:80], choices) if choices else f"Leave out {option(field)}."
    cause = f"There is no {ADD_ON_FIELDS[field]} named {name[:80]!r} here."
    raise InputError(f"{cause} {remedy}", field=field)


def with_folders(request: Request, find: Callable[[str, str], Path] = find_installed) -> Request:
    """Return the request with a folder for each add-on's name, so that a pipeline seeks none."""
    named = {n: names for n in ADD_ON_FIELDS if (names := getattr(request, n)) is not None}
    if request.upscaler in RESIZERS:
        del named["upscaler"]
    found = {field: map_files(names, partial(find, field)) for field, names in named.items()}
    return dataclasses.replace(request, **found) if found else request


def models_folder() -> Path:
    return Path(os.environ.get("ORTDIFFUSION_MODELS") or "models").expanduser()


def adapter_folders() -> dict[str, Path]:
    """Return the usual folders of LoRAs and embeddings, by their options."""
    return {name: models_folder() / row.folder for name, row in FIELDS.items() if row.folder}


def local_exports() -> list[Path]:
    # Hidden folders are exports still being built.
    return sorted(folder for folder in models_folder().glob("[!.]*") if _is_model(folder))


def named_exports() -> dict[str, Path]:
    """Return the exports that a name alone finds: the local ones, and the bundled ones."""
    bundled = {name: folder for name, folder in BUNDLED.items() if is_export(folder)}
    return {folder.name: folder for folder in local_exports()} | bundled


def newest_export(kind: str = "text-to-image") -> Path | None:
    """Return the newest whole export of this kind."""
    usable = []
    for folder in local_exports():
        try:
            if (manifest := checked_manifest(folder)).kind == kind:
                usable.append((manifest.created, folder))
        except ModelError as error:
            log.warning(Message(f"Passing over {folder.name}: {error.template}"))
    return max(usable)[1] if usable else None


def is_export(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113 (False for impossible names too)


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder) if is_export(folder) else read_optimum(folder)


def checked_manifest(folder: Path, hashes: bool = False) -> Manifest:
    """Return an export's manifest, and raise unless its files match that."""
    manifest = read_manifest(folder)
    manifest.check_files(folder, hashes=hashes)
    return manifest


def model_info(
    model: File,
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
) -> ModelInfo:
    """Describe a model. The arguments are those of `Pipeline`.

    Of an export on the hub only the manifest is fetched. A `Pipeline` downloads the rest.
    """
    found = _find(model, revision, on_download, cancel)
    if isinstance(found, Snapshot) and MANIFEST_FILE in found.files:
        try:
            return info_of(found.folder, _hub_manifest(found))
        except DownloadError as error:
            found = _earlier_copy(found.folder, error)
    folder = found if isinstance(found, Path) else _download(found)
    return info_of(folder, read_manifest(folder))


def add_on_info(
    add_on: File,
    *,
    revision: str | None = None,
    on_download: OnDownload | None = None,
    cancel: threading.Event | None = None,
) -> AddOnInfo:
    """Describe an add-on, which is named as a model is. One on the hub is downloaded."""
    folder = locate(add_on, revision=revision, on_download=on_download, cancel=cancel)
    return _add_on_info(folder, read_manifest(folder))


def list_add_ons() -> list[AddOnInfo]:
    """Describe the add-ons that are bundled or in the models' folder, and can be read."""
    found = []
    for folder in filter(is_export, named_exports().values()):
        with suppress(ModelError):
            found.append(_add_on_info(folder, Manifest.read(folder)))
    return found


def info_of(folder: Path, manifest: Manifest) -> ModelInfo:
    recipe = manifest.require_recipe(folder)
    defaults, training = recipe.defaults, recipe.training
    # Batches' file names hold the fingerprint. So that they resume, it leaves out licences, CUDA's
    # variants and the absent parts of a schedule, which the first exports lacked.
    content = _file_hashes(manifest)
    if training.dynamic_shift:
        *line, few_steps = dataclasses.astuple(training.dynamic_shift)
        content.append(repr((*line, *(few_steps or ()))))
    content += [repr(times) for times in (training.last_time, training.fixed_times) if times]
    numbers = (defaults.width, defaults.height, defaults.steps, defaults.guidance)
    schedule = (training.prediction, training.spacing, training.flow_shift, training.sigmas)
    return ModelInfo(
        name=folder.absolute().name,
        folder=folder.absolute(),
        family=str(manifest.family),
        width=defaults.width,
        height=defaults.height,
        steps=defaults.steps,
        guidance=defaults.guidance,
        fingerprint=_hash(sorted(content), numbers, defaults.sampler, defaults.schedule, schedule),
        most_references=usable_references(manifest),
        has_alpha=recipe.latents.has_alpha,
        _manifest=manifest,
    )


def usable_references(manifest: Manifest) -> int:
    """Return how many reference images a model takes. A pack may lack the encoder for them."""
    return manifest.most_references if VAE_ENCODER in manifest.parts else 0


def fingerprint_of(folder: Path, manifest: Manifest) -> str:
    """Return a model's or an add-on's fingerprint."""
    return (_add_on_info if manifest.add_on else info_of)(folder, manifest).fingerprint


def fingerprints_of(models: Iterable[Model]) -> dict[str, str]:
    """Return the fingerprints for a record, by name.

    A folder from optimum-onnx is left out, since its fingerprint changes when it is copied.
    """
    exports = (model for model in models if is_export(model.folder))
    return {model.folder.name: fingerprint_of(model.folder, model.manifest) for model in exports}


def _add_on_info(folder: Path, manifest: Manifest) -> AddOnInfo:
    folder = folder.absolute()
    if (add_on := manifest.add_on) is None:
        raise ModelError(
            f"{folder.name} is no ControlNet, IP-Adapter or upscaler. `ortdiffusion models` lists "
            "each export with its kind."
        )
    kind, family, scale, modes = add_on.kind, manifest.family, add_on.scale, tuple(add_on.modes)
    files = sorted(_file_hashes(manifest))
    fingerprint = _hash(files, (kind, family, scale, modes), add_on.skips_negative)
    return AddOnInfo(folder.name, folder, kind, family, scale, modes, fingerprint)


def _file_hashes(manifest: Manifest) -> list[str]:
    """Return the name and hash of each file that a fingerprint follows."""
    files = [(name, r) for name, r in manifest.files.items() if not is_licence_file(name)]
    return [f"{name} {r.sha256}" for name, r in files if not name.endswith(_NOT_FINGERPRINTED)]


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _find(
    model: File,
    revision: str | None,
    on_download: OnDownload | None,
    cancel: threading.Event | None,
    start: Path = Path(),
) -> Path | Snapshot:
    """Return a folder that has the model, or else the hub's list of its files."""
    name = os.fspath(model)
    if revision is not None and not (isinstance(revision, str) and revision):
        message = f"A revision must name a branch, tag or commit, not {revision!r}."
        raise InputError(message, field="revision")
    if folder := _local_folder(model, start):
        if revision:
            message = f"A revision is for hub models, and {name} is local. Leave it out."
            raise ModelError(message, field="revision")
        return folder
    place = hub_path_at(model, revision)
    if place is None:
        if Path(name).is_relative_to(cache_folder()):
            raise ModelError(f"{name} hasn't been downloaded. Name the model by its hub id.")
        raise ModelError(
            f"No model {name!r} in {models_folder()}. {suggestion(name, named_exports())} "
            "To add one, run `ortdiffusion export`."
        )
    try:
        snapshot = Snapshot.of(place, on_download, cancel)
    except DownloadError as error:
        return _earlier_copy(folder_of(place), error)
    if MANIFEST_FILE not in snapshot.files and not set(MARKS) <= set(snapshot.files):
        raise _not_an_export(name, snapshot)
    return snapshot.folder if snapshot.is_copied and _is_whole(snapshot.folder) else snapshot


def _local_folder(model: File, start: Path) -> Path | None:
    is_name = isinstance(model, str) and not model.startswith(("./", "../", f".{os.sep}"))
    if is_name and model in BUNDLED:
        return BUNDLED[model]
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (leaves an unknown ~user alone)
    candidates = [models_folder() / path, start / path, path] if is_name else [start / path]
    for folder in filter(_is_model, candidates):
        return folder
    for folder in filter(os.path.exists, candidates):
        raise ModelError(
            f"{folder} isn't an export: it has no {MANIFEST_FILE}. If it holds a model's weights, "
            f'run `ortdiffusion export "{folder}"` first.'
        )
    return None


def _is_model(folder: Path) -> bool:
    """Return True for an export of ours, or of optimum-onnx."""
    return is_export(folder) or all(os.path.isfile(folder / n) for n in MARKS)  # noqa: PTH113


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
        return Manifest.read(Path(scratch), label=snapshot.place.repository)


def _download(snapshot: Snapshot) -> Path:
    earlier = [MANIFEST_FILE]
    with suppress(ModelError):
        earlier += read_manifest(snapshot.folder).files
    try:
        if MANIFEST_FILE in snapshot.files:
            snapshot.copy(_files_to_download(snapshot), [MANIFEST_FILE], earlier)
        else:
            needed = filter(NEEDED_FILE.fullmatch, snapshot.files)
            snapshot.copy([name for name in needed if name not in MARKS], MARKS, earlier)
    except DownloadError as error:
        return _earlier_copy(snapshot.folder, error)
    return snapshot.folder


def _files_to_download(snapshot: Snapshot) -> list[str]:
    tops = {name.partition("/")[0] for name in snapshot.files}
    expected = _hub_manifest(snapshot).expected_files(tops.__contains__)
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
    cause = first_line(error.__cause__ or error)
    log.warning("Can't update from the hub: %s. Using the copy in %s", cause, folder)
    return folder


def _is_whole(folder: Path) -> bool:
    with suppress(ModelError):
        return bool(checked_manifest(folder))
    return False
