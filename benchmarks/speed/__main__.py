"""Times each engine in a process of its own, in alternating rounds."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measure
from benchmarks.speed.engines import ENGINES, Engine
from benchmarks.speed.job import Job
from benchmarks.speed.report import Figures, report
from ortdiffusion.files import CACHE_VARIABLE
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine.machine import instruction_sets, processor_name
from ortdiffusion.runtime.kernels.modes import Library
from ortdiffusion.runtime.sampling.forecast import LEAST_STEPS

_SHORT_STEPS = 3
_FEW_STEPS = 4  # up to here, the first image is drawn whole, and timed from the process's start


def time_engine(engine: Engine, job: Job, steps: int, short: bool, started: float) -> Figures:
    draw = engine.open(job)
    first = draw(steps if steps <= _FEW_STEPS else 1)
    cold = time.time() - started
    if engine.on_gpu:  # recording and compiling take a few steps
        draw(steps)
    warm = time.perf_counter()
    is_short = engine.is_slow or (short and not engine.is_fast)
    drawing = draw(min(steps, _SHORT_STEPS) if is_short else steps)
    end, ends = time.perf_counter(), drawing.ends
    step = (ends[-1] - ends[0]) / (len(ends) - 1)
    return drawing.notes | {
        # Some engines load or compile on first use, so this is what the first image costs extra.
        "load_s": cold - (end - warm) - (len(first.ends) - len(ends)) * step,
        "step_s": step,
        "decode_s": end - ends[-1],
        "image_s": end - warm + (steps - len(ends)) * step,
        **({"cold_s": cold} if steps <= _FEW_STEPS else {}),
    }


def compare(arguments: argparse.Namespace, job: Job) -> None:
    from benchmarks.ceilings import ceilings

    names = [
        name
        for name, engine in ENGINES.items()
        if job.family in (*engine.families, *(engine.step_families if arguments.steps_only else ()))
        and engine.on_gpu == arguments.gpu
        and name in arguments.only
        and name not in arguments.without
        and (engine.provider != "openvino" or arguments.openvino_python)
        and (not engine.is_fast or arguments.steps >= LEAST_STEPS)
    ]
    child = ["-m", "benchmarks.speed", *sys.argv[1:], "--work", str(job.work)]
    for name in names:
        if ENGINES[name].prepare:
            measure([sys.executable, *child, "--prepare", name])
    for library in Library:  # compiled now, as the peers' models are
        instructions = kernels.loaded(library).instructions
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    rates = []
    for number in range(arguments.rounds):
        rates.append(ceilings())
        for name in reversed(names) if number % 2 else names:
            on_openvino = ENGINES[name].provider == "openvino"
            python = arguments.openvino_python if on_openvino else sys.executable
            usage = measure([python, *child, "--time", name, "--started", str(time.time())])[
                "start"
            ]
            memory = {"private_gb": usage.private_gb, "resident_gb": usage.resident_gb}
            rounds[name].append(json.loads((job.work / "figures.json").read_text()) | memory)
            print(f"Round {number + 1}, {name}: {rounds[name][-1]}", file=sys.stderr)
    stated = ("side", "steps", "guidance", "rounds", "short", "steps_only")
    setup = {"model": job.source.name} | {name: getattr(arguments, name) for name in stated}
    setup |= {"decoder": job.decoder, "cpu": processor_name(), "cores": os.cpu_count()}
    setup |= {"instructions": instruction_sets(), "ceilings_gops": rates}
    setup["kernels"] = instructions and instructions.name
    report(rounds, setup, arguments.output)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a diffusers folder")
    add("--side", type=int, default=512)
    add("--steps", type=int, default=20)
    add("--guidance", type=float, default=7.5)
    add("--rounds", type=int, default=3)
    add("--short", action="store_true", help="time 3 steps, and project the rest")
    add("--steps-only", action="store_true", help="leave out the decoder")
    add("--taesd", type=Path, help="a TAESD folder, to decode with")
    add("--only", nargs="+", default=ENGINES, choices=ENGINES, metavar="ENGINE")
    add("--without", nargs="+", default=[], choices=ENGINES, metavar="ENGINE")
    add("--gpu", action="store_true", help="compare on CUDA instead")
    add("--openvino-python", help="an interpreter with ortdiffusion[openvino], for those rows")
    add("--work", type=Path, help="keeps the exports, for more runs of the same model and side")
    add("--output", type=Path, default=Path("samples/bench"))
    for internal in ("--prepare", "--time", "--started"):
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
        job = Job(
            arguments.source, work, arguments.side, arguments.guidance, decodes, arguments.taesd
        )
        if arguments.prepare and (prepare := ENGINES[arguments.prepare].prepare):
            prepare(job)
        elif arguments.time:
            engine, started = ENGINES[arguments.time], float(arguments.started)
            figures = time_engine(engine, job, arguments.steps, arguments.short, started)
            (work / "figures.json").write_text(json.dumps(figures))
        else:
            compare(arguments, job)


if __name__ == "__main__":
    main()
