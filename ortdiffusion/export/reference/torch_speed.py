"""Making torch's runs on the CPU faster, with the same results but for rounding."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.runtime.engine.machine import release_memory

# glibc's parameters, with their defaults.
_MMAP_MAX, _TRIM_THRESHOLD = (-4, 65536), (-1, 128 * 1024)
_LEAST_TOKENS = 256  # with fewer, reordering the weights takes longer than it saves


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed tensors' pages. Faulting in new ones takes a third of torch's time."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    mallopt = ctypes.CDLL(None).mallopt if is_glibc else lambda *setting: None
    mallopt(_MMAP_MAX[0], 0)
    mallopt(_TRIM_THRESHOLD[0], -1)
    try:
        yield
    finally:
        mallopt(*_MMAP_MAX)
        mallopt(*_TRIM_THRESHOLD)
        release_memory()


def linear_layers_as_convolutions(root: Module) -> None:
    """On AMD's CPUs, the library behind torch's convolutions is twice as fast as its matmuls'."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for module in root.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = partial(_linear, module)


def _linear(module: Module, x: torch.Tensor) -> torch.Tensor:
    if x[..., 0].numel() < _LEAST_TOKENS:
        return torch.nn.functional.linear(x, module.weight, module.bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).movedim(-1, 1)
    y = torch.nn.functional.conv2d(column, module.weight[..., None, None], module.bias)
    return y.movedim(1, -1).reshape(*x.shape[:-1], -1)
