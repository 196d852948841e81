"""Seconds from a new process to the help text, and to the demo's dog.

python -m benchmarks.start
"""

import statistics
import subprocess
import sys
import tempfile
import time

RUNS = 7
COMMANDS = (["--help"], ["generate", "Draw a dog", "--steps", "20", "-m", "demo"])


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "ortdiffusion", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for arguments in COMMANDS:
            median = statistics.median(seconds(arguments, scratch) for _ in range(RUNS))
            print(f"ortdiffusion {' '.join(arguments)}: {median:.2f} s")
