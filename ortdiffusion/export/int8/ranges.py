"""Watching a stock network run: each layer's ranges, and its share of the work."""

import collections
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention

from ortdiffusion.export.networks.layers import Module


def channels_last(module: Module, values: torch.Tensor) -> torch.Tensor:
    return values.movedim(1, -1) if isinstance(module, torch.nn.Conv2d) else values


class Ranges:
    """For each channel of a layer's input and output."""

    def __init__(self) -> None:
        self.input_low = self.output_low = torch.tensor(torch.inf)
        self.input_high = self.output_high = torch.tensor(-torch.inf)
        self.input_mean = torch.tensor(0.0)
        self._calls = 0

    def note(self, module: Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        x, y = channels_last(module, inputs[0]), channels_last(module, output)
        axes = tuple(range(x.ndim - 1))
        self._calls += 1
        self.input_low = self.input_low.minimum(x.amin(axes))
        self.input_high = self.input_high.maximum(x.amax(axes))
        self.input_mean = self.input_mean + (x.mean(axes) - self.input_mean) / self._calls
        self.output_low = self.output_low.minimum(y.amin(axes))
        self.output_high = self.output_high.maximum(y.amax(axes))


class Watch:
    def __init__(self, root: Module, layers: Collection[str]) -> None:
        self._root = root
        self.ranges = {name: Ranges() for name in layers}
        self.work: collections.Counter[str] = collections.Counter()  # multiplications

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._root.named_modules():
                if name in self.ranges:
                    hooks.enter_context(module.register_forward_hook(self.ranges[name].note))
                if isinstance(module, torch.nn.Conv2d | torch.nn.Linear | Attention):
                    count = partial(self._count, name)
                    hooks.enter_context(module.register_forward_hook(count, with_kwargs=True))
            yield

    def _count(
        self, name: str, module: Module, inputs: Any, named: dict[str, Any], output: torch.Tensor
    ) -> None:
        if isinstance(module, Attention):
            context = named.get("encoder_hidden_states")
            keys = output[0].numel() // module.query_dim if context is None else context.shape[1]
            self.work[name] += 2 * output.numel() * keys
        else:
            self.work[name] += output.numel() * module.weight[0].numel()
