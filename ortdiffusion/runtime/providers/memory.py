"""How much memory is free for graphs, and handing it back."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.providers.table import Provider

MEMORY_VARIABLE = "ORTDIFFUSION_MEMORY_GB"  # takes the place of what is measured
_CGROUP = Path("/sys/fs/cgroup")


def free_memory(provider: Provider, with_swap: bool = False, card: int = 0) -> int | None:
    """Free bytes where this provider keeps weights, if that can be known.

    Only NVIDIA cards can be asked. Others count as sharing the host's memory, and a graph that
    then doesn't fit is retried alone.
    """
    if stated := os.environ.get(MEMORY_VARIABLE):
        try:
            return max(round(float(stated) * 1e9), 0)
        except (ValueError, OverflowError):
            raise InputError(
                f"{MEMORY_VARIABLE} is {stated!r}. Set it to a number of gigabytes, such as 16."
            ) from None
    return _free_on_nvidia_card(card) if provider.is_nvidia else free_host_memory(with_swap)


def free_host_memory(with_swap: bool = False) -> int | None:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[4 if with_swap else 2])
    elif sys.platform == "darwin":  # macOS compresses and pages freely: leave it a quarter
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return installed if with_swap else installed * 3 // 4
    else:
        available = _number(Path("/proc/meminfo"), r"MemAvailable:\s+(\d+)")
        swap = _number(Path("/proc/meminfo"), r"SwapFree:\s+(\d+)") if with_swap else 0
        amounts = [available and (available + (swap or 0)) * 1024, _free_in_container()]
        return min((amount for amount in amounts if amount is not None), default=None)


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give freed memory back to the system: glibc would keep it for this process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def _free_in_container() -> int | None:
    for limit_file, usage_file, usage_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        limit = _number(_CGROUP / limit_file, r"(\d+)")
        if limit is not None:
            return limit - (_number(_CGROUP / usage_file, rf"{usage_key} (\d+)") or 0)
    return None


def _number(path: Path, pattern: str) -> int | None:
    try:
        match = re.search(f"^{pattern}", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def _free_on_nvidia_card(card: int) -> int | None:
    """Asks the driver, which numbers cards as ONNX Runtime does. nvidia-smi has its own order."""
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
