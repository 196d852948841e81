"""The WebGPU plugin, which is registered and chosen in a way of its own."""

import functools
import logging
from typing import Any

import numpy as np

from ortdiffusion.manifest import ATTENTION_NODE
from ortdiffusion.runtime import plugins

log = logging.getLogger(__name__)

PLUGIN = "onnxruntime_ep_webgpu"
# A serialised model: y = MultiHeadAttention(x, x, x), with one head and x of [1, 64, 16].
_ATTENTION_MODEL = bytes.fromhex(
    "08073a780a410a01780a01780a017812017922124d756c746948656164417474656e74696f6e2a100a096e756d"
    "5f68656164731801a001023a0d636f6d2e6d6963726f736f66741201705a170a017812120a100801120c0a0208"
    "010a0208400a02081062170a017912120a100801120c0a0208010a0208400a02081042040a00100e42110a0d63"
    "6f6d2e6d6963726f736f66741001"
)
_MOST_ATTENTION_NODES = 500  # SDXL's UNet has 140, and an option holds 8,192 characters


def devices(ort: Any) -> list[Any]:
    return plugins.devices(ort, PLUGIN)


def has_card(ort: Any) -> bool:
    """A software adapter is far slower than the CPU provider."""
    return any(device.device.type == ort.OrtHardwareDeviceType.GPU for device in devices(ort))


def add_to(ort: Any, options: Any, settings: dict[str, str]) -> None:
    settings = dict(settings)
    if not _attention_is_right(ort):
        names = map(ATTENTION_NODE.format, range(_MOST_ATTENTION_NODES))
        settings["forceCpuNodeNames"] = "\n".join(names)
    options.add_provider_for_devices(devices(ort)[:1], settings)


@functools.cache
def _attention_is_right(ort: Any) -> bool:
    """On lavapipe it is off by several percent, once the keys outnumber a subgroup."""
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices(ort)[:1], {})
    x = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    (actual,) = ort.InferenceSession(_ATTENTION_MODEL, options).run(None, {"x": x[None]})
    shares = np.exp(x @ x.T / 4)
    if np.allclose(actual[0], shares / shares.sum(1, keepdims=True) @ x, atol=1e-3):
        return True
    log.warning(
        "This WebGPU adapter gets fused attention wrong, so attention runs on the CPU. "
        "To keep it on the adapter, export with --target portable."
    )
    return False
