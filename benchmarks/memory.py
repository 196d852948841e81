"""Time and peak memory of a command, stage by stage (Linux).

python -m benchmarks.memory ortdiffusion export sd15
"""

import contextlib
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

# The export's progress messages that start a stage.
_STAGES = {"Measuring": "measure", "Writing": "write", "Running": "validate"}
_INTERVAL = 0.02


@dataclass
class Usage:
    seconds: float = 0
    private_gb: float = 0  # anonymous pages: mapped files can be dropped, and don't count
    resident_gb: float = 0


def measure(command: list[str]) -> dict[str, Usage]:
    """Sums over the command and its children. Raises if it fails."""
    stages = {"start": Usage()}
    current = stages["start"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:

        def follow() -> None:
            nonlocal current
            for line in child.stderr or ():
                print(line, end="", file=sys.stderr)
                if stage := _STAGES.get(line.partition(" ")[0]):
                    current = stages.setdefault(stage, Usage())

        reader = threading.Thread(target=follow)
        reader.start()
        last = time.monotonic()
        while child.poll() is None:
            usage, now = current, time.monotonic()
            usage.seconds, last = usage.seconds + now - last, now
            private, resident = _gigabytes(child.pid)
            usage.private_gb = max(usage.private_gb, private)
            usage.resident_gb = max(usage.resident_gb, resident)
            time.sleep(_INTERVAL)
        reader.join()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return stages


def report(stages: dict[str, Usage]) -> None:
    for name, usage in stages.items():
        print(
            f"{name:9} {usage.seconds:6.1f} s {usage.private_gb:6.2f} GB private "
            f"{usage.resident_gb:6.2f} GB resident"
        )


def _gigabytes(pid: int) -> tuple[float, float]:
    status = ""
    with contextlib.suppress(psutil.Error, OSError):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            status += Path(f"/proc/{process.pid}/status").read_text()
    private, resident = (
        sum(map(int, re.findall(rf"{field}:\s+(\d+)", status))) * 1024 / 1e9
        for field in ("RssAnon", "VmRSS")
    )
    return private, resident


if __name__ == "__main__":
    report(measure(sys.argv[1:]))
