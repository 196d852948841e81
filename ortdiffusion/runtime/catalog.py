"""Finding exports by name, folder or hub id."""

import logging
import os
from pathlib import Path

from ortdiffusion.errors import DownloadError, ModelError, suggestion
from ortdiffusion.hub import hub_errors, is_hub_id
from ortdiffusion.manifest import MANIFEST_FILE, Manifest

log = logging.getLogger(__name__)

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parent.parent / "demo"


def models_folder() -> Path:
    return Path(os.environ.get("ORTDIFFUSION_MODELS") or "models").expanduser()


def is_export(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113 (False for impossible names too)


def local_exports() -> list[Path]:
    # Hidden folders are exports still being built.
    return sorted(folder for folder in models_folder().glob("[!.]*") if is_export(folder))


def newest_export() -> Path | None:
    """The newest export that can draw from a prompt."""
    usable = []
    for folder in local_exports():
        try:
            manifest = Manifest.read(folder)
            manifest.check_files(folder)
        except ModelError as error:
            log.warning("Passing over %s: %s", folder.name, error)
        else:
            if manifest.kind == "text-to-image":
                usable.append((manifest.created, folder))
    return max(usable)[1] if usable else None


def locate(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    if model == DEMO:
        return DEMO_FOLDER
    given = Path(os.path.expanduser(name))  # noqa: PTH111 (leaves an unknown ~user alone)
    candidates = [models_folder() / given, given] if isinstance(model, str) else [given]
    for folder in candidates:
        if is_export(folder):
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
            if MANIFEST_FILE not in (file.rfilename for file in info.siblings or ()):
                raise ModelError(
                    f"{repository} isn't an ortdiffusion export. "
                    f"Run `ortdiffusion export {repository}` first."
                )
            hub.hf_hub_download(repository, MANIFEST_FILE, revision=info.sha, local_dir=folder)
            for name in Manifest.read(folder).files:
                hub.hf_hub_download(repository, name, revision=info.sha, local_dir=folder)
    except DownloadError:
        if not is_export(folder):
            raise
        log.warning("The hub can't be reached: using the copy in %s", folder)
    return folder
