"""What int4 must cost a network, found without the quantiser that is being checked."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ortdiffusion.export.layers.matmul import Module

INT4_NOISE = 0.09  # the relative error of normal weights, rounded to 16 levels in blocks of 32


@contextmanager
def weight_noise(root: Module, layers: Iterable[str]) -> Iterator[None]:
    """Run these linear layers as if each weight were too large or too small, at random."""
    generator = torch.Generator().manual_seed(0)

    def add(layer: Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        signs = torch.randint(2, layer.weight.shape, generator=generator, dtype=torch.int8) * 2 - 1
        return output + INT4_NOISE * torch.nn.functional.linear(inputs[0], layer.weight * signs)

    with ExitStack() as hooks:
        for name in layers:
            # First, since a streamed layer drops its weights in a hook of its own.
            hooks.enter_context(root.get_submodule(name).register_forward_hook(add, prepend=True))
        yield
