"""Z-Image's layers as ComfyUI has them, and without the number of its one output layer."""

import re
from collections.abc import Collection, Iterator

from ortdiffusion.runtime.adapters.families.naming import Naming, Spelling

_OTHER_NAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\.attention\.to_out\.0$", ".attention.out"),
        (r"\.attention\.to_out\.0$", ".attention.to_out"),
        (r"\.attention\.norm_([qk])$", r".attention.\1_norm"),
        (r"^all_(x_embedder|final_layer)\.2-1", r"\1"),
        (r"^(all_\w+)\.2-1", r"\1.2_1"),
    )
]


def _spellings(layers: Collection[str]) -> Iterator[Spelling]:
    for layer in layers:
        if layer.endswith(".attention.to_q"):
            for fused in ("qkv", "to_qkv"):
                yield Spelling(layer.removesuffix("to_q") + fused, [layer[:-1] + e for e in "qkv"])
        for pattern, replacement in _OTHER_NAMES:
            if pattern.search(layer):
                yield Spelling(pattern.sub(replacement, layer), [layer])


Z_IMAGE = Naming(
    title="Z-Image",
    mark=r"layers_\d+_(attention|feed_forward)",
    spellings=_spellings,
)
