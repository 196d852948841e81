"""The processor, the cores and the memory that this process may use."""

import ctypes
import functools
import gc
import math
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ortdiffusion.errors import InputError
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine.providers import Provider

MEMORY_VARIABLE = "ORTDIFFUSION_MEMORY_GB"  # takes the place of what is measured
_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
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
    found = {*_cpuinfo("flags").split(), *kernels.numpy_features()}
    return tuple(dict.fromkeys(label for name, label in _SETS.items() if name in found))


def has_bf16() -> bool:
    """Return whether the CPU has bf16. Elsewhere it is emulated, and slower than fp32."""
    return "bf16" in instruction_sets()


def suited_precision() -> tuple[str, str]:
    """Return the precision that suits Stable Diffusion on this CPU, and a sentence on why."""
    if kernels.available().instructions:
        return "int8", "ortdiffusion's kernels make that much faster than bf16 or fp32."
    if _INT8_SETS.isdisjoint(instruction_sets()):
        return "fp32", "No int8 instructions were found, so int8 saves memory but little time."
    reason = "It has int8 instructions, which make that much faster than fp32"
    return "int8", reason + (", most of all on the openvino provider." if has_bf16() else ".")


def usable_threads() -> int | None:
    """Return how many threads to run, or None if nothing limits them and the provider may choose.

    ONNX Runtime counts the host's cores, whatever a container may use.
    """
    cores = os.cpu_count() or 1
    limits: list[float] = [len(os.sched_getaffinity(0))] if sys.platform == "linux" else [cores]
    for text in _read_cgroups("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        if quota := re.match(r"(\d+)\s+(\d+)", text):  # no limit is "max" or -1
            limits.append(int(quota[1]) / int(quota[2]))
    # Rounded down: threads that outrun their quota are all stopped until its next period.
    threads = max(math.floor(min(limits)), 1)
    return threads if threads < cores else None


def free_memory(provider: Provider, with_swap: bool = False, card: int = 0) -> int | None:
    """Return the free bytes where this provider keeps weights, or None if that is unknown.

    Only NVIDIA cards can be asked. Others count as sharing the host's memory, and a graph that
    then doesn't fit is retried alone.
    """
    if gigabytes := os.environ.get(MEMORY_VARIABLE):
        try:
            return max(round(float(gigabytes) * 1e9), 0)
        except (ValueError, OverflowError):
            raise InputError(
                f"{MEMORY_VARIABLE} is {gigabytes!r}. Set it to a number of gigabytes, such as 16."
            ) from None
    return _free_on_nvidia_card(card) if provider.is_nvidia else free_host_memory(with_swap)


def free_host_memory(with_swap: bool = False) -> int:
    memory = psutil.virtual_memory()
    if psutil.MACOS:  # it compresses freely, and its swap grows on demand: leave it a quarter
        return int(memory.total if with_swap else memory.total * 3 // 4)
    amounts: list[int] = [memory.available]
    if with_swap:
        with suppress(RuntimeError):  # Windows with its performance counters off
            amounts[0] += psutil.swap_memory().free
    for text in _read_cgroups("memory", "memory.max", "memory.limit_in_bytes", "memory.stat"):
        if limit := re.match(r"\d+", text):
            used = re.search(r"^(?:anon|total_rss) (\d+)", text, re.MULTILINE)  # without caches
            amounts.append(int(limit[0]) - int(used[1] if used else 0))
    return min(amounts)


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give freed memory back to the system: glibc would keep it for this process."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def _cpuinfo(key: str) -> str:
    match = re.search(rf"^{key}\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else ""


def _read_cgroups(controller: str, *files: str) -> list[str]:
    """Return the joined text of `files` for this process's group, and for each group above it."""
    texts = []
    for controllers, own in re.findall(r"^\d+:(.*?):/(.*)", _read(_OWN_GROUPS), re.MULTILINE):
        # Version 1 has a tree for each controller. Version 2 has one, and names no controller.
        if not controllers or controller in controllers.split(","):
            root = _CGROUP / controller if controllers else _CGROUP
            for group in (Path(own), *Path(own).parents):
                texts.append("".join(_read(root / group / name) for name in files))
    return texts


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _free_on_nvidia_card(card: int) -> int | None:
    """Ask the driver, which numbers cards as ONNX Runtime does. nvidia-smi has its own order."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns an error's number, or 0.
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), card)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    ):
        return None
    driver.cuCtxPushCurrent_v2(context)
    error = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return None if error else free.value
