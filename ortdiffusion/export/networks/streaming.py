"""A stock module that is too large to load: each layer has its weights only while it runs."""

from collections.abc import Callable
from functools import partial

import accelerate
import torch

from ortdiffusion.export.networks.layers import Module
from ortdiffusion.runtime.arrays import Array


def streamed(
    make: Callable[[], Module], read: Callable[[str], Array], kept: str | None = None
) -> Module:
    """Pipelines take their device from the first parameter: the root's own, or those of `kept`."""
    with accelerate.init_empty_weights(include_buffers=False):
        root = make().float().eval()

    def fill(prefix: str, module: Module, *call: object) -> None:
        for name, _ in list(module.named_parameters(recurse=False)):
            values = torch.from_numpy(read(prefix + name))
            setattr(module, name, torch.nn.Parameter(values, requires_grad=False))

    def empty(module: Module, *call: object) -> None:
        module.to_empty(device="meta", recurse=False)

    fill("", root)
    for name, module in root.named_modules():
        if name == kept:
            fill(f"{name}.", module)
        elif name and next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(partial(fill, f"{name}."))
            module.register_forward_hook(empty)
    return root
