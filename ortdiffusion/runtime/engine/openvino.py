"""OpenVINO's configuration for one graph."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from ortdiffusion.runtime.engine.caches import cache_folder
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.providers.selection import onnxruntime
from ortdiffusion.runtime.providers.table import PROVIDERS, Provider


def options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
    is_coarse = graph.name == "unet" and graph.is_steps_work and graph.group.name == "stage"
    may_round = (is_coarse or graph.is_vae) and not exact and has_bf16()
    config = {
        "CPU": {"INFERENCE_PRECISION_HINT": "bf16" if may_round else "f32"}
        | ({"INFERENCE_NUM_THREADS": str(threads)} if threads else {}),
        "GPU": {"EXECUTION_MODE_HINT": "ACCURACY"},  # keep the graph's own types
        "NPU": {},  # it has only fp16
    }[provider.hardware or "CPU"]
    if can_read_cache(onnxruntime()) and (cache := cache_folder(provider.name, graph)):
        config["CACHE_DIR"] = cache
    return {"load_config": json.dumps({provider.hardware: config})} if config else {}


def can_read_cache(ort: Any) -> bool:
    """A build without the IR front end writes its cache at every load, and never reads it."""
    plugin = importlib.util.find_spec(str(PROVIDERS["openvino"].plugin))
    files = (ort.__file__, plugin and plugin.origin)
    folders = (Path(file).parent for file in files if file)
    names = " ".join(
        path.name for folder in folders for path in folder.rglob("*openvino*frontend*")
    )
    return "ir_frontend" in names or not names  # with none bundled, it uses a whole installation


def has_bf16() -> bool:
    """Elsewhere bf16 is emulated, and slower than fp32."""
    try:
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    except (ImportError, AttributeError):
        return False
    return bool(features.get("AVX512BF16"))
