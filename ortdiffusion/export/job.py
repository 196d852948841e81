"""The start of an export: every check that can be made without waiting for torch."""

import logging
from pathlib import Path

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.presets import PRESETS
from ortdiffusion.export.sources import open_source
from ortdiffusion.export.staging import Staging
from ortdiffusion.runtime.catalog import DEMO, models_folder
from ortdiffusion.runtime.providers import choose_provider

log = logging.getLogger(__name__)


def run_export(name: PathLike, output: PathLike | None, options: ExportOptions) -> Path:
    destination = _default_destination(name) if output is None else Path(output)
    may_replace = options.force or options.only is not None
    try:
        staging = Staging(destination)
        staging.check(may_replace)
        provider = choose_provider(options.provider)
        precision = options.precision
        if precision == "auto":
            precision = "fp16" if provider.is_gpu else "fp32"
            log.info("Precision: %s (chosen for %s)", precision, provider.name)
        source = open_source(name, options.revision, options.offline)
        source.prefer_half = precision == "fp16"
        if staging.destination in source.folder.resolve().parents:
            raise InputError(f"{name} lies inside {destination}. Choose another folder with -o.")
        with staging.claimed(may_replace, options.keep_failed):
            from ortdiffusion.export.build import build_export

            build_export(source, options, precision, provider.name, staging)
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
