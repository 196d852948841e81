"""A benchmark's results as a table, JSON and a chart."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.speed.engines import ENGINES

Figures: TypeAlias = dict[str, float]

_COLUMNS = ("load_s", "step_s", "decode_s", "image_s", "private_gb", "resident_gb", "python_ms")


def report(rounds: dict[str, list[Figures]], setup: dict[str, Any], output: Path) -> None:
    medians = {
        name: {column: statistics.median(each[column] for each in runs) for column in runs[0]}
        for name, runs in rounds.items()
    }
    ours = [name for name in medians if ENGINES[name].is_ours]
    ratios = {
        f"{name} against {peer}": {
            "speed": medians[peer]["image_s"] / medians[name]["image_s"],
            "step_speed": medians[peer]["step_s"] / medians[name]["step_s"],
            "memory": medians[name]["resident_gb"] / medians[peer]["resident_gb"],
        }
        for name in ours
        for peer in medians
        if peer not in ours
    }
    print(f"{'':16}", *(f"{column:>12}" for column in _COLUMNS))
    for name, figures in medians.items():
        print(f"{name:16}", *(f"{figures.get(column, math.nan):12.2f}" for column in _COLUMNS))
    for pair, ratio in ratios.items():
        print(
            f"{pair}: image {{speed:.2f}}x, step {{step_speed:.2f}}x, memory {{memory:.0%}}".format(
                **ratio
            )
        )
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
