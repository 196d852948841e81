"""Stock modules with weights from our reader: all at once, or each only while its layer runs."""

from collections.abc import Callable
from functools import partial

import accelerate
import torch

from ortdiffusion.export.layers.matmul import Module, Read


def filled(make: Callable[[], Module], read: Read) -> Module:
    root = _weightless(make)
    for name, module in root.named_modules():
        _fill(read, name, module)
    return root


def streamed(make: Callable[[], Module], read: Read, kept: str | None = None) -> Module:
    """Pipelines take their device from the first parameter: the root's own, or those of `kept`."""
    root = _weightless(make)
    for name, module in root.named_modules():
        if name in ("", kept):
            _fill(read, name, module)
        elif next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(partial(_fill, read, name))
            module.register_forward_hook(_empty)
    return root


def _weightless(make: Callable[[], Module]) -> Module:
    with accelerate.init_empty_weights(include_buffers=False):
        return make().float().eval()


def _fill(read: Read, owner: str, module: Module, *call: object) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        values = torch.from_numpy(read(f"{owner}.{name}".removeprefix(".")))
        setattr(module, name, torch.nn.Parameter(values, requires_grad=False))


def _empty(module: Module, *call: object) -> None:
    module.to_empty(device="meta", recurse=False)
