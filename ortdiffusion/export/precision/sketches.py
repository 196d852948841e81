"""What a linear layer's real inputs have in common, in far less memory than their covariance."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from ortdiffusion.export.layers import Module
from ortdiffusion.export.precision.calibrated import TINY

_RANK = 128
# Of a call's tokens: the first, which a padded prompt's words are among, and others spread evenly.
_FIRST_TOKENS, _SPREAD_TOKENS = 64, 192


class Sketch:
    """The sum of tokens' outer products, as its diagonal and its strongest directions."""

    def __init__(self, channels: int) -> None:
        self.squares = torch.zeros(channels)
        self.directions = torch.zeros(0, channels, dtype=torch.bfloat16)

    def add(self, tokens: Tensor) -> None:
        """Add a sample of these tokens. Each counts the same, so that a huge one hides no other."""
        first, others = tokens[:_FIRST_TOKENS], tokens[_FIRST_TOKENS:]
        places = torch.linspace(0, len(others) - 1, min(len(others), _SPREAD_TOKENS)).long()
        sample = torch.cat([first, others[places]])
        sample = (sample / sample.norm(dim=1, keepdim=True).clamp(min=TINY)).nan_to_num()
        self.squares += sample.square().sum(0)
        rows = torch.cat([self.directions.float(), sample])
        if len(rows) > rows.shape[1]:  # fewer rows have the same sum, and are quicker to solve
            rows = torch.linalg.qr(rows.double(), mode="r").R.float()
        mixtures = torch.linalg.eigh((rows @ rows.T).double()).eigenvectors[:, -_RANK:]
        self.directions = (mixtures.T.float() @ rows).bfloat16()


@contextmanager
def sketching(root: Module, layers: Iterable[str], sketches: dict[str, Sketch]) -> Iterator[None]:
    """Add each layer's inputs to its sketch. Layers that read one value share theirs."""
    last: tuple[Tensor, Sketch] | None = None

    def add(name: str, module: Module, inputs: tuple[Tensor]) -> None:
        nonlocal last
        (x,) = inputs
        if not (last and last[0] is x):
            last = x, sketches.get(name) or Sketch(x.shape[-1])
            last[1].add(x.reshape(-1, x.shape[-1]))
        sketches[name] = last[1]

    with ExitStack() as hooks:
        for name in layers:
            layer = root.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        yield
