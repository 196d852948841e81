"""The start of an export: every check that can be made without waiting for torch."""

from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.presets import PRESETS
from ortdiffusion.export.sources import open_source
from ortdiffusion.export.staging import Staging
from ortdiffusion.runtime.catalog import DEMO, models_folder
from ortdiffusion.runtime.providers import choose_provider, providers_for


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    destination = _default_destination(name) if output is None else Path(output)
    may_replace = options.force or options.only is not None
    try:
        staging = Staging(destination)
        staging.check(may_replace)
        provider = choose_provider(options.provider)
        able = providers_for([("transformer", options.precision, options.target)])  # the widest
        provider = options.provider_among(able, provider)
        source = open_source(name, options.revision, options.offline)
        source.prefer_half = options.plain_precision(provider) == "fp16"
        if staging.destination in source.folder.resolve().parents:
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


def _default_destination(name: PathLike) -> Path:
    stem = str(name) if name in PRESETS else Path(name).resolve().name
    # `-m demo` always means the bundled model, and `models` passes over hidden folders.
    return models_folder() / (f"{stem}-export" if stem == DEMO else stem.lstrip("."))
