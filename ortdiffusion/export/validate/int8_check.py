"""Writing an int8 part until its real graph keeps within the bound on the held-out runs."""

import logging
import math
import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from ortdiffusion.export.measure.int8_selection import Selection
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.publish.parts import record_files, write_part
from ortdiffusion.export.reference.cases import Case
from ortdiffusion.export.validate import case_errors
from ortdiffusion.manifest import Manifest, Part

log = logging.getLogger(__name__)

# For the median call of each held-out run. They are few, so this leaves a margin to 4% for others.
HELD_OUT_BOUND = 0.035


@dataclass(frozen=True)
class Int8Writer:
    plan: Plan
    selections: dict[str, Selection]  # by part
    folder: Path
    scratch: Path

    def write(self, name: str) -> Part:
        """Write the part, with fewer int8 layers each time that it misses the bound."""
        selection = self.selections[name]
        while True:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            scheme = selection.scheme
            part = write_part(replace(self.plan, schemes={name: scheme}), name, self.folder, {})
            self.plan.manifest({name: part}).write(self.folder)
            log.info("Checking it on inputs that calibration didn't see")
            medians = self._median_calls(selection.held_out)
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
            "%s: %.0f%% of the work is int8, and %d sensitive layers stay in fp32. Expect a call "
            "to be off by about %.1f%% (%.1f%% to %.1f%% on new inputs).",
            *(name, 100 * scheme.share, selection.kept_in_fp32),
            *(100 * error for error in (expected, best, worst)),
        )
        if bits := scheme.activation_bits:
            log.info("%s: QDQ with %d-bit activations, in opset %d", name, bits, part.opset)
        if selection.has_too_few_bits:
            log.warning(
                "8-bit activations are too few for most of the %s, which stays in fp32. If your "
                "compiler takes them, use --activations 16, with the default --opset.",
                name,
            )
        elif not scheme.kinds:
            log.warning("No layer of the %s can be int8, so it is no faster than in fp32.", name)
        return replace(part, int8_error=round(expected, 4))

    def rewrite(self, case: Case, error: float, bound: float) -> bool:
        """Write a part that failed validation with fewer int8 layers, or return False."""
        selection = self.selections.get(case.part)
        if not (selection and selection.demote(case.inputs, error, bound)):
            return False
        log.info("Writing %s again, with more layers in fp32", case.part)
        manifest = Manifest.read(self.folder)
        record_files(manifest, self.folder, {case.part: self.write(case.part)}).write(self.folder)
        return True

    def _median_calls(self, runs: list[list[Case]]) -> list[tuple[float, Case]]:
        """Return each run's median call, with its error."""
        cases = [case for run in runs for case in run]
        errors = iter(case_errors(self.plan, cases, self.folder, self.scratch, "cpu"))
        medians = []
        for run in runs:
            found = [next(errors).overall for _ in run]
            median = statistics.median_high(found)
            medians.append((median, run[found.index(median)]))
        return medians
