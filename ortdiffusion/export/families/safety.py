"""Opening the safety checker for a model: its own, or else the published one."""

import logging

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export.networks.safety_checker import SafetyChecker
from ortdiffusion.export.sources.source import Component, Source, open_source
from ortdiffusion.hub import WEIGHT_SUFFIXES

log = logging.getLogger(__name__)

PUBLISHED_CHECKER = "CompVis/stable-diffusion-safety-checker"


def open_checker(source: Source, offline: bool) -> SafetyChecker:
    inside = (name for name in source.files if name.startswith(f"{SafetyChecker.part}/"))
    # A single file's listing is that of the model whose configs it borrows.
    if not source.single_file and any(name.endswith(WEIGHT_SUFFIXES) for name in inside):
        return SafetyChecker(Component(source, SafetyChecker.part))
    log.info("Safety checker: %s", PUBLISHED_CHECKER)
    try:
        published = open_source(PUBLISHED_CHECKER, None, offline)
    except (ModelError, DownloadError) as error:
        raise type(error)(
            f"{source.label} has no safety checker, so it needs the published one. {error} "
            "Or export without --safety-checker, and add one from a folder with "
            f"`ortdiffusion export FOLDER --only {SafetyChecker.part} -o EXPORT`."
        ) from error
    published.ignores_unexpected = source.ignores_unexpected
    return SafetyChecker(Component(published))
