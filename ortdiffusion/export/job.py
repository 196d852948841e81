"""The start of an export: every check that can be made without waiting for torch."""

import os
from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.presets import PRESETS
from ortdiffusion.export.sources import Source, open_source
from ortdiffusion.export.staging import Staging
from ortdiffusion.runtime.catalog import DEMO, models_folder
from ortdiffusion.runtime.providers import choose_provider, providers_for


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    destination = default_destination(name) if output is None else Path(output)
    may_replace = options.force or options.only is not None
    try:
        staging = Staging(destination)
        staging.check(may_replace)
        provider = choose_provider(options.provider)
        able = providers_for([("text_encoder", options.precision, options.target)])  # the widest
        provider = options.provider_among(able, provider)
        source = _open(name, options)
        source.prefer_half = options.plain_precision(provider) == "fp16"
        place = Path(name) if source.single_file else source.folder
        if staging.destination in place.resolve().parents:
            raise InputError(f"{name} lies inside {destination}. Choose another folder with -o.")
        with staging.claimed(may_replace, options.keep_failed):
            from ortdiffusion.export.build import build_export

            build_export(source, options, provider, staging)
    except OSError as error:
        raise ExportError(
            f"Can't write the export to {destination}: {first_line(error)}. "
            "Check the free disk space and the folder's permissions."
        ) from error
    return destination


def _open(name: PathLike, options: ExportOptions) -> Source:
    if _is_file(name):
        from ortdiffusion.export.single_file import open_single_file

        return open_single_file(Path(name).expanduser(), options)
    if options.config:
        raise InputError(f"--config is for a single file, and {name} isn't one. Leave it out.")
    return open_source(name, options.revision, options.offline)


def _is_file(name: PathLike) -> bool:
    return name not in PRESETS and os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def default_destination(name: PathLike) -> Path:
    stem = str(name) if name in PRESETS else Path(name).resolve().name
    if _is_file(name):
        stem = Path(name).stem
    # `-m demo` always means the bundled model, and `models` passes over hidden folders.
    return models_folder() / (f"{stem}-export" if stem == DEMO else stem.lstrip("."))
