"""Real steps on the user's weights: some to find the layers' ranges, and others to judge them."""

import logging
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.export.measure.calibration_requests import (
    STEPS,
    calibration_requests,
    computed_pixels,
    decoder_pictures,
    pixels,
)
from ortdiffusion.export.measure.control_runs import ControlRuns, load_call
from ortdiffusion.export.measure.int8_selection import Selection
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.progress import Progress
from ortdiffusion.export.reference.cases import Case, reference_outputs
from ortdiffusion.export.reference.diffusers_pipeline import (
    reference_embeddings,
    reference_latents,
    reusing_memory,
)
from ortdiffusion.export.reference.examples import MEASURED, example_request, picture_inputs
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.runtime.engine.machine import release_memory

log = logging.getLogger(__name__)

_SPACINGS = ("linspace", "trailing")  # a run for each: together, seven timesteps from 999 to 0
_HELD_OUT_SPACING = "trailing"  # without timestep 0, which is ill-conditioned in fp32 too
_HELD_OUT_IMAGES = 1.25
_LARGE_MODEL_SIDE = 512  # a transformer's norms make its ranges much the same at any size
_LATE_SHIFT = 0.5
_PROBE_ROWS = 4
_OVERSHOOT = 2


def calibrate(plan: Plan, runs: ControlRuns | None = None) -> dict[str, Selection]:
    parts = plan.parts_needing("calibration")
    if not parts:
        return {}
    log.info("Calibrating int8 on real inputs")
    if runs:
        with torch.no_grad(), reusing_memory():
            return {runs.part: _calibrate_controlnet(plan, runs)}
    with torch.no_grad():
        selections = {part: Selection(plan, part) for part in parts}
        for selection in selections.values():
            if selection.network.role == "vae":
                _calibrate_decoder(plan, selection)
            else:
                with reusing_memory():  # a decoder's large maps would fragment the heap
                    _calibrate_denoiser(plan, selection)
    release_memory()
    return selections


def _calibrate_denoiser(plan: Plan, denoiser: Selection) -> None:
    network = plan.contents.denoiser
    assert plan.contents.recipe and network
    base = example_request(plan.contents.recipe, plan.static, quick=False)
    if network.is_large and not plan.static:
        base |= {side: min(base[side], _LARGE_MODEL_SIDE) for side in ("width", "height")}
    base["steps"] = len(plan.contents.recipe.training.fixed_times or ()) or STEPS
    requests = calibration_requests(plan, base, len(_SPACINGS), _HELD_OUT_IMAGES)
    embeddings = reference_embeddings(plan, requests)
    release_memory()
    (output, *_), sizes = plan.graph(denoiser.part).outputs, plan.example_sizes(denoiser.part)

    downscale = plan.contents.downscale
    work = [computed_pixels(request) / downscale**2 for request in requests]
    probing = denoiser.probe_work(_PROBE_ROWS, pixels(base) / downscale**2)
    progress = Progress(f"Calibrating the {denoiser.part}", sum(work) + probing)

    def draw(number: int, scheduler: Any, known: torch.Tensor | None) -> tuple[Any, list[Case]]:
        results: list[Any] = []

        def note(module: Any, inputs: Any, result: Any) -> None:
            results.append(result)

        following = progress.following(denoiser.module, work[number], base["steps"])
        with following, denoiser.module.register_forward_hook(note):
            given = (requests[number], embeddings[number], scheduler, known)
            latents, calls = reference_latents(plan, denoiser.module, *given)
        outputs = map(network.reference.output_of, results, calls)
        pairs = zip((network.reference.padded(call, sizes) for call in calls), outputs, strict=True)
        return latents, [Case(denoiser.part, GRAPH_FILE, x, {output: y}) for x, y in pairs]

    latents, calls = None, []
    with denoiser.watch.running():
        for number, spacing in enumerate(_SPACINGS):
            latents, cases = draw(number, _scheduler(plan, spacing, is_late=number > 0), latents)
            calls += [case.inputs for case in cases]
    picked = [calls[n] for n in np.linspace(0, len(calls) - 1, _PROBE_ROWS).astype(int)]
    probe = {name: _stack([call[name][-1] for call in picked]) for name in calls[0]}
    denoiser.choose(probe, progress, probing)
    scheduler = _scheduler(plan, _HELD_OUT_SPACING, is_late=False)
    runs = [draw(number, scheduler, None) for number in range(len(_SPACINGS), len(requests))]
    denoiser.held_out = _to_check(plan, [cases for _, cases in runs])


