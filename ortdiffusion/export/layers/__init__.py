"""torch's layers as plain ONNX nodes in fp32, for any opset from 14 on.

A target has its own subclass of `Layers`, and a precision its own subclass of `Matmul`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.onnxgraph import RMS_NORM, Site, SiteKind
from ortdiffusion.onnxgraph.builder import BOOL, CONTRIB_DOMAIN, FLOAT, Dimensions, Graph, Weight
from ortdiffusion.onnxgraph.layouts import TAPS, to_tap

Module: TypeAlias = Any  # a torch module on the meta device
Read: TypeAlias = Callable[..., Array]  # a parameter's values by name, as `NetworkWeights.read`
Rotate: TypeAlias = Callable[[str], str]  # of [batch, tokens, heads, width]

_MASKED = -1e9
LEAST_LENGTH = 1e-12  # as in torch's `normalize`


class ModuleWeights:
    """The parameters of the module `root`, as weights for `graph`."""

    def __init__(self, graph: Graph, root: Module, read: Read) -> None:
        self.graph, self.op, self.read = graph, graph.op, read
        self.used: set[str] = set()  # the parameters that the graph holds
        self._names = {module: name for name, module in root.named_modules()}

    def inside(self, module: Module, precise: bool = False) -> AbstractContextManager[None]:
        return self.graph.scope(self._names[module], precise)

    def name_of(self, module: Module) -> str:
        return str(self._names[module])

    def take(self, module: Module, attribute: str) -> tuple[str, Weight]:
        """Return a parameter's name and values, for the caller to store in some form."""
        name = f"{self._names[module]}.{attribute}".removeprefix(".")
        self.used.add(name)
        return name, Weight(tuple(getattr(module, attribute).shape), FLOAT, lambda: self.read(name))

    def parameter(self, module: Module, attribute: str, trailing_axes: int = 0) -> str:
        name, weight = self.take(module, attribute)
        shape = (*weight.shape, *[1] * trailing_axes)
        return self.graph.weight(name, weight.mapped(lambda v: v.reshape(shape), shape=shape))


class Matmul:
    """The layers whose work is matrix multiplication. They always take and return fp32."""

    scales_queries: ClassVar[bool] = False  # in unfused attention, in place of the scores

    def __init__(self, parameters: ModuleWeights) -> None:
        self.parameters, self.graph, self.op = parameters, parameters.graph, parameters.op

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        """Return the outputs in equal shares, one for each suffix of the weight's name."""

        def output(index: int) -> str:
            stored = partial(self.share, module, suffixes=suffixes, index=index)
            y = self.multiply(x, stored("weight"))
            return y if module.bias is None else self.op("Add", y, stored("bias"))

        with self.parameters.inside(module):
            return [output(index) for index in range(len(suffixes))]

    def share(self, module: Module, attribute: str, suffixes: tuple[str, ...], index: int) -> str:
        """Declare the rows of a linear layer's weight or bias that have one of these suffixes."""
        name, weight = self.parameters.take(module, attribute)
        shape = (len(suffixes), weight.shape[0] // len(suffixes), *weight.shape[1:2])
        share = weight.mapped(lambda values: values.reshape(shape)[index], shape=shape[1:])
        return self.graph.weight(name + suffixes[index], share)

    def multiply(self, x: str, name: str) -> str:
        """Multiply by a weight that is still in torch's layout, [out, in]."""
        weight = self.graph.weights[name]
        self.graph.weight(name, weight.mapped(np.transpose, shape=weight.shape[::-1]))
        return self.op("MatMul", x, name)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        """Write a quantised convolution. Return None to leave one in floats, to the target."""
        return None

    def conv_weight(self, module: Module) -> str:
        """Return a convolution's weight, in fp32 and in torch's layout."""
        return self.parameters.parameter(module, "weight")

    def conv_bias(self, module: Module) -> str | None:
        return None if module.bias is None else self.parameters.parameter(module, "bias")

    def taps(self, module: Module) -> list[str]:
        """Return a 3 x 3 convolution's weight as an [in, out] matrix for each tap, row by row."""
        name, weight = self.parameters.take(module, "weight")
        picks = (partial(to_tap, row=row, column=column) for row, column in TAPS)
        pieces = (weight.mapped(pick, shape=weight.shape[1::-1]) for pick in picks)
        return list(map(self.graph.weight, (name + suffix for suffix in TAPS.values()), pieces))

    def share_input(self, modules: Sequence[Module]) -> None:
        """Note a group of linear layers that are about to read the same value."""

    def embedding(self, module: Module, ids: str) -> str:
        return self.op("Gather", self.parameters.parameter(module, "weight"), ids)

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        """Attend over [batch, tokens, heads * width]. The result has one name, fused or not."""
        is_scaled = self.graph.dtypes[query] != FLOAT  # a 16-bit query was scaled before its cast
        name = self.graph.fresh_name("attention")
        if self.graph.fused:
            optional = [] if bias is None else ["", "", bias]
            return self.op(
                "MultiHeadAttention",
                *(query, key, value, *optional),
                name=name,
                domain=CONTRIB_DOMAIN,
                num_heads=heads,
                scale=1.0 if is_scaled else None,
            )

        def by_head(x: str, order: list[int]) -> str:
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, width]), perm=order)

        with self.graph.scope(name):
            if self.scales_queries:
                query, is_scaled = self.op("Mul", query, width**-0.5), True
            query, key = by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1])
            scores = self.op("MatMul", query, key, name=scores_of(name))
            if not is_scaled:
                scores = self.op("Mul", scores, width**-0.5)
            if bias is not None:
                scores = self.op("Add", scores, bias)
            shares = self.op("Softmax", scores, axis=-1)
            mixed = self.op("MatMul", shares, by_head(value, [0, 2, 1, 3]))
            merged = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
            return self.op("Reshape", merged, [0, 0, heads * width], name=name)


