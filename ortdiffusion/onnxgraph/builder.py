"""A graph under construction, on onnx's protobuf classes. Weights are read only when written.

Importing onnx takes half a second, nearly all of it for ml_dtypes, which its helpers need. So `pb`
is loaded without the rest of that package, and nodes and tensors are made here.
"""

import dataclasses
import importlib.machinery
import importlib.util
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.manifest import ATTENTION_NODE
from ortdiffusion.onnxgraph import CONTRIB_DOMAIN as CONTRIB_DOMAIN
from ortdiffusion.onnxgraph import Site
from ortdiffusion.onnxgraph.wiring import Wiring, inputs_of
from ortdiffusion.version import __version__


def _load_alone(name: str) -> ModuleType:
    """Run one of onnx's modules. If onnx is imported too, protobuf gives both the same classes."""
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec(name, folders or [])
    if spec is None or spec.loader is None:  # as in an app that has an importer of its own
        return importlib.import_module(name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:  # PyInstaller finds the module by this line too
    from onnx import onnx_ml_pb2

    pb = onnx_ml_pb2
else:
    pb = _load_alone("onnx.onnx_ml_pb2")

FLOAT, FLOAT16, BFLOAT16 = pb.TensorProto.FLOAT, pb.TensorProto.FLOAT16, pb.TensorProto.BFLOAT16
UINT16, INT32, INT64 = pb.TensorProto.UINT16, pb.TensorProto.INT32, pb.TensorProto.INT64
BOOL, INT8, UINT8 = pb.TensorProto.BOOL, pb.TensorProto.INT8, pb.TensorProto.UINT8

Dimensions: TypeAlias = Sequence[int | str]

# Each element type's name, which is numpy's wherever that has the type.
TYPE_NAMES = {number: name.lower() for name, number in pb.TensorProto.DataType.items()}
TYPE_NAMES |= {pb.TensorProto.FLOAT: "float32", pb.TensorProto.DOUBLE: "float64"}
_TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}


def numpy_type(dtype: int) -> np.dtype[Any]:
    if dtype == pb.TensorProto.BFLOAT16:
        import ml_dtypes  # noqa: F401 (it adds that name to numpy)
    kind: np.dtype[Any] = np.dtype(TYPE_NAMES[dtype])
    return kind


def onnx_type(array: Array) -> int:
    return int(_TYPE_NUMBERS[array.dtype.name])


def make_tensor(name: str, array: Array) -> pb.TensorProto:
    dtype = onnx_type(array)
    return pb.TensorProto(name=name, data_type=dtype, dims=array.shape, raw_data=array.tobytes())


def make_value(name: str, dtype: int, dimensions: Dimensions | None) -> pb.ValueInfoProto:
    """Return a tensor's declaration. Without `dimensions`, its rank is unknown."""
    tensor = pb.TypeProto.Tensor(elem_type=dtype)
    if dimensions is not None:
        sizes = ({"dim_param" if isinstance(d, str) else "dim_value": d} for d in dimensions)
        tensor.shape.CopyFrom(pb.TensorShapeProto(dim=list(sizes)))
    return pb.ValueInfoProto(name=name, type=pb.TypeProto(tensor_type=tensor))


def make_node(
    op_type: str, inputs: Sequence[str], name: str, domain: str | None = None, **attributes: Any
) -> pb.NodeProto:
    """Return a node that is named after its one output. An attribute of None is left out."""
    node = pb.NodeProto(op_type=op_type, input=inputs, output=[name], name=name, domain=domain)
    for key, value in sorted(attributes.items()):
        if isinstance(value, int | np.integer):
            node.attribute.add(name=key, type="INT", i=int(value))
        elif isinstance(value, float | np.floating):
            node.attribute.add(name=key, type="FLOAT", f=float(value))
        elif isinstance(value, str):
            node.attribute.add(name=key, type="STRING", s=value.encode())
        elif isinstance(value, pb.GraphProto):
            node.attribute.add(name=key, type="GRAPH", g=value)
        elif value is not None:
            node.attribute.add(name=key, type="INTS", ints=value)
    return node


