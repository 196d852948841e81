"""Times everything that a user waits for beside diffusers or plain torch, and ranks the gaps.

All models have the published configs and random weights. Each side of a group of rows runs in a
process of its own, and the sides take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.waits import exporting, klein, saving, sd, t5, upscalers, vaes
from benchmarks.waits.timing import Places
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.kernels.modes import Library

# Each has `prepare`, and the two sides.
GROUPS = {
    group.__name__.rpartition(".")[2]: group
    for group in (sd, klein, t5, vaes, upscalers, saving, exporting)
}
SIDES = ("ours", "peer")


def in_process(group: str, function: str, places: Places) -> dict[str, float]:
    command = ["-m", "benchmarks.waits", str(places.work), "--run", group, function]
    subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
    rows: dict[str, float] = json.loads((places.work / "rows.json").read_bytes())
    return rows


def compare(groups: list[str], rounds: int, places: Places) -> None:
    times: dict[str, dict[str, list[float]]] = {side: defaultdict(list) for side in SIDES}
    for library in Library:  # compiled now, which happens once on a machine
        kernels.loaded(library)
    for group in groups:
        in_process(group, "prepare", places)
        for number in range(rounds):
            for side in reversed(SIDES) if number % 2 else SIDES:
                for row, taken in in_process(group, side, places).items():
                    times[side][row].append(taken)
    ours, peer = times.values()
    ratios = {
        row: statistics.median(
            theirs / own for own, theirs in zip(ours[row], peer[row], strict=True)
        )
        for row in ours
    }
    print("| Wait | Ours, s | Peer, s | Ratio |\n|---|---|---|---|")
    for row in sorted(ratios, key=ratios.__getitem__):
        medians = (f"{statistics.median(side[row]):.3g}" for side in (ours, peer))
        print("|", " | ".join([row, *medians, f"{ratios[row]:.2f}"]), "|")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.waits", description=__doc__)
    parser.add_argument("work", type=Path, help="keeps the models and exports, about 50 GB")
    parser.add_argument("--only", nargs="+", default=list(GROUPS), choices=GROUPS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    configs = Path(os.environ.get("ORTDIFFUSION_TEST_DATA", ""), "model-configs")
    if not configs.is_dir():
        parser.error("set ORTDIFFUSION_TEST_DATA as docs/development.md says")
    places = Places(configs, given.work.absolute())
    places.work.mkdir(parents=True, exist_ok=True)
    if given.run:
        rows = {}
        for row, rows[row] in getattr(GROUPS[given.run[0]], given.run[1])(places) or ():
            print(f"{given.run[1]}, {row}: {rows[row]:.3f} s", flush=True)
        (places.work / "rows.json").write_text(json.dumps(rows))
    else:
        compare(given.only, given.rounds, places)


if __name__ == "__main__":
    main()
