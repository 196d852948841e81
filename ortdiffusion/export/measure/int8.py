"""Calibrating int8 on real inputs: each layer's ranges, and which layers stay in floats."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from typing import Any, TypeVar

import diffusers
import numpy as np
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import ExportError
from ortdiffusion.export.layers import Module
from ortdiffusion.export.measure import ControlRuns, load_call
from ortdiffusion.export.networks.loading import load_streaming
from ortdiffusion.export.plan import (
    PartPlan,
    Plan,
    build_graph,
    example_sizes,
    qdq_candidates,
    runs_kernels,
)
from ortdiffusion.export.precision import calibrated, qdq
from ortdiffusion.export.precision.calibrated import Kind, Scheme, Watch, candidates, channels_last
from ortdiffusion.export.precision.kernels import simulate_attention
from ortdiffusion.export.reference import ProgressLog, examples, in_torch
from ortdiffusion.export.reference.examples import example_request, vae_inputs
from ortdiffusion.export.reference.in_torch import Case
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.runtime.engine.machine import release_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

ERROR_BUDGET = 0.033  # for a call, relative to its output
# The standard graph rounds more coarsely than the CPU kernels. Where they are what runs, it may be
# off by this many times as much.
FALLBACK_ALLOWANCE = 1.5
# 8-bit activations are too few if less than this much of the candidates' work can have them.
LEAST_8_BIT_SHARE = 0.5
_MARGIN = 0.9  # of a bound, to aim at
_LAST_BF16_MARGIN = 0.7  # which two repairs reach
_PROBE_COST = 8  # in plain calls: it rounds every weight, and runs each layer four times
_SPACINGS = ("linspace", "trailing")  # a run for each: together, seven timesteps from 999 to 0
_HELD_OUT_SPACING = "trailing"  # without timestep 0, which is ill-conditioned in fp32 too
_HELD_OUT_IMAGES = 1.25
_LARGE_MODEL_SIDE = 512  # a transformer's norms make its ranges much the same at any size
_LATE_SHIFT = 0.5
_PROBE_ROWS = 4
_OVERSHOOT = 2


class Selection:
    """A network whose weights stream from the checkpoint, and its layers that are to be int8."""

    def __init__(self, plan: Plan, part: PartPlan) -> None:
        self.part, self.network = part.name, part.network
        self.module = load_streaming(self.network)
        self.running = getattr(self.module, "decoder", self.module)  # what a call goes through
        in_torch.linear_layers_as_convolutions(self.module)
        self.on_kernels = runs_kernels(plan)
        self._candidates: dict[str, Kind]
        self._bits: list[int] = []  # for QDQ: the present bits of activations, then those to try
        if plan.target.is_standard:
            self._candidates = dict.fromkeys(qdq_candidates(self.network, part.method), "fixed")
            self._bits = plan.options.activation_bits
        else:
            foreign = self.network.foreign_prefixes
            self._candidates = candidates(self.network.skeleton, foreign, self.on_kernels)
        self._kinds = self._candidates
        self._probe: Tensors = {}
        self.watch = Watch(self.module, self._kinds)
        self.held_out: list[list[Case]] = []  # the calls of runs that `watch` didn't see
        self._margin = _MARGIN
        self._exact: set[str] = set()  # the modules that are in fp32, unless they are int8

    @property
    def scheme(self) -> Scheme:
        share = round(self._work(self._kinds) / self.watch.work.total(), 2)
        bits, exact = self._bits[0] if self._bits else None, self._exact - self._kinds.keys()
        return Scheme(self._kinds, self.watch.ranges, share, bits, exact)

    @property
    def has_too_few_bits(self) -> bool:
        is_few = self._work(self._kinds) < LEAST_8_BIT_SHARE * self._work(self._candidates)
        return is_few and self._bits[:1] == [8]

    @property
    def kept_in_floats(self) -> int:
        return len(self._candidates) - len(self._kinds)

    def probe_work(self, rows: int, area: float) -> float:
        """Return how many latents a plain call would take as long for as `choose` does."""
        return _PROBE_COST * rows * min(area, self.network.probe_side**2)

    def choose(self, inputs: Tensors, progress: ProgressLog | None = None, work: float = 1) -> None:
        """Keep the layers whose estimated error on these inputs fits the budget."""
        self._probe = inputs
        self._keep_within(self._squared_errors(inputs, progress, work), ERROR_BUDGET**2)
        self._widen_if_needed()

    def demote(self, inputs: Tensors, error: float, bound: float) -> bool:
        """Move the worst layers on these inputs to floats. Return False if none was left."""
        if not self._bits and (self._margin <= _LAST_BF16_MARGIN or not self._kinds):
            everything = {name for name, _ in self.network.skeleton.named_modules()}
            if self._exact != everything:  # bf16 may be at fault
                self._exact = everything
                return True
        if not self._kinds:
            return False
        errors = self._squared_errors(inputs)
        # The estimate says which layers are at fault, and the measured error by how much.
        estimate = float(torch.stack([*errors.values()]).sum(0).max())
        self._keep_within(errors, estimate * (self._margin * bound / error) ** 2)
        self._margin **= 2  # so that a misleading estimate costs only a few rounds
        self._widen_if_needed()
        return True

    def _widen_if_needed(self) -> None:
        if self.has_too_few_bits and self._bits[1:]:
            log.info("8-bit activations are too few for the %s, so it gets 16.", self.part)
            self._bits, self._kinds, self._margin = self._bits[1:], self._candidates, _MARGIN
            self.choose(self._probe)

    def _work(self, layers: Collection[str]) -> int:
        return sum(self.watch.work[name] for name in layers)

    def _rounding_errors(
        self, name: str, module: Module, x: torch.Tensor, y: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return the error of a layer's output in each graph that has to fit the budget."""
        if self._kinds[name] == "attention":  # which the standard graph leaves in fp32
            return [simulate_attention(module, x).sub_(y), torch.zeros(())]
        weight, bias, ranges = module.weight, module.bias, self.watch.ranges[name]
        if self._bits:
            simulated = qdq.round_layer(self._bits[0], weight, bias, ranges).simulate(module, x)
            return [simulated.sub_(y)]
        rounded = calibrated.round_layer(self._kinds[name], weight, bias, ranges)
        standard = rounded.simulate(module, x).sub_(y)
        if not self.on_kernels:
            return [standard]
        return [rounded.simulate_kernels(module, x).sub_(y), standard.div_(FALLBACK_ALLOWANCE)]

    def _keep_within(self, errors: dict[str, torch.Tensor], budget: float) -> None:
        """Spend the budget on the layers that give the most work for their error."""
        chosen, spent, work = {}, torch.zeros(1), self.watch.work
        for name in sorted(errors, key=lambda name: float(errors[name].max()) / work[name]):
            if (spent + errors[name]).max() < budget:
                chosen[name], spent = self._kinds[name], spent + errors[name]
        self._kinds = chosen
        # bf16 has about a fifth of int8's error, which for these is still much.
        self._exact |= {name for name, error in errors.items() if error.max() > ERROR_BUDGET**2}

    def _squared_errors(
        self, inputs: Tensors, progress: ProgressLog | None = None, work: float = 1
    ) -> dict[str, torch.Tensor]:
        # Sensitivity hardly depends on the size.
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        tensors = self.network.reference.cropped(tensors, self.network.probe_side)
        name = self.network.latents_input
        tensors[name] = tensors[name].clone().requires_grad_()

        def run() -> torch.Tensor:
            outputs = list(self.network.reference.run(self.module, tensors).values())
            least = self.network.least_residual
            return outputs[0] if least is None else _evenly_weighted(outputs, least)

        progress = progress or ProgressLog(f"Weighing the layers of the {self.part}", work)
        with progress.following(self.running, work, calls=2):  # forward, and then backward
            errors = _estimate_errors(self.module, run, self._kinds, self._rounding_errors)
        release_memory()
        if not all(error.isfinite().all() for error in errors.values()):
            raise ExportError(
                f"The {self.part} gives NaN or infinite values in torch, so the checkpoint itself "
                "is broken. Get it again."
            )
        return errors