@dataclass(frozen=True)
class Weight:
    """A tensor's shape and type, and a function that reads its values."""

    shape: tuple[int, ...]
    dtype: int
    load: Callable[[], Array]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * numpy_type(self.dtype).itemsize

    def mapped(self, function: Callable[[Array], Array], **changes: Any) -> "Weight":
        return dataclasses.replace(self, load=lambda: function(self.load()), **changes)

    def as_type(self, dtype: int) -> "Weight":
        return self.mapped(lambda values: values.astype(numpy_type(dtype), copy=False), dtype=dtype)


@dataclass(frozen=True)
class Upsampler:
    """Nearest upsampling and a 3 x 3 convolution, from `x` to `y`, written tap by tap."""

    x: str
    sides: str | None  # or twice those of `x`
    taps: list[str]  # [in, out] matrices, row by row
    channels: tuple[int, int]  # in and out
    bias: str
    y: str


class Graph:
    """An ONNX graph whose values are names. A node is named after the module that it comes from."""

    def __init__(
        self, name: str, opset: int, fused: bool, staged: bool = False, for_cuda: bool = False
    ) -> None:
        self.name, self.opset, self.fused, self.staged = name, opset, fused, staged
        self.for_cuda = for_cuda
        self.nodes: list[pb.NodeProto] = []
        self.inputs: dict[str, Dimensions] = {}
        self.outputs: dict[str, Dimensions] = {}
        self.handovers: dict[str, dict[str, Dimensions]] = {}  # each stage's outputs
        self.constants: dict[str, Array] = {}
        self.weights: dict[str, Weight] = {}
        self.dtypes: dict[str, int] = {}
        self.sites: list[Site] = []
        self.upsamplers: list[Upsampler] = []
        self.precise: set[str] = set()  # nodes and inputs that stay fp32 at any precision
        self._scope, self.in_precise_scope = "", False
        self._uses: Counter[str] = Counter()
        self._constant_prefix = "constant"
        self._constant_names: dict[object, str] = {}

    @property
    def module(self) -> str:
        """The module whose nodes are being written."""
        return self._scope

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def input(
        self, name: str, dimensions: Dimensions, dtype: int = FLOAT, precise: bool = False
    ) -> str:
        self.inputs[name], self.dtypes[name] = dimensions, dtype
        if precise:
            self.precise.add(name)
        return name

    def output(self, name: str, value: str, dimensions: Dimensions) -> None:
        self.op("Identity", value, name=name)
        self.outputs[name] = dimensions

    def hand_over(self, stage: str, label: str, value: str, dimensions: Dimensions) -> str:
        """Mark a value that one stage computes for later ones."""
        if not self.staged:
            return value
        name = self.op("Identity", value, name=f"{stage}.{label}")
        self.handovers.setdefault(stage, {})[name] = dimensions
        return name

    def weight(self, name: str, weight: Weight) -> str:
        self.weights[name], self.dtypes[name] = weight, weight.dtype
        return name

    def constant(self, value: Any) -> str:
        """Add a constant. Python's integers become int64, and all floats float32."""
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        elif not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        unused = f"{self._constant_prefix}_{len(self._constant_names)}"
        name = self._constant_names.setdefault(key, unused)
        self.constants[name], self.dtypes[name] = array, onnx_type(array)
        return name

    def op(
        self,
        op_type: str,
        *inputs: Any,
        name: str | None = None,
        dtype: int | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node. Inputs that aren't names become constants; the type is the first one's."""
        names, name = self.names_of(inputs), name or self.fresh_name(op_type)
        self.nodes.append(make_node(op_type, names, name, **attributes))
        self.dtypes[name] = dtype or attributes.get("to") or self.dtypes[names[0]]
        if self.in_precise_scope:
            self.precise.add(name)
        return name

    def names_of(self, inputs: Iterable[Any]) -> list[str]:
        return [value if isinstance(value, str) else self.constant(value) for value in inputs]

    def fresh_name(self, label: str) -> str:
        name = f"{self._scope}/{label}"
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"

    @contextmanager
    def scope(self, name: str | None = None, precise: bool = False) -> Iterator[None]:
        outer = self._scope, self.in_precise_scope
        self._scope, self.in_precise_scope = name or self._scope, precise or outer[1]
        try:
            yield
        finally:
            self._scope, self.in_precise_scope = outer

    def shape(self, value: str, start: int = 0, stop: int | None = None) -> str:
        whole = self.op("Shape", value, dtype=INT64)
        return whole if stop is None else self.op("Slice", whole, [start], [stop])

    def reshape(self, value: str, *sizes: int | str) -> str:
        """Reshape to these sizes. Each is a number, or a value that holds some."""
        pieces = (size if isinstance(size, str) else [size] for size in sizes)
        return self.op("Reshape", value, self.op("Concat", *pieces, axis=0))

    def scan(self, body: Callable[[str], str], vector: str) -> str:
        """Stack the results of `body` for each element of a vector. It may read any value."""
        outer, self.nodes = self.nodes, []
        element = self.fresh_name("element")
        self.dtypes[element] = self.dtypes[vector]
        result = body(element)
        inner = pb.GraphProto(name=element, node=self.nodes, input=self.declared({element: []}))
        inner.output.append(make_value(result, self.dtypes[result], None))
        self.nodes = outer
        return self.op("Scan", vector, dtype=self.dtypes[result], body=inner, num_scan_inputs=1)

    def join(self, first: str, second: str, axis: int, rank: int) -> str:
        """Concatenate two values that may differ in size."""
        if not self.for_cuda:
            return self.op("Concat", first, second, axis=axis)
        # Before ONNX Runtime 1.31, such a Concat copies four tables to the card at every run.
        name = self.fresh_name("Concat")

        def padded(value: str, other: str, place: int) -> str:
            pads = [0] * place, self.shape(other, axis, axis + 1), [0] * (2 * rank - 1 - place)
            return self.op("Pad", value, self.op("Concat", *filter(None, pads), axis=0))

        with self.scope(name):
            first, second = padded(first, second, rank + axis), padded(second, first, axis)
            return self.op("Add", first, second, name=name)

    def size_as_operand(self, size: str) -> str:
        """Return a size of one element in a form that suits arithmetic with tensors."""
        if not self.for_cuda:
            return size
        # Sizes are on the host. Range passes one as its kernel's argument, where others copy it.
        start = self.op("Squeeze", size, [0])
        return self.op("Range", start, self.op("Add", start, 1), 1)

    def upsample(self, x: str, sides: str | None = None, factor: int = 2) -> str:
        """Upsample a channels-first map by nearest neighbour, by `factor` or else to `sides`."""
        target: list[Any] = [[1.0, 1.0, float(factor), float(factor)]]
        if sides is not None:
            target = ["", self.op("Concat", self.shape(x, 0, 2), sides, axis=0)]
        return self.op(
            "Resize",
            x,
            "",
            *target,
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        )

    def reduce(self, op_type: str, value: str, axes: list[int]) -> str:
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.op(op_type, value, axes)
        return self.op(op_type, value, axes=axes)

    def nodes_for(self, outputs: Iterable[str]) -> list[pb.NodeProto]:
        """Return the nodes that compute these outputs."""
        return Wiring(self.nodes).upstream(outputs)[0]

    def to_model(self) -> pb.ModelProto:
        """Return a model with the weights as inputs, so tools keep their names and need no data."""
        from onnx import helper

        used = {name for node in self.nodes for name in inputs_of(node)}
        weights = {name: weight.shape for name, weight in self.weights.items() if name in used}
        graph = helper.make_graph(
            self.nodes,
            self.name,
            self.declared({**self.inputs, **weights}),
            self.declared(self.outputs),
            [make_tensor(key, v) for key, v in self.constants.items() if key in used],
        )
        fused = [node for node in graph.node if node.op_type == "MultiHeadAttention"]
        for number, node in enumerate(fused):
            node.name = ATTENTION_NODE.format(number)
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = helper.find_min_ir_version_for(opsets)
        domains = sorted({node.domain for node in graph.node} - {""})
        opsets += [helper.make_opsetid(domain, 1) for domain in domains]
        return helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=ir_version,
            producer_name="ortdiffusion",
            producer_version=__version__,
        )

    def declared(self, values: Mapping[str, Dimensions]) -> list[pb.ValueInfoProto]:
        return [make_value(name, self.dtypes[name], shape) for name, shape in values.items()]
