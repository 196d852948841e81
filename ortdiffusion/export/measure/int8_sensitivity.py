"""What each layer's rounding does to the network's output, all from one backward pass.

For a random direction `v`, the expected square of `v . output_error` is that error's squared
length. To first order it is the gradient at a layer's output times the layer's own error. The
layers' errors are independent, so their squares add up.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.precision.int8.rounding import Kind, round_layer
from ortdiffusion.export.precision.int8.statistics import Ranges, channels_last


def squared_errors(
    root: Module, run: Callable[[], torch.Tensor], kinds: dict[str, Kind], ranges: dict[str, Ranges]
) -> dict[str, torch.Tensor]:
    """Relative to each row of the output of `run`, whose input must want a gradient."""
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
