"""The start of an export: the checks that come before any large download.

This imports torch only once it is needed, so that most mistakes are reported at once.
"""

import dataclasses
import os
from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.publish import Staging
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.export.sources.source import Source, find_file, open_source
from ortdiffusion.files import writing_to
from ortdiffusion.hub import parse_hub_path
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import choose_provider
from ortdiffusion.runtime.library import BUNDLED, is_export, models_folder


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    if options.save_onnx is None or options.only is None:
        return _export(name, default_destination(name) if output is None else Path(output), options)
    if output is not None:
        raise InputError("--save-onnx writes a file in place of a folder. Leave out -o.")
    from ortdiffusion.export.publish import SavedGraph

    graph = SavedGraph(options.save_onnx)
    with writing_to(graph.path):
        graph.prepare(options.force)
        _export(name, graph.export, options)
        return graph.deliver(options.only)


def _export(name: PathLike, destination: Path, options: ExportOptions) -> Path:
    may_replace = options.force or options.only is not None
    try:
        staging = Staging(destination)
        staging.check(may_replace)
        provider = choose_provider(options.provider)
        able = [n for n, row in PROVIDERS.items() if row.can_run(options.precision, options.target)]
        provider = options.provider_among(able, provider)
        if options.only is not None:
            from ortdiffusion.export.models import check_only

            check_only(options)
            _check_part_is_new(staging.destination, options)
        source = open_model(name, options, options.plain_precision(provider) == "fp16")
        if options.checkpoint:
            fine_tune = find_file(options.checkpoint, None, options.offline)
            options = dataclasses.replace(options, checkpoint=fine_tune)
        place = source.single_file or source.folder
        if staging.destination in place.resolve().parents:
            raise InputError(f"{name} lies inside {destination}. Choose another folder with -o.")
        with staging.claimed(may_replace, options.keep_failed):
            _check_part_is_new(staging.destination, options)  # another export may have added it
            from ortdiffusion.export.build import build_export

            build_export(source, options, provider, staging)
    except OSError as error:
        raise ExportError(
            f"Can't write the export to {destination}: {first_line(error)}. "
            "Check the free disk space and the folder's permissions."
        ) from error
    return destination


def _check_part_is_new(destination: Path, options: ExportOptions) -> None:
    """Refuse an `--only` that would replace one of an export's networks without `--force`."""
    if options.force or options.only is None or not is_export(destination):
        return
    if options.only in Manifest.read(destination).parts:
        raise InputError(
            f"{destination} already has its {options.only}. Replace it with --force, which keeps "
            "the other networks, or choose another folder with -o."
        )


def open_model(name: PathLike, options: ExportOptions, prefer_half: bool = False) -> Source:
    """Open any kind of source. Of a folder or repository, only the configs are read yet."""
    if path := find_file(name, options.revision, options.offline):
        from ortdiffusion.export.contents import open_file

        source = open_file(path, options)
        if place := parse_hub_path(name):
            source.label = f"{place.repository}/{place.path}"
            source.revision = path.parents[place.path.count("/")].name  # the cache's snapshot
    elif options.config:
        raise InputError(f"--config is for a single file, and {name} isn't one. Leave it out.")
    else:
        source = open_source(name, options.revision, options.offline)
    for each in filter(None, (source, source.base)):
        each.ignores_unexpected, each.prefer_half = options.ignore_unexpected, prefer_half
    return source


def default_destination(name: PathLike) -> Path:
    if name in PRESETS:
        stem = str(name)
    elif place := parse_hub_path(name):
        last = Path(place.repository, place.path)
        stem = last.stem if place.is_file else last.name
    else:
        is_file = os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
        stem = Path(name).stem if is_file else Path(name).resolve().name
    # `-m demo` always means the bundled model, and `models` passes over hidden folders.
    return models_folder() / (f"{stem}-export" if stem in BUNDLED else stem.lstrip("."))
