"""Time and memory for a usual job and for one ten times its size, on the demo (Linux).

python -m benchmarks.growth
"""

import itertools
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from ortdiffusion import Pipeline
from ortdiffusion.batch.jobs import ImageNamer, plan_jobs
from ortdiffusion.batch.rows import read_rows

ROUNDS = 3  # the best counts
ROW = '"a photo of dog number {0}, on a sunlit beach, highly detailed",blurry,20,"7,5",client {0}\n'


def drawing(prompt: str = "a dog", **options: Any) -> Callable[[], object]:
    pipe = Pipeline("demo", provider="cpu")
    pipe.generate("a warm-up", steps=1, image=Image.new("RGB", (128, 128)), strength=1)
    return partial(pipe.generate, prompt, **options)


def from_picture(megapixels: int) -> Callable[[], object]:
    side = round(math.sqrt(megapixels * 1e6))
    Image.radial_gradient("L").resize((side, side)).convert("RGB").save("picture.jpg")
    return drawing(image="picture.jpg", width=128, height=128)


def reading(rows: int) -> Callable[[], object]:
    with Path("prompts.csv").open("w") as file:
        file.write("prompt,negative,steps,guidance,client\n")
        file.writelines(map(ROW.format, range(rows)))
    return lambda: list(plan_jobs(read_rows(Path("prompts.csv")), {}, ImageNamer([])))


def square(pixels: int) -> Callable[[], object]:
    side = round(math.sqrt(pixels) / 8) * 8
    return drawing(width=side, height=side)


# Each with its usual size.
JOBS: dict[str, tuple[int, Callable[[int], Callable[[], object]]]] = {
    "prompt tokens": (75, lambda size: drawing("dog " * size)),
    "bracket depth": (3, lambda size: drawing("([" * size + "dog" + "])" * size)),
    "pixels": (128 * 128, square),
    "steps": (20, lambda size: drawing(steps=size)),
    "count": (4, lambda size: drawing(count=size)),
    "input megapixels": (8, from_picture),
    "rows read": (10_000, reading),
}


def measure(name: str, size: int) -> None:
    job = JOBS[name][1](size)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    print(seconds, int(peak) * 1024 / 1e6)


def main() -> None:
    for name, (usual, _) in JOBS.items():
        rounds: list[list[float]] = [[] for _ in range(ROUNDS)]
        for figures, size in itertools.product(rounds, (usual, 10 * usual)):
            command = [sys.executable, str(Path(__file__).absolute()), name, str(size)]
            with tempfile.TemporaryDirectory() as folder:
                figures += map(float, subprocess.check_output(command, cwd=folder).split())
        seconds, memory, more_seconds, more_memory = map(min, zip(*rounds, strict=True))
        print(
            f"{name:17}{usual:7}: {seconds:5.2f} s, {memory:4.0f} MB. Ten times: "
            f"{more_seconds / seconds:4.1f}x the time, {more_memory:4.0f} MB"
        )


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
