"""Finding ControlNets, IP-Adapters and upscalers, and describing them without loading them."""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.catalog import file_hashes, info_of, is_export, locate, named_exports
from ortdiffusion.runtime.download import OnDownload
from ortdiffusion.runtime.model.model import Model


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
