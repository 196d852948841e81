"""Writing an int8 part until its real graph keeps within the bound on the held-out runs."""

import dataclasses
import logging
import math
import shutil
import statistics
from pathlib import Path

from ortdiffusion.export.measure.int8_selection import Selection
from ortdiffusion.export.output.parts import record_files, write_part
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.reference.cases import Case
from ortdiffusion.export.validation.validate import case_errors
from ortdiffusion.manifest import Manifest, Part

log = logging.getLogger(__name__)

# For the median call of each held-out run. They are few, so this leaves a margin to 4% for others.
HELD_OUT_BOUND = 0.035


def write_checked(plan: Plan, selection: Selection, folder: Path, scratch: Path) -> Part:
    """Write the part, with fewer int8 layers each time that it misses the bound."""
    name = selection.part
    while True:
        shutil.rmtree(folder / name, ignore_errors=True)
        scheme = selection.scheme
        part = write_part(dataclasses.replace(plan, schemes={name: scheme}), name, folder, {})
        plan.manifest({name: part}).write(folder)
        log.info("Checking it on runs that calibration didn't see")
        medians = _median_calls(plan, selection.held_out, folder, scratch)
        worst, case = max(medians, key=lambda pair: pair[0])
        if worst <= HELD_OUT_BOUND or not selection.demote(case.inputs, worst, HELD_OUT_BOUND):
            break
        log.info(
            "Writing %s again, with more layers in fp32: it is off by %.1f%% on new inputs",
            *(name, 100 * worst),
        )
    best = min(error for error, _ in medians)
    expected = math.sqrt(best * worst)  # the least factor from any run
    log.info(
        "%s: %.0f%% of the work is int8, and %d sensitive layers stay in fp32. Expect a call to "
        "be off by about %.1f%% (%.1f%% to %.1f%% with new prompts and sizes).",
        *(name, 100 * scheme.share, selection.kept_in_fp32),
        *(100 * error for error in (expected, best, worst)),
    )
    if not scheme.kinds:
        log.warning("No layer of the %s can be int8, so it is no faster than in fp32.", name)
    return dataclasses.replace(part, int8_error=round(expected, 4))


def rewrite_part(
    plan: Plan,
    selections: dict[str, Selection],
    folder: Path,
    scratch: Path,
    case: Case,
    error: float,
    bound: float,
) -> bool:
    """Write a part that failed validation again, with fewer int8 layers. False if it has none."""
    selection = selections.get(case.part)
    if not (selection and selection.demote(case.inputs, error, bound)):
        return False
    log.info("Writing %s again, with more layers in fp32", case.part)
    manifest = Manifest.read(folder)
    parts = {case.part: write_checked(plan, selection, folder, scratch)}
    record_files(manifest, folder, parts).write(folder)
    return True


def _median_calls(
    plan: Plan, runs: list[list[Case]], folder: Path, scratch: Path
) -> list[tuple[float, Case]]:
    """Return each run's median call, with its error.

    Not the worst: a call at timestep 0 is ill-conditioned in fp32 too, and barely moves the image.
    """
    errors = iter(case_errors(plan, [case for run in runs for case in run], folder, scratch, "cpu"))
    medians = []
    for run in runs:
        found = [next(errors) for _ in run]
        median = statistics.median_high(found)
        medians.append((median, run[found.index(median)]))
    return medians
