"""Choosing the layers of a network that become int8, and taking the worst of them back."""

import torch

from ortdiffusion.errors import ExportError
from ortdiffusion.export.measure.int8_sensitivity import squared_errors
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.streaming import load_module
from ortdiffusion.export.precision.int8.calibrated import Scheme
from ortdiffusion.export.precision.int8.rounding import candidates
from ortdiffusion.export.precision.int8.statistics import Watch
from ortdiffusion.export.reference.cases import Case
from ortdiffusion.runtime.arrays import Tensors

ERROR_BUDGET = 0.033  # for a call, relative to its output
# Sensitivity hardly depends on the size, so it is measured on this many latents a side.
_PROBE_SIDES = {"sample": 32, "latent_sample": 16}


class Selection:
    """A network whose weights stream from the checkpoint, and its layers that are to be int8."""

    def __init__(self, part: str, network: Network, kept: str | None = None) -> None:
        self.part, self._network = part, network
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
            (output,) = self._network.run_reference(self.module, tensors).values()
            return output

        errors = squared_errors(self.module, run, self._kinds, self.watch.ranges)
        if not all(each.isfinite().all() for each in errors.values()):
            raise ExportError(
                f"The {self.part} gives NaN or infinite values in torch, so the checkpoint itself "
                "is broken. Get it again."
            )
        return errors