def calibrate(plan: Plan, runs: ControlRuns | None) -> dict[str, Selection]:
    """Return the layers that become int8 in each part that needs calibration."""
    names = plan.parts_needing("calibration")
    if not names:
        return {}
    log.info("Calibrating int8 on real inputs")
    with torch.no_grad():
        selections = {name: Selection(plan, plan.parts[name]) for name in names}
        for selection in selections.values():
            if selection.network.role == "vae":
                _calibrate_decoder(plan, selection)
                continue
            with in_torch.reusing_memory():  # a decoder's large maps would fragment the heap
                if runs:
                    held_out = _calibrate_controlnet(selection, runs)
                else:
                    held_out = _calibrate_denoiser(plan, selection)
            if plan.target.is_standard:  # whose attention's scores take a gigabyte for two rows
                held_out = [list(starmap(_one_row, enumerate(run))) for run in held_out]
            selection.held_out = held_out
    release_memory()
    return selections


def _calibrate_denoiser(plan: Plan, denoiser: Selection) -> list[list[Case]]:
    """Choose the denoiser's layers, and return the calls of the held-out runs."""
    network, part = plan.contents.denoiser, plan.parts[denoiser.part]
    assert plan.contents.recipe and network
    base = example_request(plan.contents.recipe, plan.static, quick=False)
    if network.is_large and not plan.static:
        base |= {side: min(base[side], _LARGE_MODEL_SIDE) for side in ("width", "height")}
    base["steps"] = examples.measured_steps(plan.contents.recipe)
    requests = examples.calibration_requests(plan, base, len(_SPACINGS), _HELD_OUT_IMAGES)
    embeddings = in_torch.reference_embeddings(plan, requests)
    release_memory()
    (output, *_), sizes = build_graph(plan, part, plan.target).outputs, example_sizes(plan, part)

    downscale = plan.contents.downscale
    work = [examples.computed_pixels(request) / downscale**2 for request in requests]
    probing = denoiser.probe_work(_PROBE_ROWS, examples.area(base) / downscale**2)
    progress = ProgressLog(f"Calibrating the {denoiser.part}", sum(work) + probing)

    def run(number: int, scheduler: Any, known: torch.Tensor | None) -> tuple[Any, list[Case]]:
        results: list[Any] = []

        def note(module: Any, inputs: Any, result: Any) -> None:
            results.append(result)

        following = progress.following(denoiser.module, work[number], base["steps"])
        with following, denoiser.module.register_forward_hook(note):
            latents, calls = in_torch.reference_latents(
                plan, denoiser.module, requests[number], embeddings[number], scheduler, known
            )
        outputs = map(network.reference.output_of, results, calls)
        pairs = zip((network.reference.padded(call, sizes) for call in calls), outputs, strict=True)
        return latents, [Case(denoiser.part, GRAPH_FILE, x, {output: y}) for x, y in pairs]

    latents, calls = None, []
    with denoiser.watch.running():
        for number, spacing in enumerate(_SPACINGS):
            latents, cases = run(number, calibration_scheduler(plan, number > 0, spacing), latents)
            calls += [case.inputs for case in cases]
    picked = [calls[n] for n in np.linspace(0, len(calls) - 1, _PROBE_ROWS).astype(int)]
    probe = {name: _stack([call[name][-1] for call in picked]) for name in calls[0]}
    denoiser.choose(probe, progress, probing)
    scheduler = calibration_scheduler(plan, is_late=False)
    return [run(number, scheduler, None)[1] for number in range(len(_SPACINGS), len(requests))]


