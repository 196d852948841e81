"""Measuring the memory that is free for graphs, and handing memory back to the system."""

import contextlib
import ctypes
import gc
import os
import sys

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.providers.host import free_host_memory
from ortdiffusion.runtime.providers.table import Provider

MEMORY_VARIABLE = "ORTDIFFUSION_MEMORY_GB"  # takes the place of what is measured


def free_memory(provider: Provider, with_swap: bool = False, card: int = 0) -> int | None:
    """Return the free bytes where this provider keeps weights, or None if that is unknown.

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


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give freed memory back to the system: glibc would keep it for this process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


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
