"""Real steps on the user's weights: some to find the layers' ranges, and others to judge them."""

import logging
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import Any, TypeAlias

import diffusers
import numpy as np
import torch

from ortdiffusion.export.measure.calibration_requests import (
    STEPS,
    calibration_requests,
    computed_pixels,
    pixels,
)
from ortdiffusion.export.measure.control_runs import ControlRuns, load_call
from ortdiffusion.export.measure.int8_selection import Selection
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.progress import Progress
from ortdiffusion.export.reference.cases import Case, reference_outputs
from ortdiffusion.export.reference.diffusers_pipeline import (
    decoder_input,
    reference_embeddings,
    reference_latents,
)
from ortdiffusion.export.reference.examples import example_request
from ortdiffusion.export.reference.torch_speed import reusing_memory
from ortdiffusion.manifest import GRAPH_FILE, VAE_DECODER
from ortdiffusion.runtime.arrays import Array, Tensors
from ortdiffusion.runtime.providers.resources import release_memory

log = logging.getLogger(__name__)

_Latents: TypeAlias = list[torch.Tensor]
_SPACINGS = ("linspace", "trailing")  # a run for each: together, seven timesteps from 999 to 0
_HELD_OUT_SPACING = "trailing"  # without timestep 0, which is ill-conditioned in fp32 too
_HELD_OUT_IMAGES = 1.25
_LARGE_MODEL_SIDE = 512  # a transformer's norms make its ranges much the same at any size
_LATE_SHIFT = 0.5
_PROBE_ROWS = 4
# A few steps draw softly and off scale. So the last of the decoder's inputs is brought to the unit
# variance of finished latents, and this much noise stands in for their texture.
_DETAIL = 0.3


def calibrate(plan: Plan, runs: ControlRuns | None = None) -> dict[str, Selection]:
    parts = plan.parts_needing("calibration")
    if not parts:
        return {}
    log.info("Calibrating int8 on real steps")
    if runs:
        with torch.no_grad(), reusing_memory():
            return {runs.part: _calibrate_controlnet(plan, runs)}
    assert plan.contents.denoiser is not None
    denoiser = plan.contents.denoiser.part  # whose runs give the decoder its inputs too
    with torch.no_grad():
        selections = {part: Selection(plan, part) for part in {denoiser, *parts}}
        with reusing_memory():  # not for the decoder, whose large maps would fragment the heap
            watched, held_out = _calibrate_denoiser(plan, selections[denoiser])
        if VAE_DECODER in parts:
            _calibrate_decoder(plan, selections[VAE_DECODER], watched, held_out)
    release_memory()
    return {part: selections[part] for part in parts}


def _calibrate_denoiser(plan: Plan, denoiser: Selection) -> tuple[_Latents, _Latents]:
    """Return the final latents of the watched runs, and of the held-out ones."""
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
        outputs = map(network.output_of, results, calls)
        pairs = zip((network.padded(call, sizes) for call in calls), outputs, strict=True)
        return latents, [Case(denoiser.part, GRAPH_FILE, x, {output: y}) for x, y in pairs]

    watched: _Latents = []
    calls = []
    with denoiser.watch.running():
        for number, spacing in enumerate(_SPACINGS):
            scheduler = _scheduler(plan, spacing, is_late=number > 0)
            latents, cases = draw(number, scheduler, watched[-1] if watched else None)
            watched.append(latents)
            calls += [case.inputs for case in cases]
    if denoiser.part in plan.parts_needing("calibration"):
        picked = [calls[n] for n in np.linspace(0, len(calls) - 1, _PROBE_ROWS).astype(int)]
        probe = {name: _stack([call[name][-1] for call in picked]) for name in calls[0]}
        denoiser.choose(probe, progress, probing)
    scheduler = _scheduler(plan, _HELD_OUT_SPACING, is_late=False)
    runs = [draw(number, scheduler, None) for number in range(len(watched), len(requests))]
    denoiser.held_out = _to_check(plan, [cases for _, cases in runs])
    return watched, [latents for latents, _ in runs]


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
    if choice.sampler == "lcm":  # which knows only its own timesteps
        return choice.reference
    if choice.training.prediction == "flow":
        # A few steps of its own end at much noise, so one run is shifted the other way.
        late = {"shift": _LATE_SHIFT, "use_dynamic_shifting": False}
        changes = late if is_late else {}
        return type(choice.reference).from_config(choice.reference.config, **changes)
    euler = diffusers.EulerDiscreteScheduler.from_config
    plain = {"use_karras_sigmas": False, "use_exponential_sigmas": False}
    return euler(choice.reference.config, timestep_spacing=spacing, **plain)


def _calibrate_decoder(
    plan: Plan, decoder: Selection, watched: _Latents, held_out: _Latents
) -> None:
    generator = torch.Generator().manual_seed(0)
    watched = list(torch.from_numpy(_stack([each.numpy() for each in watched])))
    areas = [each[0, 0].numel() for each in (*watched, *held_out)]
    probing = decoder.probe_work(len(watched), areas[0])
    progress = Progress(f"Calibrating the {VAE_DECODER}", sum(areas) + probing)

    def decoded(latents: _Latents) -> list[Case]:
        *soft, last = latents
        noise = torch.randn(last.shape, generator=generator)
        textured = last / last.std().clamp(min=1e-6) + noise * _DETAIL
        return [case(decoder_input(plan, each)) for each in (*soft, textured)]

    def case(latents: torch.Tensor) -> Case:
        inputs = {"latent_sample": latents.numpy()}
        with progress.following(decoder.module.decoder, latents[0, 0].numel(), calls=1):
            outputs = reference_outputs(decoder.network, decoder.module, inputs)
        release_memory()  # decoding is the peak of an export's memory
        return Case(VAE_DECODER, GRAPH_FILE, inputs, outputs)

    with decoder.watch.running():
        rows = [each.inputs["latent_sample"] for each in decoded(watched)]
    decoder.choose({"latent_sample": np.concatenate(rows)}, progress, probing)
    decoder.held_out = [[each] for each in decoded(held_out)]
