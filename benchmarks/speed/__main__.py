"""Times each engine in a process of its own, in alternating rounds."""

import argparse
import itertools
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measure
from benchmarks.speed.engines import ENGINES, Engine
from benchmarks.speed.job import Job
from benchmarks.speed.report import Figures, report
from ortdiffusion.runtime.engine.provider_options import CACHE_VARIABLE, has_bf16

_SHORT_STEPS = 3


def time_engine(engine: Engine, job: Job, steps: int, short: bool) -> Figures:
    start = time.perf_counter()
    draw = engine.open(job)
    draw(1)
    first_image = time.perf_counter() - start
    if engine.on_gpu:  # recording and compiling take a few steps
        draw(steps)
    warm = time.perf_counter()
    drawing = draw(min(steps, _SHORT_STEPS) if short and not engine.is_uneven else steps)
    end, ends = time.perf_counter(), drawing.ends
    average = statistics.mean if engine.is_uneven else statistics.median
    step = average(later - earlier for earlier, later in itertools.pairwise(ends))
    return drawing.notes | {
        # Some engines load or compile on first use, so this is what the first image costs extra.
        "load_s": first_image - (ends[0] - warm) - (end - ends[-1]),
        "step_s": step,
        "decode_s": end - ends[-1],
        "image_s": end - warm + (steps - len(ends)) * step,
    }


def compare(arguments: argparse.Namespace, job: Job) -> None:
    names = [
        name
        for name, engine in ENGINES.items()
        if job.family in engine.families
        and engine.on_gpu == arguments.gpu
        and name not in arguments.without
        and (name != "ours-openvino" or arguments.openvino_python)
    ]
    child = ["-m", "benchmarks.speed", *sys.argv[1:], "--work", str(job.work)]
    for name in names:
        if ENGINES[name].prepare:
            measure([sys.executable, *child, "--prepare", name])
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    for number in range(arguments.rounds):
        for name in reversed(names) if number % 2 else names:
            python = arguments.openvino_python if name == "ours-openvino" else sys.executable
            usage = measure([python, *child, "--time", name])["start"]
            memory = {"private_gb": usage.private_gb, "resident_gb": usage.resident_gb}
            rounds[name].append(json.loads((job.work / "figures.json").read_text()) | memory)
            print(f"Round {number + 1}, {name}: {rounds[name][-1]}", file=sys.stderr)
    stated = ("side", "steps", "guidance", "rounds", "short", "steps_only")
    setup = {"model": job.source.name} | {name: getattr(arguments, name) for name in stated}
    setup |= {"machine": platform.machine(), "cores": os.cpu_count(), "bf16": has_bf16()}
    report(rounds, setup, arguments.output)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a diffusers folder")
    add("--side", type=int, default=512)
    add("--steps", type=int, default=20)
    add("--guidance", type=float, default=7.5)
    add("--rounds", type=int, default=2)
    add("--short", action="store_true", help="time 3 steps, and project the rest")
    add("--steps-only", action="store_true", help="leave out the decoder")
    add("--without", nargs="+", default=[], choices=ENGINES, metavar="ENGINE")
    add("--gpu", action="store_true", help="compare on CUDA instead")
    add("--openvino-python", help="an interpreter with ortdiffusion[openvino], for that row")
    add("--work", type=Path, help="keeps the exports, for more runs of the same model and side")
    add("--output", type=Path, default=Path("samples/bench"))
    for internal in ("--prepare", "--time"):
        add(internal, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.rounds < 1:
        parser.error("it takes at least two steps and one round")
    if not (arguments.source / "model_index.json").is_file():
        parser.error(f"{arguments.source} isn't a diffusers folder")

    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        os.environ[CACHE_VARIABLE] = str(work / "cache")
        decodes = not arguments.steps_only
        job = Job(arguments.source, work, arguments.side, arguments.guidance, decodes)
        if arguments.prepare and (prepare := ENGINES[arguments.prepare].prepare):
            prepare(job)
        elif arguments.time:
            figures = time_engine(ENGINES[arguments.time], job, arguments.steps, arguments.short)
            (work / "figures.json").write_text(json.dumps(figures))
        else:
            compare(arguments, job)


if __name__ == "__main__":
    main()
