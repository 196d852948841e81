"""How many threads to run. ONNX Runtime counts the host's cores, whatever a container may use."""

import contextlib
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def usable_threads() -> int | None:
    """None if nothing limits this process, which leaves the choice to the provider."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    # Rounded down: threads that outrun their quota are all stopped until its next period.
    threads = max(math.floor(min([allowed, *_quotas()])), 1)
    return threads if threads < cores else None


def _quotas() -> list[float]:
    """In cores, for cgroups of version 1, and of version 2 from this process's group upwards."""
    own = Path(_read(_OWN_GROUPS).partition("0::/")[2].partition("\n")[0])
    texts = [_read(_CGROUP / group / "cpu.max") for group in (own, *own.parents)]
    texts.append(" ".join(_read(_CGROUP / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    quotas = []
    for text in texts:
        with contextlib.suppress(ValueError, ZeroDivisionError):  # absent, or "max"
            quota, period = map(int, text.split())
            quotas.append(quota / period)
    return [quota for quota in quotas if quota > 0]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