def _calibrate_controlnet(plan: Plan, runs: ControlRuns) -> Selection:
    selection = Selection(plan, runs.part)
    network, module = selection.network, selection.module

    def work(call: Tensors) -> int:
        return call[network.latents_input][:, 0].size

    every = chain(*runs.watched, *runs.held_out)
    rows = runs.varied_rows(_PROBE_ROWS)
    probe = {name: _stack([row[name] for row in rows]) for name in rows[0]}
    probing = selection.probe_work(_PROBE_ROWS, work(probe) / _PROBE_ROWS)
    total = sum(work(load_call(path)) for path in every) + probing
    progress = Progress(f"Calibrating the {runs.part}", total)

    def case(path: Path) -> Case:
        inputs = load_call(path)
        with progress.following(module, work(inputs), calls=1):
            return Case(runs.part, GRAPH_FILE, inputs, reference_outputs(network, module, inputs))

    with selection.watch.running():
        for path in chain(*runs.watched):
            case(path)
    selection.choose(probe, progress, probing)
    selection.held_out = _to_check(plan, [list(map(case, run)) for run in runs.held_out])
    return selection


def _to_check(plan: Plan, runs: list[list[Case]]) -> list[list[Case]]:
    """Cut a portable graph's calls to one row. Its attention's scores take a gigabyte for two."""
    return [list(starmap(_one_row, enumerate(run))) for run in runs] if plan.is_portable else runs


def _one_row(step: int, call: Case) -> Case:
    """Return a row of a call: the prompt's and the negative prompt's in turn."""
    inputs, expected = (
        {name: values[[step % len(values)]] for name, values in tensors.items()}
        for tensors in (call.inputs, call.expected)
    )
    return replace(call, inputs=inputs, expected=expected)


def _stack(rows: list[Array]) -> Array:
    """Stack rows, cropped to the smallest. Unpadded prompts differ, and so may two runs' sizes."""
    common = tuple(map(slice, np.min([row.shape for row in rows], 0)))
    return np.stack([row[common] for row in rows])


def _scheduler(plan: Plan, spacing: str, is_late: bool) -> Any:
    choice = plan.contents.scheduler
    assert choice
    if choice.is_few_step:  # which knows only its own timesteps
        return choice.reference
    if choice.training.prediction == "flow":
        # A few steps of its own end at much noise, so one run is shifted the other way.
        late = {"shift": _LATE_SHIFT, "use_dynamic_shifting": False}
        changes = late if is_late else {}
        return type(choice.reference).from_config(choice.reference.config, **changes)
    euler = diffusers.EulerDiscreteScheduler.from_config
    plain = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
    return euler(choice.reference.config, timestep_spacing=spacing, **plain)


def _calibrate_decoder(plan: Plan, decoder: Selection) -> None:
    watched, held_out = (
        [picture_inputs(plan, decoder.part, decoder.module, [each], size) for each, size in sized]
        for sized in decoder_pictures(plan)
    )
    name = decoder.network.latents_input
    if plan.is_portable:  # whose fixed ranges must also hold a denoiser's latents at high guidance
        watched += [{name: inputs[name] * _OVERSHOOT} for inputs in watched[: len(MEASURED)]]
    areas = [inputs[name][0, 0].size for inputs in (*watched, *held_out)]
    probing = decoder.probe_work(len(MEASURED), areas[0])
    progress = Progress(f"Calibrating the {decoder.part}", sum(areas) + probing)

    def case(inputs: Tensors) -> Case:
        with progress.following(decoder.module.decoder, inputs[name][0, 0].size, calls=1):
            outputs = reference_outputs(decoder.network, decoder.module, inputs)
        release_memory()  # decoding is the peak of an export's memory
        return Case(decoder.part, GRAPH_FILE, inputs, outputs)

    with decoder.watch.running():
        rows = [case(inputs).inputs[name] for inputs in watched]
    decoder.choose({name: np.concatenate(rows[: len(MEASURED)])}, progress, probing)
    decoder.held_out = [[case(inputs)] for inputs in held_out]
