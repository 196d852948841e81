"""A benchmark's results as a table, JSON and a chart."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.speed.engines import ENGINES

Figures: TypeAlias = dict[str, float]

_COLUMNS = ("load_s", "step_s", "decode_s", "image_s", "cold_s", "private_gb", "resident_gb")


def report(rounds: dict[str, list[Figures]], setup: dict[str, Any], output: Path) -> None:
    medians = {
        name: {column: statistics.median(each[column] for each in runs) for column in runs[0]}
        for name, runs in rounds.items()
    }
    ours = [name for name in medians if ENGINES[name].provider]
    print(f"{setup['cpu']}, {setup['cores']} cores: {', '.join(setup['instructions'])}")
    print("Ceilings in each round, in billions of operations a second:", *setup["ceilings_gops"])
    print(f"{'':24}", *(f"{column:>11}" for column in _COLUMNS))
    for name, figures in medians.items():
        print(f"{name:24}", *(f"{figures.get(column, math.nan):11.2f}" for column in _COLUMNS))
    ratios = {}
    for name in ours:
        peers = [peer for peer in medians if peer not in ours]
        equals = [peer for peer in peers if ENGINES[peer].bits == ENGINES[name].bits]
        for column in ["step_s"] if setup["steps_only"] else ["image_s", "cold_s"]:
            times = {peer: medians[peer].get(column, math.nan) for peer in peers}
            rivals = (min(group, key=times.__getitem__) for group in (peers, equals) if group)
            for peer in dict.fromkeys(rivals if column in medians[name] else ()):
                pairs = zip(rounds[peer], rounds[name], strict=True)
                each = sorted(theirs[column] / own[column] for theirs, own in pairs)
                ratios[label := f"{name} against {peer}, {column}"] = each
                print(f"{label}: {statistics.median(each):.2f}x ({each[0]:.2f} to {each[-1]:.2f})")
    output.mkdir(parents=True, exist_ok=True)
    results = {"setup": setup, "medians": medians, "ratios": ratios, "rounds": rounds}
    (output / "speed.json").write_text(json.dumps(results, indent=2) + "\n")
    _chart(medians, ours, setup, output / "speed.png")


def _chart(medians: dict[str, Figures], ours: list[str], setup: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.4 * len(medians)), layout="constrained")
    figure.suptitle(f"{setup['model']}, {setup['side']} pixels, {setup['steps']} steps")
    panels = {"image_s": "Seconds an image" + (", projected" if setup["short"] else "")}
    if setup["steps_only"]:
        panels = {"step_s": "Seconds a step"}
    panels["resident_gb"] = "Peak resident GB"
    colours = ["tab:orange" if name in ours else "tab:gray" for name in medians]
    for axes, (column, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        bars = axes.barh(list(medians), [each[column] for each in medians.values()], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_xlabel(label)
        axes.margins(x=0.2)
        axes.invert_yaxis()
    figure.savefig(path)
