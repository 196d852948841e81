"""Finding exports by name, folder or hub id, and describing them without loading them."""

import dataclasses
import hashlib
import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ortdiffusion.errors import DownloadError, ModelError, suggestion
from ortdiffusion.hub import hub_errors, is_hub_id
from ortdiffusion.manifest import MANIFEST_FILE, VALIDATION_IMAGE, Manifest
from ortdiffusion.runtime.families.optimum import MARKS, NEEDED_FILE, read_optimum

log = logging.getLogger(__name__)

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parents[1] / "demo"
_NOT_FINGERPRINTED = (VALIDATION_IMAGE, ".cuda.onnx")


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path
    family: str
    # Its defaults.
    width: int
    height: int
    steps: int
    guidance: float
    fingerprint: str  # changes with its graphs, weights, tokenizers or defaults


def model_info(model: str | os.PathLike[str]) -> ModelInfo:
    """Describe a model, which is named as for `Pipeline`."""
    folder = locate(model)
    return info_of(folder, read_manifest(folder))


def info_of(folder: Path, manifest: Manifest) -> ModelInfo:
    recipe = manifest.recipe_to_draw(folder)
    defaults, files = recipe.defaults, manifest.files.items()
    # Batches' file names hold the fingerprint. So that they resume, it leaves out CUDA's variants
    # and an absent dynamic shift, which the first exports lacked.
    content = [f"{name} {r.sha256}" for name, r in files if not name.endswith(_NOT_FINGERPRINTED)]
    stated = (defaults.width, defaults.height, defaults.steps, defaults.guidance)
    training = recipe.training
    schedule = (training.prediction, training.spacing, training.flow_shift, training.sigmas)
    if training.dynamic_shift:
        content.append(repr(dataclasses.astuple(training.dynamic_shift)))
    facts = (sorted(content), stated, defaults.sampler, defaults.schedule, schedule)
    fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()
    return ModelInfo(
        folder.absolute().name, folder.absolute(), str(manifest.family), *stated, fingerprint
    )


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


def local_exports() -> list[Path]:
    # Hidden folders are exports still being built.
    return sorted(folder for folder in models_folder().glob("[!.]*") if is_model(folder))


def newest_export() -> Path | None:
    """Return the newest export that can draw from a prompt."""
    usable = []
    for folder in local_exports():
        try:
            manifest = read_manifest(folder)
            manifest.check_files(folder)
        except ModelError as error:
            log.warning("Passing over %s: %s", folder.name, error)
        else:
            if manifest.kind == "text-to-image":
                usable.append((manifest.created, folder))
    return max(usable)[1] if usable else None


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    on_download: Callable[[int, int], object] | None = None,
    cancel: threading.Event | None = None,
) -> Path:
    name = os.fspath(model)
    if model == DEMO:
        return DEMO_FOLDER
    given = Path(os.path.expanduser(name))  # noqa: PTH111 (leaves an unknown ~user alone)
    candidates = [models_folder() / given, given] if isinstance(model, str) else [given]
    for folder in candidates:
        if is_model(folder):
            return folder
    for folder in filter(os.path.exists, candidates):
        raise ModelError(
            f"{folder} isn't an export: it has no {MANIFEST_FILE}. If it is a diffusers model, "
            f'run `ortdiffusion export "{folder}"` first.'
        )
    if isinstance(model, str) and is_hub_id(name):
        return _download(name)
    names = [*(folder.name for folder in local_exports()), DEMO]
    raise ModelError(
        f"No model {name!r} in {models_folder()}. {suggestion(name, names)} "
        "To add one, run `ortdiffusion export`."
    )


def _download(repository: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import constants

    # A plain folder: ONNX Runtime refuses weights reached through the hub cache's links.
    folder = Path(constants.HF_HOME, "ortdiffusion", *repository.split("/"))
    try:
        with hub_errors(repository):
            info = hub.model_info(repository)
            fetch = partial(hub.hf_hub_download, repository, revision=info.sha, local_dir=folder)
            files = [file.rfilename for file in info.siblings or ()]
            if MANIFEST_FILE in files:
                fetch(MANIFEST_FILE)
                files = list(Manifest.read(folder).files)
            elif set(MARKS) <= set(files):  # these come last, as they mark a whole copy
                files = sorted(filter(NEEDED_FILE.fullmatch, files), key=MARKS.__contains__)
            else:
                raise ModelError(
                    f"{repository} isn't an ortdiffusion export. "
                    f"Run `ortdiffusion export {repository}` first."
                )
            for name in files:
                fetch(name)
    except DownloadError:
        if not _is_whole(folder):
            raise
        log.warning("The hub can't be reached: using the copy in %s", folder)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        read_manifest(folder).check_files(folder)
    except ModelError:
        return False
    return True
