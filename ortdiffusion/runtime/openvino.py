"""OpenVINO on the CPU, from the onnxruntime-openvino wheel or from the plugin."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from ortdiffusion.runtime import plugins

PLUGIN = "onnxruntime_ep_openvino"


def options(cache: str | None, threads: int | None, may_round: bool) -> dict[str, str]:
    config = {"INFERENCE_PRECISION_HINT": "bf16" if may_round and has_bf16() else "f32"}
    if cache:
        config["CACHE_DIR"] = cache
    if threads:
        config["INFERENCE_NUM_THREADS"] = str(threads)
    return {"load_config": json.dumps({"CPU": config})}


def can_read_cache(ort: Any) -> bool:
    """A build without the IR front end writes its cache at every load, and never reads it."""
    plugin = importlib.util.find_spec(PLUGIN)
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


def plugin_devices(ort: Any) -> list[Any]:
    found = plugins.devices(ort, PLUGIN)
    return [device for device in found if device.ep_metadata.get("ov_device") == "CPU"]
