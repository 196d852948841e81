"""Real steps on the user's weights: some to find the layers' ranges, and others to judge them."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.errors import ExportError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.measure.control_runs import ControlRuns, load_call
from ortdiffusion.export.plan import Plan
from ortdiffusion.export.precision import qdq
from ortdiffusion.export.precision.calibrated import Scheme
from ortdiffusion.export.precision.rounding import (
    Kind,
    Watch,
    candidates,
    channels_last,
    round_layer,
)
from ortdiffusion.export.reference import Progress
from ortdiffusion.export.reference.examples import (
    MEASURED,
    STEPS,
    calibration_requests,
    computed_pixels,
    decoder_pictures,
    example_request,
    picture_inputs,
    pixels,
)
from ortdiffusion.export.reference.in_torch import (
    Case,
    linear_layers_as_convolutions,
    reference_embeddings,
    reference_latents,
    reference_outputs,
    reusing_memory,
)
from ortdiffusion.manifest import GRAPH_FILE
from ortdiffusion.runtime.engine.machine import release_memory

log = logging.getLogger(__name__)


ERROR_BUDGET = 0.033  # for a call, relative to its output
# 8-bit activations are too few if less than this much of the candidates' work can have them.
LEAST_8_BIT_SHARE = 0.5
_MARGIN = 0.9  # of a bound, to aim at
_PROBE_COST = 8  # in plain calls: it rounds every weight, and runs each layer four times


class Selection:
    """A network whose weights stream from the checkpoint, and its layers that are to be int8."""

    def __init__(self, plan: Plan, part: str) -> None:
        self.part, self.network = part, plan.contents.networks[part]
        self.module = self.network.load_streaming()
        linear_layers_as_convolutions(self.module)
        self._candidates: dict[str, Kind] = (
            dict.fromkeys(plan.qdq_candidates(part), "fixed")
            if plan.is_portable
            else candidates(self.network.skeleton, self.network.foreign_prefixes)
        )
        # For QDQ: the present bits of activations, then those to turn to.
        self._bits = plan.options.activation_bits if plan.is_portable else []
        self._kinds = self._candidates
        self._probe: Tensors = {}
        self.watch = Watch(self.module, self._kinds)
        self.held_out: list[list[Case]] = []  # the calls of runs that `watch` didn't see
        self._margin = _MARGIN

    @property
    def scheme(self) -> Scheme:
        share = round(self._work(self._kinds) / self.watch.work.total(), 2)
        return Scheme(self._kinds, self.watch.ranges, share, *self._bits[:1])

    @property
    def has_too_few_bits(self) -> bool:
        is_few = self._work(self._kinds) < LEAST_8_BIT_SHARE * self._work(self._candidates)
        return is_few and self._bits[:1] == [8]

    @property
    def kept_in_fp32(self) -> int:
        return len(self._candidates) - len(self._kinds)

    def probe_work(self, rows: int, area: float) -> float:
        """Return how many latents a plain call would take as long for as `choose` does."""
        return _PROBE_COST * rows * min(area, self.network.probe_side**2)

    def choose(self, inputs: Tensors, progress: Progress | None = None, work: float = 1) -> None:
        """Keep the layers whose estimated error on these inputs fits the budget."""
        self._probe = inputs
        self._keep_within(self._squared_errors(inputs, progress, work), ERROR_BUDGET**2)
        self._widen_if_needed()

    def demote(self, inputs: Tensors, error: float, bound: float) -> bool:
        """Move the worst layers on these inputs to fp32. Return False if none was left."""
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

    def _simulate(self, name: str, module: Module, x: torch.Tensor) -> torch.Tensor:
        given = module.weight, module.bias, self.watch.ranges[name]
        if self._bits:
            return qdq.round_layer(self._bits[0], *given).simulate(module, x)
        return round_layer(self._kinds[name], *given).simulate(x)

    def _keep_within(self, errors: dict[str, torch.Tensor], budget: float) -> None:
        """Spend the budget on the layers that give the most work for their error."""
        chosen, spent, work = {}, torch.zeros(1), self.watch.work
        for name in sorted(errors, key=lambda name: float(errors[name].max()) / work[name]):
            if (spent + errors[name]).max() < budget:
                chosen[name], spent = self._kinds[name], spent + errors[name]
        self._kinds = chosen

    def _squared_errors(
        self, inputs: Tensors, progress: Progress | None = None, work: float = 1
    ) -> dict[str, torch.Tensor]:
        # Sensitivity hardly depends on the size.
        tensors = self.network.cropped({n: torch.tensor(values) for n, values in inputs.items()})
        name = self.network.latents_input
        tensors[name] = tensors[name].clone().requires_grad_()

        def run() -> torch.Tensor:
            outputs = list(self.network.run_reference(self.module, tensors).values())
            least = self.network.least_residual
            return outputs[0] if least is None else _evenly_weighted(outputs, least)

        progress = progress or Progress(f"Weighing the layers of the {self.part}", work)
        running = getattr(self.module, "decoder", self.module)
        with progress.following(running, work, calls=2):  # the backward pass runs each block again
            errors = _estimate_errors(self.module, run, self._kinds, self._simulate)
        release_memory()
        if not all(each.isfinite().all() for each in errors.values()):
            raise ExportError(
                f"The {self.part} gives NaN or infinite values in torch, so the checkpoint itself "
                "is broken. Get it again."
            )
        return errors


def _evenly_weighted(residuals: list[torch.Tensor], least: float) -> torch.Tensor:
    """Join each row's residuals, so that all count the same unless they are tiny."""
    rows = [each.flatten(1) for each in residuals]
    sizes = torch.stack([each.detach().square().mean(1, keepdim=True).sqrt() for each in rows])
    sizes = sizes.maximum(least * sizes.amax(0))
    sizes = sizes.where(sizes > 0, 1)  # an untrained ControlNet gives only zeros
    pairs = zip(rows, sizes, strict=True)
    return torch.cat([each / (size * each.shape[1] ** 0.5) for each, size in pairs], 1)


def _estimate_errors(
    root: Module,
    run: Callable[[], torch.Tensor],
    layers: Collection[str],
    simulate: Callable[[str, Module, torch.Tensor], torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Return each layer's squared error, relative to each row of the output of `run`.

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
            rounded = simulate(name, module, channels_last(module, inputs[0]))
            own = rounded.sub_(channels_last(module, y))
        errors[name] = torch.zeros(len(y))
        y.register_hook(partial(on_backward, name, module, [own.bfloat16()]))

    def on_backward(
        name: str, module: Module, own: list[torch.Tensor], gradient: torch.Tensor
    ) -> None:
        # Channels are rounded apart, but one channel's errors may add up across the picture.
        effects = (channels_last(module, gradient) * own.pop()).flatten(1, -2).sum(1)
        errors[name] = effects.square().sum(1)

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
        outputs = map(network.output_of, results, calls)
        pairs = zip((network.padded(call, sizes) for call in calls), outputs, strict=True)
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
