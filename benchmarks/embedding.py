"""The runtime inside a long-lived application, on the demo (Linux).

python -m benchmarks.embedding
"""

import random
import statistics
import threading
import time

import psutil

from ortdiffusion import Pipeline
from ortdiffusion.errors import CancelledError

IMAGES, WINDOW = 1000, 20
SIDES = range(64, 200, 8)


def resident_mb() -> float:
    return float(psutil.Process().memory_info().rss / 1e6)


def seconds_to_stop(pipe: Pipeline, delay: float) -> float:
    cancel, start = threading.Event(), time.perf_counter()
    threading.Timer(delay, cancel.set).start()
    try:
        pipe.generate("a dog", width=1024, height=1024, cancel=cancel)
    except CancelledError:
        return time.perf_counter() - start - delay
    raise RuntimeError("it wasn't cancelled")


def main() -> None:
    rng, pipe = random.Random(0), Pipeline("demo", provider="cpu")
    opened, sizes = resident_mb(), []
    for number in range(IMAGES):
        pipe.generate(f"a dog {number}", steps=2, width=rng.choice(SIDES), height=rng.choice(SIDES))
        sizes.append(resident_mb())
    early, late = (statistics.median(sizes[end - WINDOW : end]) for end in (100, IMAGES))
    print(f"Resident: {early:.0f} MB at image 100, {late:.0f} MB at {IMAGES}: {late / early:.3f}x")
    waits = [1000 * seconds_to_stop(pipe, rng.uniform(0.1, 1)) for _ in range(20)]
    print(
        f"Cancelling at 1024: median {statistics.median(waits):.0f} ms, worst {max(waits):.0f} ms"
    )
    before = resident_mb()
    pipe.close()
    print(f"close(): from {before:.0f} to {resident_mb():.0f} MB; {opened:.0f} MB before any image")


if __name__ == "__main__":
    main()
