"""Layers rearranged to do less work with the same results: on any provider, the CPU or CUDA."""

import math
from functools import cache, partial, reduce

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.onnxgraph.builder import BOOL, CONTRIB_DOMAIN, INT64, Dimensions, Upsampler
from ortdiffusion.onnxgraph.layouts import HALVES, TAPS, TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from ortdiffusion.options import MAX_SIDE

_PADDING = np.array([-1], np.int32)  # a row and a column of zeros are appended to the map
# Where each row of an upsampled map comes from, starting one before the first. A table can be
# sliced on a GPU, where arithmetic on shapes would run on the host and rule out CUDA graphs.
_SOURCES = np.arange(-1, MAX_SIDE + 1, dtype=np.int32) // 2

# For Winograd's method. With fewer channels, moving the tiles costs as much as the method saves.
_LEAST_CHANNELS = 256
# Weights are transformed on every run, so that they needn't be held at four times their size.
# That pays only over enough tiles.
_LEAST_TILES = 64
_LARGE_AREA = 256 * 256
_POINTS = {4: (0, 1, -1, 0.5, -2), 2: (0, 1, -1)}  # by the tile's side; these round the least

_SPLIT_GELU_WIDTHS = (2560, 5120, 6144, 10240, 12288)  # CUDA's kernel is compiled for these


class TunedLayers(Layers):
    def geglu(self, module: Module, x: str) -> str:
        # Two matmuls, so that no copy has to split their result.
        half = module.out_features // 2
        values, gate = (
            self.site(module, "linear", x, y, rows=[index * half, (index + 1) * half])
            for index, y in enumerate(self.matmul.linear(module, x, HALVES))
        )
        return self.op("Mul", values, self.activation("gelu", gate))

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        """Multiply by each of the nine taps before upsampling, which is a quarter of the work."""
        source, given_sides = x, sides
        sides = sides or self.op("Mul", self.sides(x), 2)
        rows, columns = (self._sources(self.op("Slice", sides, [n], [n + 1])) for n in range(2))
        x = self.op("Pad", self.op("Transpose", x, perm=[0, 2, 3, 1]), [0, 0, 0, 0, 0, 1, 1, 0])
        taps = dict(zip(TAPS, self.matmul.taps(module), strict=True))
        bias, add = self.matmul.conv_bias(module), partial(self.op, "Add")

        assert bias is not None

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
        channels = (module.in_channels, module.out_channels)
        upsampler = Upsampler(source, given_sides, [*taps.values()], channels, bias, y)
        self.graph.upsamplers.append(upsampler)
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


class CpuLayers(TunedLayers):
    """Layers for the CPU provider. They are written in running order, so `_area` is the map's."""

    has_fused_rotation = True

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
        """Write a wide 3 x 3 convolution by Winograd's method (Lavin and Gray 2016).

        Tiles of 4 x 4 take a quarter of the multiplications, and tiles of 2 x 2 four ninths. GPU
        libraries and OpenVINO choose such methods themselves.
        """
        op, inputs, outputs = self.op, module.in_channels, module.out_channels
        points = (tile + 2) ** 2
        for_tiles, for_kernels, for_products = _transforms(tile)
        sides = self.sides(x)
        gathering, scattering = self._orders(self.graph.shape(x, 0, 1), sides, tile)

        pixels = op("Pad", op("Reshape", self.to_tokens(x, inputs), [-1, inputs]), [0, 0, 1, 0])
        tiles = op("MatMul", for_tiles, op("Reshape", op("Gather", pixels, gathering), [0, -1]))
        # A shape that seems to depend on the data, or ONNX Runtime would precompute all of this.
        sample = op("Reshape", op("Slice", tiles, [0, 0], [1, 1]), [1])
        zero = op("Cast", op("Less", op("Abs", sample), 0.0, dtype=BOOL), to=INT64)
        weight = op("Reshape", self.matmul.conv_weight(module), op("Add", zero, [-1, 9]))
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
        return self.to_map(op("Add", y, self.matmul.conv_bias(module)), outputs, sides)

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


