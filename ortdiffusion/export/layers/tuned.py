"""Layers rearranged to do less work on every provider, with the same results."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.export.graph.builder import Upsampler
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.request import MAX_SIDE

_PADDING = np.array([-1], np.int32)  # a row and a column of zeros are appended to the map
# Where each row of an upsampled map comes from, starting one before the first. A table can be
# sliced on a GPU, where arithmetic on shapes would run on the host and rule out CUDA graphs.
_SOURCES = np.arange(-1, MAX_SIDE + 1, dtype=np.int32) // 2


def _tap(row: int, column: int) -> Callable[[Array], Array]:
    return lambda weight: weight[..., row, column].T


class TunedLayers(Layers):
    def geglu(self, module: Module, x: str) -> str:
        # Two matmuls, so that no copy has to split their result.
        half = module.out_features // 2
        values, gate = (
            self.site(module, "linear", x, y, rows=[index * half, (index + 1) * half])
            for index, y in enumerate(self.matmul.linear(module, x, (".values", ".gate")))
        )
        return self.op("Mul", values, self.activation("gelu", gate))

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        """Multiply by each of the nine taps before upsampling, which is a quarter of the work."""
        source, given_sides = x, sides
        sides = sides or self.op("Mul", self.sides(x), 2)
        rows, columns = (self._sources(self.op("Slice", sides, [n], [n + 1])) for n in range(2))
        x = self.op("Pad", self.op("Transpose", x, perm=[0, 2, 3, 1]), [0, 0, 0, 0, 0, 1, 1, 0])
        name, weight = self.take(module, "weight")

        taps = {
            (row, column): self.graph.weight(
                f"{name}.{row}{column}", weight.mapped(_tap(row, column), shape=weight.shape[1::-1])
            )
            for row, column in product(range(3), repeat=2)
        }
        bias, add = self.parameter(module, "bias"), partial(self.op, "Add")

        def some_channels(start: int, stop: int) -> str:
            def cut(values: str) -> str:
                is_all = stop - start == module.out_channels
                return values if is_all else self.op("Slice", values, [start], [stop], [-1])

            def tap(row: int, column: int) -> str:
                y = self.op("MatMul", x, cut(taps[row, column]))
                if row == column == 1:  # the only tap that never lands on padding
                    y = add(y, cut(bias))
                return self.op("Gather", y, columns[column], axis=2)

            across = (reduce(add, (tap(row, column) for column in range(3))) for row in range(3))
            down = (self.op("Gather", line, rows[row], axis=1) for row, line in enumerate(across))
            return self.op("Transpose", reduce(add, down), perm=[0, 3, 1, 2])

        step = self.channels_at_once(module)
        pieces = [some_channels(at, at + step) for at in range(0, module.out_channels, step)]
        y = self.op("Concat", *pieces, axis=self.channel_axis) if pieces[1:] else pieces[0]
        self.graph.upsamplers.append(Upsampler(source, given_sides, [*taps.values()], bias, y))
        return y

    def channels_at_once(self, upsampler: Module) -> int:
        return int(upsampler.out_channels)

    def _sources(self, side: str) -> list[str]:
        """Return the rows along one side that the taps before, at and after each output read."""
        end = self.op("Add", side, 1)
        return [
            self.op("Slice", _SOURCES, [0], side),
            self.op("Slice", _SOURCES, [1], end),
            self.op("Concat", self.op("Slice", _SOURCES, [2], end), _PADDING, axis=0),
        ]
