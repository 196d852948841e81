"""Measuring how large each value gets in fp32, so that fp16 is used only where it is safe."""

import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ortdiffusion.arrays import Tensors
from ortdiffusion.export.measure import ControlRuns
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.plan import PartPlan, Plan, build_graph, scratch_plan
from ortdiffusion.export.precision.fp16 import report_peaks
from ortdiffusion.export.publish.parts import new_manifest, write_scratch_parts
from ortdiffusion.export.reference import examples
from ortdiffusion.export.reference.examples import PROMPTS, example_inputs, example_request
from ortdiffusion.export.reference.ort_process import largest_outputs, record, run_without_torch
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.messages import option, warn
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.onnxgraph.files import write_graph

log = logging.getLogger(__name__)

_PROMPTS = PROMPTS[0], PROMPTS[-1]  # a busy scene, and a subject on a plain ground
_CONTROL_CALLS = 8  # made-up ones, to cover most timesteps and modes


def measuring_parts(plan: Plan) -> list[str]:
    """Return the parts that measuring writes, and deletes again."""
    parts, recipe = plan.parts_needing("peaks"), plan.contents.recipe
    if recipe is None or plan.contents.are_text_encoders(_without_vae(plan, parts)):
        return parts
    return list(dict.fromkeys([*recipe.needs, *parts]))


def measure_peaks(
    plan: Plan, scratch: Path, runs: ControlRuns | None = None
) -> dict[str, dict[str, float]]:
    """Return, for each fp16 part, the largest magnitude of every value and weight."""
    parts = plan.parts_needing("peaks")
    if not parts:
        return {}
    log.info("Measuring the largest activations")
    # Unfused, to show attention's scores. Values have the same names as in the final graph.
    row, static = replace(plan.target, is_fused=False, cpu_layers=None), None
    finals = {name: build_graph(plan, plan.parts[name], plan.target) for name in parts}
    if plan.static and any("prompt_length" in graph.inputs for graph in finals.values()):
        width, height = (min(side, examples.QUICK_SIDE) for side in plan.size)
        static = replace(plan.static, width=width, height=height, batch=1)
    fp32 = replace(scratch_plan(plan, measuring_parts(plan), row), static=static)
    folder, inputs, recipe = scratch / "fp32", scratch / "inputs", plan.contents.recipe
    new_manifest(fp32, write_scratch_parts(fp32, folder)).write(folder)

    others = _without_vae(plan, parts)
    if recipe and set(recipe.needs) <= set(fp32.parts):
        # `trailing` starts at full noise, and four steps of it cover the whole range of timesteps.
        base = example_request(recipe, fp32.static, quick=True) | {"sampler": "euler"}
        base |= {} if recipe.training.fixed_times else {"steps": examples.STEPS}
        base |= {} if recipe.training.prediction == "flow" else {"schedule": "trailing"}
        requests = [base | {"prompt": text, "seed": seed} for seed, text in enumerate(_PROMPTS)]
        run_without_torch(scratch, record, folder, "cpu", requests, parts=others, to=inputs)
    elif runs:
        inputs = runs.watched[0][0].parents[1]
    else:
        for part in others:
            _save(_made_up_calls(fp32, fp32.parts[part]), inputs / part)
    for part in (part for part in parts if part not in others):
        vae = load_streaming(plan.parts[part].network)
        size = fp32.size if static else (examples.MEASURED_SIDE, examples.MEASURED_SIDE)
        calls = [examples.vae_inputs(plan, part, vae, [image], size) for image in examples.MEASURED]
        _save(calls, inputs / part)

    peaks = {}
    for part, final in finals.items():
        measured = build_graph(fp32, fp32.parts[part], fp32.target)
        values = _value_peaks(measured, folder / part, inputs / part, scratch)
        if fp32.parts[part].precision != "fp32":
            values |= _layer_peaks(values, measured, final)
        if part in others:
            values |= _at_own_size(plan, part, values, final)
        peaks[part] = values | {n: float(np.abs(w.load()).max()) for n, w in final.weights.items()}
    shutil.rmtree(folder)
    return peaks


def _without_vae(plan: Plan, parts: list[str]) -> list[str]:
    return [part for part in parts if plan.parts[part].network.role != "vae"]


def _made_up_calls(plan: Plan, part: PartPlan) -> list[Tensors]:
    if part is plan.part_taking_base:
        warn(
            "No export here could generate with this ControlNet, so fp16 rests on made-up inputs, "
            "and real ones may still overflow. If an image fails with NaN, export it again with "
            f"{option('base')}, or with {option('precision', 'fp32')}.",
            "precision",
        )
        calls = (example_inputs(plan, part, {}, seed) for seed in range(_CONTROL_CALLS))
        return list(map(part.network.reference.with_outliers, calls))
    if part.network.role != "prompt":
        warn(f"The {part.name} can't run real steps alone, so fp16 rests on random inputs.")
    return [example_inputs(plan, part, {})]


def _save(calls: list[Tensors], folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, call in enumerate(calls):
        np.savez(folder / f"{number}.npz", allow_pickle=False, **call)


def _value_peaks(graph: Graph, folder: Path, inputs: Path, scratch: Path) -> dict[str, float]:
    names = report_peaks(graph)
    stored = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.initializer
    probe = folder / "peaks.onnx"
    write_graph(graph.to_model(), list(stored), probe)
    found = run_without_torch(scratch, largest_outputs, probe, inputs=sorted(inputs.iterdir()))
    return dict(zip(names, found, strict=True))


def _at_own_size(plan: Plan, part: str, peaks: dict[str, float], graph: Graph) -> dict[str, float]:
    """Return the most that peaks can become from the measured size to the model's own."""
    growth = max(math.sqrt(math.prod(plan.size)) / examples.QUICK_SIDE, 1)
    growing = filter(plan.parts[part].network.grows_with_size, peaks.keys() - graph.inputs)
    return {name: peaks[name] * growth for name in growing}


def _layer_peaks(peaks: dict[str, float], measured: Graph, final: Graph) -> dict[str, float]:
    """Give the nodes of each linear layer its output's peak: in int8 the layer has other nodes."""
    outputs = {site.layer: peaks[site.y] for site in measured.sites}
    scopes = ((node.name, node.name.rpartition("/")[0]) for node in final.nodes)
    return {name: outputs[scope] for name, scope in scopes if scope in outputs}
