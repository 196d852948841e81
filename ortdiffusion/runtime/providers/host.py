"""The cores and the memory that this process may use, within its cgroup's limits."""

import contextlib
import math
import os
import re
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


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


def free_host_memory(with_swap: bool = False) -> int:
    memory = psutil.virtual_memory()
    if psutil.MACOS:  # it compresses freely, and its swap grows on demand: leave it a quarter
        return int(memory.total if with_swap else memory.total * 3 // 4)
    amounts: list[int] = [memory.available]
    if with_swap:
        with contextlib.suppress(RuntimeError):  # Windows with its performance counters off
            amounts[0] += psutil.swap_memory().free
    for text in _read_cgroups("memory", "memory.max", "memory.limit_in_bytes", "memory.stat"):
        if limit := re.match(r"\d+", text):
            used = re.search(r"^(?:anon|total_rss) (\d+)", text, re.MULTILINE)  # without caches
            amounts.append(int(limit[0]) - int(used[1] if used else 0))
    return min(amounts)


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
