"""Loading the library's own module for a network, with its weights, for the torch reference."""

from functools import partial

import accelerate
import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ortdiffusion.export.layers import Module, Read
from ortdiffusion.export.networks.network import Network

# Their parameters are read without a call: a batch norm's statistics, and the last layer of torch's
# own attention.
_NEVER_CALLED = (torch.nn.BatchNorm2d, NonDynamicallyQuantizableLinear)


def load_reference(network: Network) -> Module:
    """Return the library's module with its weights, loaded by the library where possible."""
    if network.is_large or network.reference.streams:
        return load_streaming(network)
    library_class, component = type(network.skeleton), network.component
    if hasattr(library_class, "from_pretrained") and network.weights.are_as_published:
        options = {**component.loader_options(), **network.reference.loader_options}
        return library_class.from_pretrained(component.folder, dtype=torch.float32, **options)
    root = _without_weights(network)
    for name, module in root.named_modules():
        _fill(network.weights.read, name, module)
    return root


def load_streaming(network: Network) -> Module:
    """Return the library's module, whose layers have their weights only while they run."""
    root, read = _without_weights(network), network.weights.read
    # Pipelines take their device from the first parameter: the root's own, or its first layer's.
    # An encoder's first layer is too large to keep.
    keeps_first = network.role == "step"
    first_layer = next(iter(network.shapes())).rpartition(".")[0] if keeps_first else ""
    for name, module in root.named_modules():
        if name in ("", first_layer) or isinstance(module, _NEVER_CALLED):
            _fill(read, name, module)
        elif next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(partial(_fill, read, name))
            module.register_forward_hook(_empty)
    if not keeps_first:
        root.on_cpu = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    network.reference.prepare(root)
    return root


def _without_weights(network: Network) -> Module:
    with accelerate.init_empty_weights(include_buffers=False):
        return network.make_skeleton().float().eval()


def _fill(read: Read, owner: str, module: Module, *call: object) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        values = torch.from_numpy(read(f"{owner}.{name}".removeprefix(".")))
        setattr(module, name, torch.nn.Parameter(values, requires_grad=False))


def _empty(module: Module, *call: object) -> None:
    module.to_empty(device="meta", recurse=False)