def epsilon_of(norm: Module) -> float:
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def scores_of(attention: str) -> str:
    """Return the name of an unfused attention's raw scores, which the fused one never shows."""
    return f"{attention}/scores"


class Layers(ModuleWeights):
    """A module's layers as nodes. A subclass suits a target, and `matmul` sets the precision.

    `area` is that of the network's usual input, for the layers that choose a method by size.
    """

    channel_axis: ClassVar[int] = 1  # of a feature map
    has_fused_rotation: ClassVar[bool] = False

    def __init__(
        self,
        graph: Graph,
        root: Module,
        read: Read,
        matmul: Callable[..., Matmul] = Matmul,
        area: int = 1,
    ) -> None:
        super().__init__(graph, root, read)
        self.matmul, self._area = matmul(self), float(area)
        self.embedding, self.attention = self.matmul.embedding, self.matmul.attention

    def site(self, module: Module, kind: SiteKind, x: str, y: str, **details: Any) -> str:
        """Note where a LoRA for this layer would read and add."""
        shape = list(module.weight.shape)
        self.graph.sites.append(Site(self.name_of(module), kind, x, y, shape, **details))
        return y

    def linear(self, module: Module, x: str) -> str:
        """Write a linear layer, or a 1 x 1 convolution, on tokens."""
        return self.site(module, "linear", x, *self.matmul.linear(module, x))

    def split_linear(self, module: Module, x: str, widths: Sequence[int]) -> list[str]:
        """Return a linear layer's outputs in pieces of these widths."""
        return self.chunks(self.linear(module, x), widths)

    def gated_feed_forward(
        self, gate: Module, up: Module, down: Module, x: str, activation: str = "silu"
    ) -> str:
        self.matmul.share_input([gate, up])
        gates = self.activation(activation, self.linear(gate, x))
        return self.linear(down, self.op("Mul", gates, self.linear(up, x)))

    def geglu(self, module: Module, x: str) -> str:
        both, width = self.linear(module, x), module.out_features // 2
        values, gate = (self.op("Slice", both, [at], [at + width], [2]) for at in (0, width))
        return self.op("Mul", values, self.activation("gelu", gate))

    def sinusoids(self, times: str, width: int, shift: float = 0, cos_first: bool = True) -> str:
        import torch  # late, since an export's first checks read the table of targets

        half = width // 2
        # By torch, in float32: at timestep 999 one bit of a frequency shows in the result.
        exponents = -math.log(10000) * torch.arange(half, dtype=torch.float32)
        frequencies = torch.exp(exponents / (half - shift)).numpy()
        angles = self.op("Mul", self.op("Reshape", times, [-1, 1]), frequencies)
        order = ("Cos", "Sin") if cos_first else ("Sin", "Cos")
        return self.op("Concat", *(self.op(wave, angles) for wave in order), axis=1)

    def count_to(self, length: str) -> str:
        """Return 0, 1, 2 and so on, as int64, up to the one element of `length`."""
        return self.op("Range", 0, self.op("Squeeze", length, [0]), 1)

    def conv(self, module: Module, x: str, pads: list[int] | None = None) -> str:
        pads = pads or [*module.padding, *module.padding]
        y = self.matmul.conv(module, x, pads) or self._conv(module, x, pads)
        return self._conv_site(module, "conv", x, y, pads)

    def upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        y = self._upsampled_conv(module, x, sides)
        return self._conv_site(module, "upsampled", x, y, [*module.padding, *module.padding])

    def _conv_site(self, module: Module, kind: SiteKind, x: str, y: str, pads: list[int]) -> str:
        strides, is_last = list(module.stride), self.channel_axis != 1
        return self.site(module, kind, x, y, strides=strides, pads=pads, channels_last=is_last)

    def _conv(self, module: Module, x: str, pads: list[int]) -> str:
        with self.inside(module):
            return self.op(
                "Conv",
                x,
                self.matmul.conv_weight(module),
                *filter(None, [self.matmul.conv_bias(module)]),
                kernel_shape=module.kernel_size,
                strides=module.stride,
                pads=pads,
            )

    def group_norm(self, module: Module, x: str, silu: bool = False) -> str:
        # GroupNormalization itself is expanded inexactly on the CPU, and missing elsewhere.
        groups = module.num_groups
        with self.inside(module):
            grouped = self.op("Reshape", x, [0, groups, -1])
            with self.graph.scope(precise=True):
                normal = self.op(
                    "InstanceNormalization",
                    grouped,
                    np.ones(groups),
                    np.zeros(groups),
                    epsilon=float(module.eps),
                )
            x = self._affine(module, self.op("Reshape", normal, self.graph.shape(x)), 2)
            return self.activation("silu", x) if silu else x

    def layer_norm(self, module: Module, x: str) -> str:
        with self.inside(module):
            if self.graph.opset >= 17:  # its statistics are fp32 whatever the input's type
                affine: list[Any] = [np.ones(module.normalized_shape)]
                if module.elementwise_affine:
                    affine = [self.parameter(module, "weight"), self.parameter(module, "bias")]
                return self.op("LayerNormalization", x, *affine, epsilon=module.eps, stash_type=1)
            with self.graph.scope(precise=True):
                centred = self.op("Sub", x, self.graph.reduce("ReduceMean", x, [-1]))
                normal = self._over_rms(centred, module.eps)
            return self._affine(module, normal, 0) if module.elementwise_affine else normal

    def rms_norm(self, module: Module, x: str, gain_offset: float = 0) -> str:
        weight = self.parameter(module, "weight")
        epsilon = epsilon_of(module)
        with self.inside(module):
            weight = self.op("Add", weight, float(gain_offset)) if gain_offset else weight
            if self.graph.fused:
                return self.op(RMS_NORM, x, weight, axis=-1, epsilon=epsilon, stash_type=1)
            with self.graph.scope(precise=True):
                normal = self._over_rms(x, epsilon)
            return self.op("Mul", normal, weight)

    def pixel_norm(self, module: Module, x: str) -> str:
        """Write an RMS norm over each pixel's channels, as Wan's VAE has."""
        op, gain = self.op, self.pixel_gain(module, 3 - self.channel_axis)
        with self.inside(module):
            # Not ReduceL2, which the CPU is slow at along any axis but the last.
            squares = self.graph.reduce("ReduceSum", op("Mul", x, x), [self.channel_axis])
            lengths = op("Max", op("Sqrt", squares), LEAST_LENGTH)
            return op("Mul", op("Mul", x, op("Div", math.sqrt(len(module.gamma)), lengths)), gain)

    def pixel_gain(self, module: Module, trailing_axes: int) -> str:
        name, gain = self.take(module, "gamma")
        shape = (gain.shape[0], *[1] * trailing_axes)
        return self.graph.weight(name, gain.mapped(lambda v: v.reshape(shape), shape=shape))

    def rotary_norm(self, norm: Module, x: str, rotate: Rotate, heads: int, width: int) -> str:
        """Return queries or keys with each head normed, and rotated to its token's position."""
        h = self.op("Reshape", x, [0, 0, heads, width])
        h = h if norm is None else self.rms_norm(norm, h)
        return self.op("Reshape", rotate(h), [0, 0, heads * width])

    def shared_heads(self, x: str, heads: int, sharing: int, width: int) -> str:
        """Return keys or values for `heads` of queries, so many of which are `sharing` each."""
        by_head = self.op("Reshape", x, [0, 0, heads // sharing, width])
        repeated = self.op("Gather", by_head, np.arange(heads) // sharing, axis=2)
        return self.op("Reshape", repeated, [0, 0, heads * width])

    def _over_rms(self, x: str, epsilon: float) -> str:
        square = self.graph.reduce("ReduceMean", self.op("Pow", x, 2.0), [-1])
        return self.op("Div", x, self.op("Sqrt", self.op("Add", square, epsilon)))

    def _affine(self, module: Module, x: str, trailing_axes: int) -> str:
        x = self.op("Mul", x, self.parameter(module, "weight", trailing_axes))
        return self.op("Add", x, self.parameter(module, "bias", trailing_axes))

    def activation(self, name: str, x: str) -> str:
        if name in ("silu", "swish"):
            return self.op("Mul", x, self.op("Sigmoid", x))
        if name == "quick_gelu":
            return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, 1.702)))
        if name == "relu":
            return self.op("Relu", x)
        if name in ("gelu_new", "gelu_pytorch_tanh"):
            return self._tanh_gelu(x)
        if name != "gelu":
            raise ModelError(f"The activation {name!r} isn't supported.")
        if self.graph.opset >= 20:
            return self.op("Gelu", x)
        gate = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
        return self.op("Mul", self.op("Mul", x, gate), 0.5)

    def _tanh_gelu(self, x: str) -> str:
        if self.graph.opset >= 20:
            return self.op("Gelu", x, approximate="tanh")
        curve = self.op("Add", self.op("Mul", self.op("Mul", x, x), 0.044715), 1.0)
        gate = self.op("Tanh", self.op("Mul", self.op("Mul", x, curve), math.sqrt(2 / math.pi)))
        return self.op("Mul", self.op("Mul", x, self.op("Add", gate, 1.0)), 0.5)

    def chunks(self, x: str, widths: Sequence[int]) -> list[str]:
        """Cut the last axis into pieces of these widths."""
        ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return [self.op("Slice", x, [start], [stop], [-1]) for start, stop in ends]

    def mask(self, hidden: str) -> str:
        """Return the attention bias that hides the keys where this is true."""
        return self.op("Mul", self.op("Cast", hidden, to=FLOAT), _MASKED)

    def causal_bias(self, ids: str, heads: int) -> str:
        # A full bias and not the `unidirectional` attribute, which a provider may ignore.
        with self.graph.scope("mask", precise=True):
            batch, length = self.graph.shape(ids, 0, 1), self.graph.shape(ids, 1, 2)
            order = self.count_to(length)
            is_later = self.op("Greater", order, self.op("Unsqueeze", order, [1]), dtype=BOOL)
            shape = self.op("Concat", batch, [heads], length, length, axis=0)
            return self.op("Expand", self.mask(is_later), shape)

    def enter(self, x: str) -> str:
        """Convert [batch, channels, height, width] to the layout of maps inside the graph."""
        return x

    def leave(self, x: str) -> str:
        return x

    def map_dimensions(self, outside: Dimensions) -> Dimensions:
        return outside

    def sides(self, x: str) -> str:
        return self.graph.shape(x, 2, 4)

    def per_channel(self, values: str) -> str:
        """Reshape [batch, channels], so that it can be added to a map."""
        return self.op("Unsqueeze", values, [2, 3])

    def to_tokens(self, x: str, channels: int) -> str:
        return self.op("Transpose", self.op("Reshape", x, [0, channels, -1]), perm=[0, 2, 1])

    def to_map(self, tokens: str, channels: int, sides: str) -> str:
        return self.graph.reshape(self.op("Transpose", tokens, perm=[0, 2, 1]), 0, channels, sides)

    def upsample(self, x: str, sides: str | None = None, factor: int = 2) -> str:
        return self.graph.upsample(x, sides, factor)

    def _upsampled_conv(self, module: Module, x: str, sides: str | None) -> str:
        x, pads = self.upsample(x, sides), [*module.padding, *module.padding]
        return self.matmul.conv(module, x, pads) or self._conv(module, x, pads)
