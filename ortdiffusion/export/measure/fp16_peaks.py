"""Measuring how large each value gets in fp32, so that fp16 is used only where it is safe."""

import dataclasses
import logging
import shutil
from pathlib import Path

import numpy as np
import onnx

from ortdiffusion.export.graph.writer import write_graph
from ortdiffusion.export.output.parts import write_part
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.precision.fp16 import report_peaks
from ortdiffusion.export.reference.examples import PROMPTS, example_inputs, example_request
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.manifest import GRAPH_FILE

log = logging.getLogger(__name__)

_STEPS = 4


def measuring_parts(plan: Plan) -> list[str]:
    """The parts that measuring writes, and deletes again."""
    parts, recipe = plan.parts_needing("peaks"), plan.contents.recipe
    if recipe is None or all(part.startswith("text_encoder") for part in parts):
        return parts
    return list(dict.fromkeys([*recipe.needs, *parts]))


def measure_peaks(plan: Plan, scratch: Path) -> dict[str, dict[str, float]]:
    """For each fp16 part, the largest magnitude of every value and weight."""
    parts = plan.parts_needing("peaks")
    if not parts:
        return {}
    log.info("Measuring activation ranges in fp32")
    # Unfused, to show attention's scores. Values have the same names as in the final graph.
    measuring = dataclasses.replace(
        plan.for_measuring(plan.options.target), variant="unfused", static=None
    )
    folder, inputs = scratch / "fp32", scratch / "inputs"
    recipe, needed = plan.contents.recipe, measuring_parts(plan)
    measuring.manifest({part: write_part(measuring, part, folder, {}) for part in needed}).write(
        folder
    )

    if recipe and set(recipe.needs) <= set(needed):
        # `trailing` starts at full noise, and four steps of it cover the whole range of timesteps.
        base = example_request(recipe, None, quick=True) | {"steps": _STEPS}
        base |= {"sampler": "euler", "schedule": "trailing"}
        requests = [base | {"prompt": text, "seed": seed} for seed, text in enumerate(PROMPTS[:2])]
        run_without_torch(
            "record",
            scratch,
            folder=folder,
            provider="cpu",
            requests=requests,
            parts=parts,
            to=inputs,
        )
    else:
        (part,) = parts
        (inputs / part).mkdir(parents=True)
        np.savez(
            inputs / part / "made-up.npz",
            allow_pickle=False,
            **example_inputs(measuring, part, {}),
        )
        if not part.startswith("text_encoder"):
            log.warning("A bare %s can't run real steps: ranges come from random inputs.", part)

    peaks = {part: _peaks(measuring, part, folder / part, inputs / part, scratch) for part in parts}
    shutil.rmtree(folder)
    return peaks


def _peaks(
    measuring: Plan, part: str, folder: Path, inputs: Path, scratch: Path
) -> dict[str, float]:
    graph = measuring.graph(part)
    names = report_peaks(graph)
    stored = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.initializer
    probe = folder / "peaks.onnx"
    write_graph(graph.to_model(), list(stored), probe)
    found = run_without_torch("measure", scratch, graph=probe, inputs=sorted(inputs.iterdir()))
    weights = {name: float(np.abs(weight.load()).max()) for name, weight in graph.weights.items()}
    return weights | dict(zip(names, found, strict=True))
