"""`--cfg if` against `--cfg host`: disk, memory and step time at the model's own size.

python -m benchmarks.guidance SOURCE
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measure
from ortdiffusion import Pipeline

MODES = ("host", "if")
ROUNDS, WARM_UP, TIMED = 2, 2, 3


def time_steps(folder: str, output: str) -> None:
    """One process's share: guided steps, then unguided ones. It stops before the decoder."""
    seconds = {}
    with Pipeline(folder, low_memory=False) as pipeline:
        for name, guidance, skipped in (("guided", 7.5, WARM_UP), ("unguided", 1, 1)):
            steps = pipeline.stream("a dog", seed=0, steps=20, sampler="euler", guidance=guidance)
            ends = [time.perf_counter() for _ in itertools.islice(steps, skipped + TIMED)]
            seconds[name] = [end - start for start, end in itertools.pairwise(ends)][-TIMED:]
    Path(output).write_text(json.dumps(seconds))


def compare(source: str, work: Path) -> None:
    samples: dict[str, dict[str, list[float]]] = {}
    for mode in MODES:
        export = ["ortdiffusion", "export", source, "-o", str(work / mode), "--cfg", mode]
        subprocess.run([sys.executable, "-m", *export, "--validate", "none"], check=True)
        size = sum(path.stat().st_size for path in (work / mode).rglob("*") if path.is_file())
        samples[mode] = {"disk GB": [size / 1e9], "private GB": [], "guided": [], "unguided": []}
    for mode in MODES * ROUNDS:
        child = [sys.executable, "-m", "benchmarks.guidance", str(work / mode), str(work / "times")]
        samples[mode]["private GB"].append(measure(child)["start"].private_gb)
        for name, seconds in json.loads((work / "times").read_text()).items():
            samples[mode][name] += seconds
    host, merged = (
        {name: statistics.median(values) for name, values in samples[mode].items()}
        for mode in MODES
    )
    print(f"{'':12} {'host':>7} {'if':>7} {'if/host':>8}")
    for name in host:
        print(f"{name:12} {host[name]:7.2f} {merged[name]:7.2f} {merged[name] / host[name]:8.3f}")
    print(f"if, unguided / guided: {merged['unguided'] / merged['guided']:.3f}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        time_steps(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(sys.argv[1], Path(scratch))
