"""Choosing the layers of a network that become int8, and moving the worst back to fp32."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from ortdiffusion.errors import ExportError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.streaming import load_module
from ortdiffusion.export.precision.int8.calibrated import Scheme
from ortdiffusion.export.precision.int8.rounding import Kind, candidates, round_layer
from ortdiffusion.export.precision.int8.statistics import Ranges, Watch, channels_last
from ortdiffusion.export.reference.cases import Case
from ortdiffusion.runtime.arrays import Tensors

ERROR_BUDGET = 0.033  # for a call, relative to its output
# Sensitivity hardly depends on the size, so it is measured on this many latents a side.
_PROBE_SIDES = {"sample": 32, "latent_sample": 16}


class Selection:
    """A network whose weights stream from the checkpoint, and its layers that are to be int8."""

    def __init__(self, part: str, network: Network) -> None:
        self.part, self.network = part, network
        first_layer = next(iter(network.shapes())).rpartition(".")[0]
        kept = first_layer if network.role == "step" else None
        self.module = load_module(network.make_skeleton, network.read, streams=True, kept=kept)
        self._kinds = candidates(network.skeleton, network.foreign_prefixes)
        self._candidates = len(self._kinds)
        self.watch = Watch(self.module, self._kinds)
        self.held_out: list[list[Case]] = []  # the calls of runs that `watch` didn't see
        self._margin = 0.9

    @property
    def scheme(self) -> Scheme:
        work = self.watch.work
        share = round(sum(work[name] for name in self._kinds) / work.total(), 2)
        return Scheme(self._kinds, self.watch.ranges, share)

    @property
    def kept_in_fp32(self) -> int:
        return self._candidates - len(self._kinds)

    def choose(self, inputs: Tensors) -> None:
        """Keep the layers whose estimated error on these inputs fits the budget."""
        self._keep_within(self._squared_errors(inputs), ERROR_BUDGET**2)

    def demote(self, inputs: Tensors, error: float, bound: float) -> bool:
        """Move the worst layers on these inputs to fp32. Return False if none was left."""
        if not self._kinds:
            return False
        errors = self._squared_errors(inputs)
        # The estimate says which layers are at fault, and the measured error by how much.
        estimate = float(torch.stack([*errors.values()]).sum(0).max())
        self._keep_within(errors, estimate * (self._margin * bound / error) ** 2)
        self._margin **= 2  # so that a misleading estimate costs only a few rounds
        return True

    def _keep_within(self, errors: dict[str, torch.Tensor], budget: float) -> None:
        """Spend the budget on the layers that give the most work for their error."""
        chosen, spent, work = {}, torch.zeros(1), self.watch.work
        for name in sorted(errors, key=lambda name: float(errors[name].max()) / work[name]):
            if (spent + errors[name]).max() < budget:
                chosen[name], spent = self._kinds[name], spent + errors[name]
        self._kinds = chosen

    def _squared_errors(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        for name in _PROBE_SIDES.keys() & tensors.keys():
            side = _PROBE_SIDES[name]
            tensors[name] = tensors[name][..., :side, :side].clone().requires_grad_()

        def run() -> torch.Tensor:
            (output,) = self.network.run_reference(self.module, tensors).values()
            return output

        errors = _estimate_errors(self.module, run, self._kinds, self.watch.ranges)
        if not all(each.isfinite().all() for each in errors.values()):
            raise ExportError(
                f"The {self.part} gives NaN or infinite values in torch, so the checkpoint itself "
                "is broken. Get it again."
            )
        return errors


def _estimate_errors(
    root: Module, run: Callable[[], torch.Tensor], kinds: dict[str, Kind], ranges: dict[str, Ranges]
) -> dict[str, torch.Tensor]:
    """Return each layer's squared error, relative to each row of the output of `run`.

    For a random direction `v`, the expected square of `v . output_error` is that error's squared
    length. To first order it is the gradient at a layer's output times the layer's own error, so
    one backward pass gives them all, if the input of `run` wants a gradient. The layers' errors
    are independent, so their squares add up.
    """
    errors: dict[str, torch.Tensor] = {}

    def on_forward(name: str, module: Module, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        if name in errors:  # the backward pass runs each block again
            return
        with torch.no_grad():
            rounded = round_layer(kinds[name], module.weight, module.bias, ranges[name])
            own = rounded.simulate(channels_last(module, inputs[0])) - channels_last(module, y)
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
        for name in kinds:
            module, hook = root.get_submodule(name), partial(on_forward, name)
            hooks.enter_context(module.register_forward_hook(hook, prepend=True))
        output = run()
        lengths = output.detach().flatten(1).norm(dim=1).clamp(min=1e-20)[:, None, None, None]
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        output.backward(direction / lengths)
    return errors
