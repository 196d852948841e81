"""Where compiled graphs are kept."""

import logging
import os
import sys
from pathlib import Path

from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.providers.selection import onnxruntime

log = logging.getLogger(__name__)

CACHE_VARIABLE = "ORTDIFFUSION_CACHE"


def cache_folder(provider: str, graph: GraphFile) -> str | None:
    """Named by content: the providers' own keys overlook weights that are in a data file."""
    try:
        folder = _cache_root() / provider / onnxruntime().__version__ / graph.digest
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        log.warning("Compiled graphs can't be kept (%s). Set %s.", error, CACHE_VARIABLE)
        return None
    return str(folder)


def _cache_root() -> Path:
    if stated := os.environ.get(CACHE_VARIABLE):
        return Path(stated).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "ortdiffusion"
