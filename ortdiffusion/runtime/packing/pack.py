"""Writing the smallest folder that runs an export on one provider."""

import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.files import check_writable, folder_written_whole, writing_to
from ortdiffusion.manifest import (
    GRAPH_FILE,
    GUIDED_GRAPH_FILE,
    LICENCES_FOLDER,
    LORA_VARIANT,
    VAE_ENCODER,
    VALIDATION_IMAGE,
    Manifest,
)
from ortdiffusion.runtime.catalog import is_export, locate
from ortdiffusion.runtime.model.graph_choice import file_to_open, runs_in_stages
from ortdiffusion.runtime.packing.card import CARD_FILE, model_card
from ortdiffusion.runtime.providers.selection import choose_provider, find_provider, name_of
from ortdiffusion.runtime.providers.table import PROVIDERS, Provider, providers_for

log = logging.getLogger(__name__)

_VARIANTS = {LORA_VARIANT, *(row.variant for row in PROVIDERS.values() if row.variant)}
_VARIANT_SUFFIX = re.compile(rf"\.({'|'.join(_VARIANTS)})(?=\.onnx$)")


def pack_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    provider: str = "auto",
    text_only: bool = False,
) -> Path:
    """Copy what one provider needs of an export to a new folder, with a model card.

    `model` is named as for `Pipeline`. The provider needn't be installed, and "auto" is the one
    that would run the model here. `text_only` leaves out the encoders that read images.
    """
    destination = Path(os.path.expanduser(output))  # noqa: PTH111 (leaves an unknown ~user alone)
    _check_is_free(destination)
    named = None if provider == "auto" else _row(provider)
    folder = locate(model)
    manifest = _read(folder, text_only)
    row = named or _automatic_row(manifest)
    _check_runs(folder, manifest, row)
    packed = _for_provider(manifest, row)
    packed.check_files(folder, hashes=True)
    with writing_to(destination), folder_written_whole(destination.resolve()) as partial:
        for name in packed.files:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, partial / name)
        packed.write(partial)
        # The manifest doesn't list the card, which is the owner's to edit.
        card = model_card(packed, destination.resolve().name, row)
        (partial / CARD_FILE).write_bytes(card.encode(errors="replace"))
    _warn_of_licences(packed, folder)
    return destination


def _check_is_free(destination: Path) -> None:
    with writing_to(destination):
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise InputError(
                f"{destination} already exists, and a pack replaces nothing. "
                "Choose another folder with -o."
            )
    check_writable(destination.resolve().parent)


def _read(folder: Path, text_only: bool) -> Manifest:
    """Return the manifest, less the parts and files that aren't wanted or have been deleted."""
    if not is_export(folder):
        raise ModelError(
            f"{folder} was exported by optimum-onnx, and can't be packed. "
            "Export its source with `ortdiffusion export`."
        )
    manifest = Manifest.read(folder)
    if manifest.add_on:
        return _read_add_on(folder, manifest, text_only)
    is_encoder_needed = VAE_ENCODER in manifest.recipe_to_draw(folder).needs
    if text_only and is_encoder_needed:
        raise InputError(
            f"{folder.name} is an inpainting model, which needs its {VAE_ENCODER} for every "
            "image. Leave out --text-only."
        )
    has_encoder = is_encoder_needed or (not text_only and (folder / VAE_ENCODER).exists())
    readers = [VAE_ENCODER, *manifest.with_role("vision")]
    unwanted = {VALIDATION_IMAGE, *([] if has_encoder else readers)}
    files = manifest.expected_files(lambda top: top not in unwanted and (folder / top).exists())
    if is_encoder_needed and not (folder / VAE_ENCODER).exists():
        raise ModelError(f"{folder} has no {VAE_ENCODER}. Copy or export the model again.")
    parts = {name: part for name, part in manifest.parts.items() if name not in unwanted}
    return dataclasses.replace(manifest, parts=parts, files=files)


def _read_add_on(folder: Path, manifest: Manifest, text_only: bool) -> Manifest:
    if text_only:
        raise InputError(
            f"The {manifest.title} {folder.name} needs all of its parts, since it always reads a "
            "picture. Leave out --text-only."
        )
    files = manifest.expected_files(lambda top: top != VALIDATION_IMAGE and (folder / top).exists())
    return dataclasses.replace(manifest, files=files)


def _row(name: str) -> Provider:
    """Return the table's row: `find_provider` would settle what a catalog is on this machine."""
    return PROVIDERS.get(name_of(name)) or find_provider(name)


def _automatic_row(manifest: Manifest) -> Provider:
    able = providers_for(manifest.parts.values())
    only = manifest.packed_for or (able[0] if len(able) == 1 else None)
    return _row(only or choose_provider("auto", able, for_qdq=manifest.has_qdq).name)


def _check_runs(folder: Path, manifest: Manifest, provider: Provider) -> None:
    if provider.name in (able := providers_for(manifest.parts.values())):
        return
    if manifest.packed_for:
        raise InputError(
            f"{folder.name} is itself a pack, for {manifest.packed_for}. "
            f"Pack the whole export for {provider.name}."
        )
    raise InputError(
        f"{folder.name} runs on {', '.join(able)}, not on {provider.name}. Give --provider one of "
        "those, or export it with another --precision or --target."
    )


def _for_provider(manifest: Manifest, provider: Provider) -> Manifest:
    rows = [PROVIDERS[name] for name in provider.candidates] or [provider]
    opened = {name for row in rows for name in _opened_graphs(manifest, row)}
    files = {n: r for n, r in manifest.files.items() if n in opened or not n.endswith(".onnx")}
    parts = {
        name: dataclasses.replace(
            part,
            providers=part.providers | {part.precision: [provider.name]},
            has_stages=any(runs_in_stages(part, row) for row in rows),
        )
        for name, part in manifest.parts.items()
    }
    return dataclasses.replace(
        manifest, parts=parts, files=files, providers=[provider.name], packed_for=provider.name
    )


def _opened_graphs(manifest: Manifest, provider: Provider) -> Iterator[str]:
    """Yield each graph's file that some request opens on this provider."""
    for name in manifest.files:
        part, _, file = _VARIANT_SUFFIX.sub("", name).partition("/")
        if part not in manifest.parts or not file.endswith(".onnx"):
            continue
        is_whole = file in (GRAPH_FILE, GUIDED_GRAPH_FILE)
        if is_whole != runs_in_stages(manifest.parts[part], provider):
            for is_adapted in (False, True):
                yield f"{part}/{file_to_open(manifest, part, file, provider, is_adapted)}"


def _warn_of_licences(manifest: Manifest, folder: Path) -> None:
    for source, licence in manifest.licences.items():
        if licence.is_non_commercial:
            log.warning("%s states a non-commercial licence, %s.", source, licence.name)
    if not (folder / LICENCES_FOLDER).exists():
        log.warning(
            "%s holds no licence or model card of its source, so neither does the pack. "
            "Check the source's terms before you publish it.",
            folder.name,
        )