def _calibrate_controlnet(selection: Selection, runs: ControlRuns) -> list[list[Case]]:
    rows = runs.varied_rows(_PROBE_ROWS)
    probe = {name: _stack([row[name] for row in rows]) for name in rows[0]}
    return _calibrate_on(selection, probe, list(chain(*runs.watched)), runs.held_out, load_call)


def _calibrate_decoder(plan: Plan, decoder: Selection) -> None:
    watched, held_out = (
        [vae_inputs(plan, decoder.part, decoder.module, [image], size) for image, size in images]
        for images in examples.decoder_images(plan)
    )
    name = decoder.network.latents_input
    rows = [inputs[name] for inputs in watched[: len(examples.MEASURED)]]
    if plan.target.is_standard:  # whose fixed ranges must hold latents at high guidance too
        watched += [{name: row * _OVERSHOOT} for row in rows]
    probe, runs = {name: np.concatenate(rows)}, [[inputs] for inputs in held_out]
    decoder.held_out = _calibrate_on(decoder, probe, watched, runs, dict)


def _calibrate_on(
    selection: Selection,
    probe: Tensors,
    watched: list[T],
    held_out: list[list[T]],
    load: Callable[[T], Tensors],
) -> list[list[Case]]:
    """Choose the layers from calls whose inputs `load` gives, and return the held-out cases."""
    network, rows = selection.network, len(probe[selection.network.latents_input])

    def work(inputs: Tensors) -> int:
        return inputs[network.latents_input][:, 0].size

    probing = selection.probe_work(rows, work(probe) / rows)
    total = sum(work(load(call)) for call in chain(watched, *held_out)) + probing
    progress = ProgressLog(f"Calibrating the {selection.part}", total)

    def case(call: T) -> Case:
        inputs = load(call)
        with progress.following(selection.running, work(inputs), calls=1):
            outputs = in_torch.reference_outputs(network, selection.module, inputs)
        if network.role == "vae":  # decoding is the peak of an export's memory
            release_memory()
        return Case(selection.part, GRAPH_FILE, inputs, outputs)

    with selection.watch.running():
        for call in watched:
            case(call)
    selection.choose(probe, progress, probing)
    return [list(map(case, run)) for run in held_out]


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


