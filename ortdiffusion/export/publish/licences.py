"""The sources' licences and model cards, which an export keeps."""

import dataclasses
import hashlib
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ortdiffusion.export.plan import Plan
from ortdiffusion.export.sources.source import Source
from ortdiffusion.export.sources.terms import Terms, read_terms, with_inherited
from ortdiffusion.files import slug
from ortdiffusion.manifest import (
    LICENCES_FOLDER,
    FileRecord,
    Licence,
    Manifest,
    is_licence_file,
    is_source,
)


def announce(plan: Plan) -> None:
    """Warn if a source is for non-commercial use, before any weights are downloaded."""
    for terms in _terms(plan):
        terms.warn()


def keep(plan: Plan, manifest: Manifest, folder: Path) -> Manifest:
    """Copy the licences and model cards into the folder, and return a manifest that lists them.

    `manifest` has the parts that stay from an earlier export, whose sources keep their licences.
    """
    staying = [source for part in manifest.parts.values() for source in part.sources]
    licences = {
        key: licence
        for key, licence in manifest.licences.items()
        if any(is_source(key, source) for source in staying)
    }
    files = _without_others(manifest, licences, folder)
    for terms in _terms(plan):
        key, top = _place(terms, licences, files)
        licences[key] = _linked(terms, top)
        for name, path in terms.files.items():
            _copy(path, folder, top + name)
            files[top + name] = FileRecord.of(folder / top / name)
    return dataclasses.replace(manifest, licences=licences, files=files)


def _terms(plan: Plan) -> list[Terms]:
    """Return the terms of each source whose weights go into the parts that are written."""
    networks = [part.network for part in plan.parts.values()]
    found = [_terms_of(network.component.source, plan) for network in networks]
    if plan.options.checkpoint and any(network.role == "step" for network in networks):
        found.append(read_terms(Path(plan.options.checkpoint)))
    return [terms for n, terms in enumerate(found) if terms and terms not in found[:n]]


def _terms_of(source: Source, plan: Plan) -> Terms | None:
    inherited = (n.licence for n in plan.contents.networks.values() if n.component.source is source)
    known = [source.preset.licence if source.preset else None, *inherited]
    return with_inherited(source.terms, source.label, next(filter(None, known), None))


def _folder_of(key: str) -> str:
    # Slugs are cut short and lose their punctuation, so two sources could share one.
    return f"{LICENCES_FOLDER}/{slug(key)}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:6]}/"


def _without_others(
    manifest: Manifest, licences: dict[str, Licence], folder: Path
) -> dict[str, FileRecord]:
    """Delete the files of every other licence, and return the records of what is left."""
    files, kept = {}, tuple(map(_folder_of, licences))
    for name, record in manifest.files.items():
        if is_licence_file(name) and not name.startswith(kept):
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first that isn't empty
                os.removedirs((folder / name).parent)
        elif not is_licence_file(name) or (folder / name).exists():
            files[name] = record
    return files


def _place(
    terms: Terms, licences: dict[str, Licence], files: dict[str, FileRecord]
) -> tuple[str, str]:
    """Return a key and a folder. The key is numbered if a namesake has other terms."""

    def fits(key: str) -> bool:
        top = _folder_of(key)
        held = {name: record for name, record in files.items() if name.startswith(top)}
        own = {top + name: FileRecord.of(path) for name, path in terms.files.items()}
        return key not in licences or (licences[key] == _linked(terms, top) and held == own)

    numbered = (f"{terms.source} ({number})" for number in itertools.count(2))
    key = next(filter(fits, itertools.chain([terms.source], numbered)))
    return key, _folder_of(key)


def _linked(terms: Terms, top: str) -> Licence:
    link = terms.licence.link
    return dataclasses.replace(terms.licence, link=f"{top}{link}" if link in terms.files else link)


def _copy(path: Path, folder: Path, name: str) -> None:
    # Whatever is in the way is a link to the old export's file, which mustn't be written through.
    for step in (*reversed(PurePosixPath(name).parents[:-1]), PurePosixPath(name)):
        if (folder / step).is_file() or (folder / step).is_symlink():
            (folder / step).unlink()
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, folder / name)
