"""Times each engine in a process of its own, in alternating rounds."""

import argparse
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measure
from benchmarks.speed.engines import Engine, Job, engines
from benchmarks.speed.report import Figures, report

_SHORT_STEPS = 3


def time_engine(engine: Engine, job: Job, steps: int, short: bool) -> Figures:
    start = time.perf_counter()
    draw = engine.open(job)
    draw(1)  # the warm-up
    warm = time.perf_counter()
    ends = draw(_SHORT_STEPS if short else steps)
    end = time.perf_counter()
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    decode = end - ends[-1]
    return {
        # Some engines load or compile on first use, so this is what the first image costs extra.
        "load_s": (warm - start) - (ends[0] - warm + decode),
        "step_s": step,
        "decode_s": decode,
        "image_s": end - warm + (steps - len(ends)) * step,
    }


def compare(arguments: argparse.Namespace, job: Job) -> None:
    suited = [n for n, e in engines().items() if e.only_for in (None, job.pipeline_class)]
    names = [name for name in suited if name not in arguments.without]
    child = [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:], "--work", str(job.work)]
    for name in names:
        subprocess.run([*child, "--prepare", name], check=True)
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    for number in range(arguments.rounds):
        for name in reversed(names) if number % 2 else names:
            usage = measure([*child, "--time", name])["start"]
            memory = {"private_gb": usage.private_gb, "resident_gb": usage.resident_gb}
            rounds[name].append(json.loads((job.work / "figures.json").read_text()) | memory)
    setup = {name: getattr(arguments, name) for name in ("side", "steps", "guidance", "short")}
    setup |= {"model": job.source.name, "machine": platform.platform(), "cores": os.cpu_count()}
    report(rounds, setup, arguments.output)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("source", type=Path, help="a diffusers folder")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--guidance", type=float, default=7.5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--short", action="store_true", help="time 3 steps, and project the rest")
    parser.add_argument("--without", nargs="+", default=[], choices=engines(), help="engines")
    parser.add_argument("--output", type=Path, default=Path("samples/bench"))
    for internal in ("--work", "--prepare", "--time"):
        parser.add_argument(internal, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < _SHORT_STEPS or arguments.rounds < 1:
        parser.error(f"it takes at least {_SHORT_STEPS} steps and one round")

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(arguments.work or scratch)
        job = Job(arguments.source, work, arguments.side, arguments.guidance)
        if arguments.prepare:
            engines()[arguments.prepare].prepare(job)
        elif arguments.time:
            figures = time_engine(engines()[arguments.time], job, arguments.steps, arguments.short)
            (work / "figures.json").write_text(json.dumps(figures))
        else:
            compare(arguments, job)


if __name__ == "__main__":
    main()