def calibration_scheduler(plan: Plan, is_late: bool, spacing: str = _HELD_OUT_SPACING) -> Any:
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


def _evenly_weighted(residuals: list[torch.Tensor], least: float) -> torch.Tensor:
    """Join each row's residuals, so that all count the same unless they are tiny."""
    maps = [residual.flatten(1) for residual in residuals]
    sizes = torch.stack([rows.detach().square().mean(1, keepdim=True).sqrt() for rows in maps])
    sizes = sizes.maximum(least * sizes.amax(0))
    sizes = sizes.where(sizes > 0, 1)  # an untrained ControlNet gives only zeros
    pairs = zip(maps, sizes, strict=True)
    return torch.cat([rows / (size * rows.shape[1] ** 0.5) for rows, size in pairs], 1)


def _estimate_errors(
    root: Module,
    run: Callable[[], torch.Tensor],
    layers: Collection[str],
    rounding_errors: Callable[[str, Module, torch.Tensor, torch.Tensor], list[torch.Tensor]],
) -> dict[str, torch.Tensor]:
    """Return each layer's squared errors, relative to each row of the output of `run`.

    For a random direction `v`, the expected square of `v . output_error` is that error's squared
    length. To first order it is the gradient at a layer's output times the layer's own error, so
    one backward pass gives them all, if the input of `run` wants a gradient. The layers' errors
    are independent, so their squares add up.
    """
    errors: dict[str, torch.Tensor] = {}

    def on_forward(name: str, module: Module, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        y.requires_grad_()  # a layer that reads only the prompt has no input that wants one
        if name in errors:  # the backward pass runs each block again
            return
        with torch.no_grad():
            x, exact = (channels_last(module, values) for values in (inputs[0], y))
            own = [error.bfloat16() for error in rounding_errors(name, module, x, exact)]
        errors[name] = torch.zeros(len(own) * len(y))
        y.register_hook(partial(on_backward, name, module, own))

    def on_backward(
        name: str, module: Module, own: list[torch.Tensor], gradient: torch.Tensor
    ) -> None:
        # Channels are rounded apart, but one channel's errors may add up across the image.
        effects = [(channels_last(module, gradient) * error).flatten(1, -2).sum(1) for error in own]
        errors[name] = torch.cat(effects).square().sum(1)
        own.clear()

    root.enable_gradient_checkpointing()  # so that only one block's weights are held
    with ExitStack() as hooks, torch.enable_grad(), set_checkpoint_early_stop(False):
        for name in layers:
            module, hook = root.get_submodule(name), partial(on_forward, name)
            hooks.enter_context(module.register_forward_hook(hook, prepend=True))
        output = run()
        lengths = output.detach().flatten(1).norm(dim=1).clamp(min=1e-20)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        output.backward(direction / lengths.view(-1, *[1] * (output.ndim - 1)))
    return errors
