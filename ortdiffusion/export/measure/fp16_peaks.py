"""Measuring how large each value gets in fp32, so that fp16 is used only where it is safe."""

import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ortdiffusion.arrays import Tensors
from ortdiffusion.export.measure.control_runs import ControlRuns
from ortdiffusion.export.models.controlnet import ControlNet
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.precision.fp16 import report_peaks
from ortdiffusion.export.publish.parts import write_part
from ortdiffusion.export.reference.examples import (
    MEASURED,
    MEASURED_SIDE,
    PROMPTS,
    QUICK_SIDE,
    example_inputs,
    example_request,
    picture_inputs,
)
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.onnxgraph.files import write_graph

log = logging.getLogger(__name__)

_STEPS = 4
_PROMPTS = PROMPTS[0], PROMPTS[-1]  # a busy scene, and a subject on a plain ground
_CONTROL_CALLS = 8  # made-up ones, to cover most timesteps and modes


def measuring_parts(plan: Plan) -> list[str]:
    """Return the parts that measuring writes, and deletes again."""
    parts, recipe = plan.parts_needing("peaks"), plan.contents.recipe
    if recipe is None or plan.contents.are_text_encoders(_without_vae(plan, parts)):
        return parts
    return list(dict.fromkeys([*recipe.needs, *parts]))


def _without_vae(plan: Plan, parts: list[str]) -> list[str]:
    return [part for part in parts if plan.contents.networks[part].role != "vae"]


def measure_peaks(
    plan: Plan, scratch: Path, runs: ControlRuns | None = None
) -> dict[str, dict[str, float]]:
    """Return, for each fp16 part, the largest magnitude of every value and weight."""
    parts = plan.parts_needing("peaks")
    if not parts:
        return {}
    log.info("Measuring the largest activations")
    # Unfused, to show attention's scores. Values have the same names as in the final graph.
    fp32 = replace(plan.for_measuring(plan.options.target), variant="unfused", static=None)
    if plan.static and any("prompt_length" in plan.graph(part).inputs for part in parts):
        width, height = (min(side, QUICK_SIDE) for side in (plan.static.width, plan.static.height))
        fp32 = replace(fp32, static=replace(plan.static, width=width, height=height, batch=1))
    folder, inputs = scratch / "fp32", scratch / "inputs"
    recipe, needed = plan.contents.recipe, measuring_parts(plan)
    fp32.manifest({part: write_part(fp32, part, folder, {}) for part in needed}).write(folder)

    others = _without_vae(plan, parts)
    if recipe and set(recipe.needs) <= set(needed):
        # `trailing` starts at full noise, and four steps of it cover the whole range of timesteps.
        base = example_request(recipe, fp32.static, quick=True) | {"sampler": "euler"}
        base |= {} if recipe.training.fixed_times else {"steps": _STEPS}
        base |= {} if recipe.training.prediction == "flow" else {"schedule": "trailing"}
        requests = [base | {"prompt": text, "seed": seed} for seed, text in enumerate(_PROMPTS)]
        job = {"folder": folder, "provider": "cpu", "requests": requests, "parts": others}
        run_without_torch("record", scratch, **job, to=inputs)
    elif runs:
        inputs = runs.watched[0][0].parents[1]
    else:
        for part in others:
            _make_up_inputs(fp32, part, inputs / part)
    _save_pictures(fp32, [part for part in parts if part not in others], inputs)

    peaks = {}
    for part in parts:
        measured, final = fp32.graph(part), plan.graph(part)
        values = _value_peaks(measured, folder / part, inputs / part, scratch)
        if fp32.precision_of(part) != "fp32":
            values |= _layer_peaks(values, measured, final)
        if part in others:
            values |= _at_own_size(plan, part, values, final)
        peaks[part] = values | {n: float(np.abs(w.load()).max()) for n, w in final.weights.items()}
    shutil.rmtree(folder)
    return peaks


def _save_pictures(plan: Plan, halves: list[str], folder: Path) -> None:
    size = (plan.static.width, plan.static.height) if plan.static else (MEASURED_SIDE,) * 2
    for part in halves:
        vae = load_streaming(plan.contents.networks[part])
        calls = [picture_inputs(plan, part, vae, [picture], size) for picture in MEASURED]
        _save(calls, folder / part)


def _make_up_inputs(plan: Plan, part: str, folder: Path) -> None:
    network = plan.contents.networks[part]
    calls = [example_inputs(plan, part, {})]
    if isinstance(network, ControlNet):
        calls += [example_inputs(plan, part, {}, seed) for seed in range(1, _CONTROL_CALLS)]
        calls = list(map(network.reference.with_outliers, calls))
        log.warning(
            "No export here could draw with this ControlNet, so fp16 rests on made-up inputs, and "
            "real ones may still overflow. If a picture fails with NaN, export it again with "
            "--base MODEL, or with --precision fp32."
        )
    elif not plan.contents.are_text_encoders([part]):
        log.warning("The %s can't run real steps alone, so fp16 rests on random inputs.", part)
    _save(calls, folder)


def _save(calls: list[Tensors], folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, call in enumerate(calls):
        np.savez(folder / f"{number}.npz", allow_pickle=False, **call)


def _value_peaks(graph: Graph, folder: Path, inputs: Path, scratch: Path) -> dict[str, float]:
    names = report_peaks(graph)
    stored = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.initializer
    probe = folder / "peaks.onnx"
    write_graph(graph.to_model(), list(stored), probe)
    found = run_without_torch("measure", scratch, graph=probe, inputs=sorted(inputs.iterdir()))
    return dict(zip(names, found, strict=True))


def _at_own_size(plan: Plan, part: str, peaks: dict[str, float], graph: Graph) -> dict[str, float]:
    """Return the most that peaks can become from the measured size to the model's own."""
    size = (plan.static.width, plan.static.height) if plan.static else plan.contents.size
    growth, network = max(math.sqrt(math.prod(size)) / QUICK_SIDE, 1), plan.contents.networks[part]
    growing = filter(network.grows_with_size, peaks.keys() - graph.inputs)
    return {name: peaks[name] * growth for name in growing}


def _layer_peaks(peaks: dict[str, float], measured: Graph, final: Graph) -> dict[str, float]:
    """Give the nodes of each linear layer its output's peak: in int8 the layer has other nodes."""
    outputs = {site.layer: peaks[site.y] for site in measured.sites}
    scopes = ((node.name, node.name.rpartition("/")[0]) for node in final.nodes)
    return {name: outputs[scope] for name, scope in scopes if scope in outputs}