class ChannelsLastLayers(TunedLayers):
    """Layers whose maps are [batch, height, width, channels] inside the graph."""

    channel_axis = 3

    def enter(self, x: str) -> str:
        return self.op("Transpose", x, perm=TO_CHANNELS_LAST)

    def leave(self, x: str) -> str:
        return self.op("Transpose", x, perm=TO_CHANNELS_FIRST)

    def map_dimensions(self, outside: Dimensions) -> Dimensions:
        return [outside[axis] for axis in TO_CHANNELS_LAST]

    def sides(self, x: str) -> str:
        return self.graph.shape(x, 1, 3)

    def per_channel(self, values: str) -> str:
        return self.op("Unsqueeze", values, [1, 2])

    def to_tokens(self, x: str, channels: int) -> str:
        return self.op("Reshape", x, [0, -1, channels])

    def to_map(self, tokens: str, channels: int, sides: str) -> str:
        return self.graph.reshape(tokens, 0, sides, channels)

    def upsample(self, x: str, sides: str | None = None, factor: int = 2) -> str:
        return self.enter(super().upsample(self.leave(x), sides, factor))


class CudaLayers(ChannelsLastLayers):
    """Layers in the fused operators that only the CUDA provider has.

    An unfused graph spells each of them out, and gives the result the same name. fp16's ranges are
    measured on that, on the CPU.
    """

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        """Upsample first, since the taps' sums would double a decoder's memory on the card."""
        return Layers._upsampled_conv(self, module, x, sides)

    def _conv(self, module: Module, x: str, pads: list[int]) -> str:
        with self.inside(module):
            result = self.graph.fresh_name("NhwcConv")
            if not self.graph.fused:
                return self._named(result, super()._conv(module, self.leave(x), pads))
            name, weight = self.take(module, "weight")
            shape = tuple(weight.shape[axis] for axis in TO_CHANNELS_LAST)
            weight = weight.mapped(lambda values: values.transpose(TO_CHANNELS_LAST), shape=shape)
            bias = [] if module.bias is None else [self.parameter(module, "bias")]
            return self.op(
                "NhwcConv",
                *(x, self.graph.weight(name, weight), *bias),
                name=result,
                domain=CONTRIB_DOMAIN,
                kernel_shape=module.kernel_size,
                strides=module.stride,
                pads=pads,
            )

    def group_norm(self, module: Module, x: str, silu: bool = False) -> str:
        with self.inside(module):
            result = self.graph.fresh_name("GroupNorm")
            is_paired = module.num_channels // module.num_groups % 2 == 0  # a thread takes two
            if not (self.graph.fused and is_paired):
                return self._named(result, super().group_norm(module, self.leave(x), silu))
            return self.op(
                "GroupNorm",
                *(x, self.parameter(module, "weight"), self.parameter(module, "bias")),
                name=result,
                domain=CONTRIB_DOMAIN,
                groups=module.num_groups,
                epsilon=float(module.eps),
                activation=int(silu),
                channels_last=1,
            )

    def geglu(self, module: Module, x: str) -> str:
        if module.out_features not in _SPLIT_GELU_WIDTHS:
            return super().geglu(module, x)
        with self.inside(module):
            result = self.graph.fresh_name("BiasSplitGelu")
            if not self.graph.fused:
                return self.op("Identity", Layers.geglu(self, module, x), name=result)
            y = self.matmul.multiply(x, self.parameter(module, "weight"))
            both, bias = self.site(module, "linear", x, y), self.parameter(module, "bias")
            return self.op("BiasSplitGelu", both, bias, name=result, domain=CONTRIB_DOMAIN)

    def _named(self, name: str, channels_first: str) -> str:
        return self.op("Transpose", channels_first, name=name, perm=TO_CHANNELS_LAST)


@cache
def _transforms(tile: int) -> tuple[Array, ...]:
    """Return the matrices that transform flattened input tiles, kernels and their products."""

    def evaluation(terms: int) -> Array:  # at the points, and at infinity
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    along_one_side = (np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T)
    return tuple(np.kron(matrix, matrix) for matrix in along_one_side)
