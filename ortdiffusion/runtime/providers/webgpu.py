"""A test of a WebGPU adapter's fused attention."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from ortdiffusion.manifest import ATTENTION_NODE

log = logging.getLogger(__name__)

# A serialised model: y = MultiHeadAttention(x, x, x), with one head and x of [1, 64, 16].
_ATTENTION_MODEL = bytes.fromhex(
    "08073a780a410a01780a01780a017812017922124d756c746948656164417474656e74696f6e2a100a096e756d"
    "5f68656164731801a001023a0d636f6d2e6d6963726f736f66741201705a170a017812120a100801120c0a0208"
    "010a0208400a02081062170a017912120a100801120c0a0208010a0208400a02081042040a00100e42110a0d63"
    "6f6d2e6d6963726f736f66741001"
)
_MAX_ATTENTION_NODES = 500  # SDXL's UNet has 140, and an option holds 8,192 characters


def attention_options(open_model: Callable[[bytes], Any]) -> dict[str, str]:
    """Return options that move attention to the CPU, if the adapter gets it wrong.

    On lavapipe it is off by several percent, once the keys outnumber a subgroup.
    """
    x = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    (actual,) = open_model(_ATTENTION_MODEL).run(None, {"x": x[None]})
    scores = np.exp(x @ x.T / 4)
    if np.allclose(actual[0], scores / scores.sum(1, keepdims=True) @ x, atol=1e-3):
        return {}
    log.warning(
        "This WebGPU adapter gets fused attention wrong, so attention runs on the CPU. "
        "To keep it on the adapter, export with --target portable."
    )
    names = map(ATTENTION_NODE.format, range(_MAX_ATTENTION_NODES))
    return {"forceCpuNodeNames": "\n".join(names)}
