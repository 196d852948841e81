"""The CPU's name and instruction sets, and the precision that suits them."""

import functools
import importlib
import platform
import re
from contextlib import suppress
from pathlib import Path

# The sets that matter to speed, under numpy's names, or else Linux's.
_SETS = {
    "AVX2": "AVX2",
    "AVX512F": "AVX-512",
    "AVX512VNNI": "VNNI",
    "avx_vnni": "VNNI",
    "AVX512BF16": "bf16",
    "amx_int8": "AMX",
    "ASIMD": "NEON",
    "ASIMDDP": "dot product",
}
_INT8_SETS = {"VNNI", "dot product"}


def processor_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    found = set(_cpuinfo("flags").split())
    with suppress(ImportError, AttributeError):
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        found |= {name for name, is_there in features.items() if is_there}
    return tuple(dict.fromkeys(label for name, label in _SETS.items() if name in found))


def has_bf16() -> bool:
    """Tell whether the CPU has bf16. Elsewhere it is emulated, and slower than fp32."""
    return "bf16" in instruction_sets()


def suited_precision() -> tuple[str, str]:
    """Return the precision that suits Stable Diffusion on this CPU, and a sentence on why."""
    if _INT8_SETS.isdisjoint(instruction_sets()):
        return "fp32", "No int8 instructions were found, so int8 saves memory but little time."
    reason = "It has int8 instructions, which make that much faster than fp32"
    return "int8", reason + (", most of all on the openvino provider." if has_bf16() else ".")


def _cpuinfo(key: str) -> str:
    with suppress(OSError):
        if match := re.search(rf"^{key}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return ""
