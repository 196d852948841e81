"""Choosing the layers of a network that become int8, and moving the worst back to fp32."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import ExportError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.loading import load_streaming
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
from ortdiffusion.export.progress import Progress
from ortdiffusion.export.reference.cases import Case
from ortdiffusion.export.reference.diffusers_pipeline import linear_layers_as_convolutions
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
        self.module = load_streaming(self.network)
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
        tensors = {n: torch.tensor(values) for n, values in inputs.items()}
        tensors = self.network.reference.cropped(tensors, self.network.probe_side)
        name = self.network.latents_input
        tensors[name] = tensors[name].clone().requires_grad_()

        def run() -> torch.Tensor:
            outputs = list(self.network.reference.run(self.module, tensors).values())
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
