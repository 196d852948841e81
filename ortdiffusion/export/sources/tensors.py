"""A tensor that stays in its file until it is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

Shape: TypeAlias = tuple[int, ...]
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class StoredTensor:
    key: str  # its name in the file
    shape: Shape
    dtype: str  # as torch names it; float32 for GGUF's blocks, and once it is scaled
    read_rows: Callable[[slice], torch.Tensor]  # in float32
    quantisation: str | None = None
    may_be_reshaped: bool = False  # by a converter that didn't record the true shape

    @classmethod
    def of(cls, key: str, mapped: torch.Tensor) -> "StoredTensor":
        def read_rows(rows: slice) -> torch.Tensor:
            return torch.atleast_1d(mapped.detach())[rows].float()

        return cls(key, tuple(mapped.shape), str(mapped.dtype).removeprefix("torch."), read_rows)

    def read(self) -> torch.Tensor:
        return self.read_rows(ALL_ROWS).reshape(self.shape)

    def third(self, index: int) -> "StoredTensor | None":
        """Return the query, key or value out of a fused projection, or None if it isn't one."""
        return self.part([self.shape[0] // 3] * 3, index) if self.shape else None

    def part(self, outputs: Sequence[int], index: int) -> "StoredTensor | None":
        """Return one of the layers that are fused in it, or None if they have other `outputs`."""
        if self.shape[:1] != (sum(outputs),):
            return None
        start, count = sum(outputs[:index]), outputs[index]

        def read_rows(rows: slice) -> torch.Tensor:
            return self.read_rows(slice(start, start + count))[rows]

        return replace(self, shape=(count, *self.shape[1:]), read_rows=read_rows)

    def swapped(self) -> "StoredTensor":
        """Return it with the two halves of its rows in each other's place."""
        return replace(self, read_rows=lambda rows: self.read().roll(self.shape[0] // 2, 0)[rows])

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], read_rows=lambda rows: self.read().T[rows])

    def reshaped(self, shape: Shape) -> "StoredTensor":
        return replace(self, shape=shape, read_rows=lambda rows: self.read().reshape(shape)[rows])

    def with_rows(self, row: Shape) -> "StoredTensor":
        """Return the tensor with rows of this shape, if it may be reshaped and fills them."""
        count, rest = divmod(math.prod(self.shape), math.prod(row))
        is_changed = self.may_be_reshaped and not rest and self.shape[1:] != row
        return self.reshaped((count, *row)) if is_changed else self

    def times(self, scale: "StoredTensor") -> "StoredTensor":
        """Return it multiplied by one scale, or by one for each row."""

        def read_rows(rows: slice) -> torch.Tensor:
            factors = scale.read().flatten().expand(self.shape[0])[rows]
            return self.read_rows(rows) * factors.reshape(-1, *[1] * (len(self.shape) - 1))

        return replace(self, read_rows=read_rows)
