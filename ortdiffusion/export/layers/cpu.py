"""Wide 3 x 3 convolutions by Winograd's method (Lavin and Gray 2016), for the CPU provider.

Tiles of 4 x 4 take a quarter of the multiplications, and tiles of 2 x 2 four ninths. GPU libraries
and OpenVINO choose such methods themselves.
"""

import functools
import math
from typing import Any

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.export.graph.builder import BOOL, CONTRIB_DOMAIN, INT64
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.tuned import TunedLayers

# With fewer channels, moving the tiles costs as much as the method saves.
_LEAST_CHANNELS = 256
# Weights are transformed on every run, so that they needn't be held at four times their size.
# That pays only over enough tiles.
_LEAST_TILES = 64
_LARGE_AREA = 256 * 256
_POINTS = {4: (0, 1, -1, 0.5, -2), 2: (0, 1, -1)}  # by the tile's side; these round the least


@functools.cache
def transforms(tile: int) -> tuple[Array, ...]:
    """Return the matrices that transform flattened input tiles, kernels and their products."""

    def evaluation(terms: int) -> Array:  # at the points, and at infinity
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    along_one_side = (np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T)
    return tuple(np.kron(matrix, matrix) for matrix in along_one_side)


class CpuLayers(TunedLayers):
    """Layers for the CPU provider. `area` is that of the network's usual input."""

    has_fused_rotation = True

    def __init__(self, *arguments: Any, area: int, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._area = float(area)  # of the present map: layers are written in the order they run

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        self._area *= 4
        return super()._upsampled_conv(module, x, sides)

    def channels_at_once(self, upsampler: Module) -> int:
        """Halve a VAE's last upsampler, whose sums would be the peak of an image's memory."""
        channels = int(upsampler.out_channels)
        return channels // 2 if self._area > _LARGE_AREA and channels % 2 == 0 else channels

    def _conv(self, module: Module, x: str, pads: list[int]) -> str:
        self._area /= math.prod(module.stride)
        tiles = [tile for tile in _POINTS if self._area / tile**2 >= _LEAST_TILES]
        is_wide = min(module.in_channels, module.out_channels) >= _LEAST_CHANNELS
        is_usual = (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
        if not (tiles and is_wide and is_usual and module.bias is not None):
            return super()._conv(module, x, pads)
        with self.inside(module):
            return self._winograd(module, x, tiles[0])

    def _winograd(self, module: Module, x: str, tile: int) -> str:
        op, inputs, outputs = self.op, module.in_channels, module.out_channels
        points = (tile + 2) ** 2
        for_tiles, for_kernels, for_products = transforms(tile)
        sides = self.sides(x)
        gathering, scattering = self._orders(self.graph.shape(x, 0, 1), sides, tile)

        pixels = op("Pad", op("Reshape", self.to_tokens(x, inputs), [-1, inputs]), [0, 0, 1, 0])
        tiles = op("MatMul", for_tiles, op("Reshape", op("Gather", pixels, gathering), [0, -1]))
        # A shape that seems to depend on the data, or ONNX Runtime would precompute all of this.
        sample = op("Reshape", op("Slice", tiles, [0, 0], [1, 1]), [1])
        zero = op("Cast", op("Less", op("Abs", sample), 0.0, dtype=BOOL), to=INT64)
        weight = op("Reshape", self.parameter(module, "weight"), op("Add", zero, [-1, 9]))
        kernels = op("Gemm", for_kernels, weight, transB=1)
        products = op(
            "FusedMatMul",
            op("Reshape", tiles, [points, -1, inputs]),
            op("Reshape", kernels, [points, outputs, inputs]),
            domain=CONTRIB_DOMAIN,
            transB=1,
        )
        y = op("MatMul", for_products, op("Reshape", products, [points, -1]))
        y = op("Gather", op("Reshape", y, [-1, outputs]), scattering)
        return self.to_map(op("Add", y, self.parameter(module, "bias")), outputs, sides)

    def _orders(self, batch: str, sides: str, tile: int) -> tuple[str, str]:
        """Return each tile's pixels as [points, tiles], and each pixel's place in the results."""
        op, reshape = self.op, self.graph.reshape
        counts = op("Div", op("Add", sides, tile - 1), tile)
        rows, columns = (op("Slice", counts, [n], [n + 1]) for n in range(2))

        def numbered(*sizes: str | list[int]) -> str:
            shape = op("Concat", *sizes, axis=0)
            return op("Reshape", self.count_to(self.graph.reduce("ReduceProd", shape, [0])), shape)

        def windows(count: str) -> str:
            return op("Add", op("Mul", self.count_to(count), tile), np.arange(tile + 2)[:, None])

        # Padding reads the last row, which is zeros.
        padded = op("Pad", numbered(batch, sides), [0, 1, 1, 0, tile, tile], -1)
        tiles = op("Gather", op("Gather", padded, windows(rows), axis=1), windows(columns), axis=3)
        gathering = op("Transpose", tiles, perm=[1, 3, 0, 2, 4])

        places = op("Transpose", numbered([tile, tile], batch, counts), perm=[2, 3, 0, 4, 1])
        places = op("Slice", reshape(places, 0, op("Mul", counts, tile)), [0, 0], sides, [1, 2])
        return op("Reshape", gathering, [(tile + 2) ** 2, -1]), op("Reshape", places, [0, -1])
