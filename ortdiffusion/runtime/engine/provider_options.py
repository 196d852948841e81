"""The options that a provider gets for one graph, and where it keeps what it compiles."""

import importlib.util
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.providers.processor import has_bf16
from ortdiffusion.runtime.providers.selection import onnxruntime
from ortdiffusion.runtime.providers.table import PROVIDERS, Provider

log = logging.getLogger(__name__)
CACHE_VARIABLE = "ORTDIFFUSION_CACHE"


def provider_options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    if provider.ort_name == PROVIDERS["openvino"].ort_name:
        return _openvino_options(provider, graph, threads, exact)
    if provider.cache_options and (folder := _cache_folder(provider.name, graph)):
        return {name: value.format(folder) for name, value in provider.cache_options.items()}
    return {}


def _cache_folder(provider: str, graph: GraphFile) -> str | None:
    """Return a folder named by content: providers' own keys overlook weights in a data file."""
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


def _openvino_options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
    is_coarse = graph.has_convolutions and (graph.is_vae or graph.stage is not None)
    may_round = is_coarse and not exact and has_bf16()
    config = {
        "CPU": {"INFERENCE_PRECISION_HINT": "bf16" if may_round else "f32"}
        | ({"INFERENCE_NUM_THREADS": str(threads)} if threads else {}),
        "GPU": {"EXECUTION_MODE_HINT": "ACCURACY"},  # keep the graph's own types
        "NPU": {},  # it has only fp16
    }[provider.hardware or "CPU"]
    if can_read_cache(onnxruntime()) and (cache := _cache_folder(provider.name, graph)):
        config["CACHE_DIR"] = cache
    return {"load_config": json.dumps({provider.hardware: config})} if config else {}


def can_read_cache(ort: Any) -> bool:
    """Tell whether OpenVINO has its IR front end. Without it, a cache is only ever written."""
    plugin = importlib.util.find_spec(str(PROVIDERS["openvino"].plugin))
    files = (ort.__file__, plugin and plugin.origin)
    folders = (Path(file).parent for file in files if file)
    names = " ".join(
        path.name for folder in folders for path in folder.rglob("*openvino*frontend*")
    )
    return "ir_frontend" in names or not names  # with none bundled, it uses a whole installation
