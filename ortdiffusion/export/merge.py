"""Joining two ONNX models under one `If`, with equal weights stored once."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.files import check_writable
from ortdiffusion.onnxgraph.files import OnnxFile, append_tensor, subgraphs
from ortdiffusion.version import __version__


@dataclass(frozen=True)
class Side(OnnxFile):
    label: str


def open_side(label: str, path: Path) -> Side:
    return Side(path, OnnxFile.open(path).model, label)


def conflict(reason: str, remedy: str) -> InputError:
    return InputError(f"The graphs can't be merged: {reason}. {remedy}.")


def joint_opsets(sides: list[Side]) -> list[onnx.OperatorSetIdProto]:
    versions: dict[str, int] = {}
    for side in sides:
        for opset in side.model.opset_import:
            domain = "" if opset.domain == "ai.onnx" else opset.domain
            if versions.setdefault(domain, opset.version) != opset.version:
                raise conflict(
                    f"they use opsets {versions[domain]} and {opset.version} of {domain or 'ONNX'}",
                    "Export both with the same opset",
                )
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def joint_functions(sides: list[Side]) -> list[onnx.FunctionProto]:
    known: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for function in (function for side in sides for function in side.model.functions):
        key = (function.domain, function.name, function.overload)
        if known.setdefault(key, function) != function:
            raise conflict(f"they define {function.name} differently", "Inline their functions")
    return list(known.values())


def _common(first: ValueInfoProto, second: ValueInfoProto) -> ValueInfoProto:
    """Return a declaration that admits the values of both."""
    if first.type == second.type:
        return copy.deepcopy(first)
    kinds = [value.type.tensor_type for value in (first, second)]
    if kinds[0].elem_type != kinds[1].elem_type or not first.type.HasField("tensor_type"):
        types = " and ".join(TensorProto.DataType.Name(kind.elem_type).lower() for kind in kinds)
        raise conflict(f"{first.name} has the types {types}", "Give it one type in both")
    if len(kinds[0].shape.dim) != len(kinds[1].shape.dim):
        raise conflict(f"{first.name} has different ranks", "Give it one rank in both")
    common = copy.deepcopy(first)
    for ours, theirs in zip(common.type.tensor_type.shape.dim, kinds[1].shape.dim, strict=True):
        if ours != theirs:
            ours.Clear()
    return common


def joint_inputs(sides: list[Side]) -> list[ValueInfoProto]:
    first, second = (side.inputs for side in sides)
    union = first | second
    if clash := union.keys() & {value.name for value in sides[0].model.graph.output}:
        raise conflict(f"{clash.pop()} is both an input and an output", "Rename one")
    for name in union.keys() - (first.keys() & second.keys()):
        if not union[name].type.HasField("tensor_type"):
            raise conflict(f"only one has {name}, which isn't a tensor", "Add it to both")
    return [_common(first.get(name, value), value) for name, value in union.items()]


def joint_outputs(sides: list[Side]) -> list[ValueInfoProto]:
    """Return the outputs, matched by name where the names agree and otherwise by position."""
    first, second = (side.model.graph.output for side in sides)
    if len(first) != len(second):
        raise conflict(f"they have {len(first)} and {len(second)} outputs", "Give both the same")
    names = [value.name for value in first]
    if set(names) == {value.name for value in second}:
        second.sort(key=lambda value: names.index(value.name))
    return [_common(ours, theirs) for ours, theirs in zip(first, second, strict=True)]


def input_defaults(sides: list[Side], inputs: list[ValueInfoProto]) -> list[TensorProto]:
    """Return values for optional inputs: a graph's own, or a filler for the other branch."""
    defaults = []
    for value in inputs:
        users = [side for side in sides if value.name in side.inputs]
        own = [
            numpy_helper.to_array(side.loaded(tensor))
            for side in users
            for tensor in side.model.graph.initializer
            if tensor.name == value.name
        ]
        if len(own) == 2 and not np.array_equal(own[0], own[1]):
            raise conflict(f"their defaults for {value.name} differ", "Rename one")
        if own:
            defaults.append(numpy_helper.from_array(own[0], value.name))
        elif len(users) == 1:
            # Empty, to take no space. A scalar can't be, so it is NaN if its type allows.
            tensor = value.type.tensor_type
            if tensor.shape.dim:
                tensor.shape.dim[0].Clear()
            shape = [dimension.dim_value for dimension in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            filler = np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
            defaults.append(numpy_helper.from_array(filler, value.name))
    return defaults


_FLAG = "use_first"
_OPTIONAL_OPSET = 15


class FlagSwitch:
    """Runs the first model when the added input `use_first` is true."""

    ir_version = 4  # the first in which weights needn't be inputs

    def __init__(self, sides: list[Side]) -> None:
        outputs = [value.name for value in sides[0].model.graph.output]
        if _FLAG in outputs or any(_FLAG in side.inputs for side in sides):
            raise conflict(f"the name {_FLAG} is taken", "Rename it")
        self.sides = sides

    def inputs(self, joint: list[ValueInfoProto]) -> list[ValueInfoProto]:
        return [helper.make_tensor_value_info(_FLAG, TensorProto.BOOL, []), *joint]

    def nodes(self, then: GraphProto, other: GraphProto, outputs: list[str]) -> list[NodeProto]:
        return [helper.make_node("If", [_FLAG], outputs, then_branch=then, else_branch=other)]


class InputSwitch:
    """Runs the model that has the input `name` when it is given, whatever its value.

    The input gets ONNX's optional type. A default would have to reserve one value for "absent".
    """

    ir_version = 8  # the first with that type

    def __init__(self, sides: list[Side], name: str) -> None:
        _check_one_side_has(sides, name)
        opsets = (each for side in sides for each in side.model.opset_import)
        version = max((o.version for o in opsets if o.domain in ("", "ai.onnx")), default=0)
        if version < _OPTIONAL_OPSET:
            raise conflict(
                f"an optional input needs opset {_OPTIONAL_OPSET}, and they use {version}",
                f"Export both with opset {_OPTIONAL_OPSET} or later",
            )
        self._name = name
        self.sides = sorted(sides, key=lambda side: name not in side.inputs)

    def inputs(self, joint: list[ValueInfoProto]) -> list[ValueInfoProto]:
        return [
            helper.make_value_info(value.name, helper.make_optional_type_proto(value.type))
            if value.name == self._name
            else value
            for value in joint
        ]

    def nodes(self, then: GraphProto, other: GraphProto, outputs: list[str]) -> list[NodeProto]:
        is_given, value = f"{self._name}.is_given", f"{self._name}.value"
        _read_instead(then, self._name, value)
        then.node.insert(0, helper.make_node("OptionalGetElement", [self._name], [value]))
        return [
            helper.make_node("OptionalHasElement", [self._name], [is_given]),
            helper.make_node("If", [is_given], outputs, then_branch=then, else_branch=other),
        ]


def _check_one_side_has(sides: list[Side], name: str) -> None:
    first, second = (side.inputs.keys() for side in sides)
    if name in first ^ second:
        return
    cause = f"Both graphs have the input {name!r}, so it can't choose between them."
    if name not in first:
        cause = f"Neither graph has an input {name!r}."
    if choices := sorted(first ^ second):
        raise InputError(f"{cause} Name one that only one graph has: {', '.join(choices)}.")
    raise InputError(f"{cause} Export one with a tensor for that input, and one with None.")


def _read_instead(graph: GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in subgraphs(node):
            _read_instead(inner, old, new)


# Shapes and axes must be inside the graph file, where shape inference can read them.
_LARGEST_INLINE_BYTES = 1024


class WeightStore:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self.tensors: dict[tuple[object, ...], TensorProto] = {}

    def add(self, name: str, tensor: TensorProto) -> str:
        """Store a tensor unless an equal one is there, and return the name it goes by."""
        if not tensor.HasField("raw_data"):
            tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
        data = tensor.raw_data
        key = (tensor.data_type, *tensor.dims, hashlib.sha256(data).digest(), *tensor.string_data)
        if key not in self.tensors:
            if len(data) > _LARGEST_INLINE_BYTES:
                stored = append_tensor(self._data, name, tensor.data_type, tensor.dims, data)
            else:
                stored = copy.deepcopy(tensor)
                stored.name = name
            self.tensors[key] = stored
        return self.tensors[key].name


def as_branch(side: Side, store: WeightStore) -> GraphProto:
    """Return the side's graph with its weights moved out, and its own names under a prefix."""
    names = {"": "", **{name: name for name in side.inputs}}
    graph = side.model.graph
    _move_out(graph, names, side, store)
    # A branch must produce its outputs itself, even one that is an input or a weight.
    for position, value in enumerate(graph.output):
        result = f"{side.label}.output_{position}"
        graph.node.append(helper.make_node("Identity", [value.name], [result]))
        value.name = result
    return helper.make_graph(graph.node, side.label, [], graph.output)


def _move_out(graph: GraphProto, outer: dict[str, str], side: Side, store: WeightStore) -> None:
    names = dict(outer)
    is_top = graph is side.model.graph
    for tensor in graph.initializer:
        if not (is_top and tensor.name in outer):
            label = f"{side.label}/{tensor.name}" + ("" if is_top else f"/{len(store.tensors)}")
            names[tensor.name] = store.add(label, side.loaded(tensor))
    if not is_top:
        for value in graph.input:
            names[value.name] = f"{side.label}/{value.name}"
            value.name = names[value.name]
    for node in graph.node:
        node.name = node.name and f"{side.label}/{node.name}"
        node.input[:] = [names[name] for name in node.input]
        for inner in subgraphs(node):
            _move_out(inner, names, side, store)
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                label = f"{side.label}.constant_{len(store.tensors)}"
                node.input.append(store.add(label, side.loaded(attribute.t)))
        if node.op_type == "Constant" and node.input:
            node.op_type = "Identity"
            del node.attribute[:]
        names |= {name: f"{side.label}/{name}" for name in node.output if name}
        node.output[:] = [names[name] for name in node.output]
    for value in graph.output:
        if not is_top and value.name in {tensor.name for tensor in graph.initializer}:
            result = f"{side.label}/{value.name}"
            graph.node.append(helper.make_node("Identity", [names[value.name]], [result]))
            names[value.name] = result
        value.name = names[value.name]
    del graph.initializer[:], graph.value_info[:]


def merge(
    first: Path, second: Path, output: Path, force: bool, if_given: str | None = None
) -> Path:
    data_path = output.with_name(f"{output.name}.data")
    check_writable(output.parent)
    sides = [open_side("first", first), open_side("second", second)]
    sources = {path.resolve() for side in sides for path in side.files()}
    for path in (output, data_path):
        if path.resolve() in sources or path.is_dir():
            raise InputError(f"{path} is a folder or one of the graphs' own files. Use another -o.")
        if path.exists() and not force:
            raise InputError(f"{path} exists. Replace it with --force, or use another -o.")
    opsets, inputs, outputs = joint_opsets(sides), joint_inputs(sides), joint_outputs(sides)
    functions = joint_functions(sides)
    switch = FlagSwitch(sides) if if_given is None else InputSwitch(sides, if_given)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".merge-", dir=output.parent) as name:
            work = Path(name)
            with (work / data_path.name).open("wb") as data:
                store = WeightStore(data)
                defaults = input_defaults(sides, [v for v in inputs if v.name != if_given])
                then, other = (as_branch(side, store) for side in switch.sides)
            nodes = switch.nodes(then, other, [value.name for value in outputs])
            initializers = [*store.tensors.values(), *defaults]
            model = helper.make_model(
                helper.make_graph(nodes, "merged", switch.inputs(inputs), outputs, initializers),
                opset_imports=opsets,
                functions=functions,
                ir_version=max(switch.ir_version, *(side.model.ir_version for side in sides)),
                producer_name="ortdiffusion",
                producer_version=__version__,
            )
            (work / output.name).write_bytes(model.SerializeToString())
            if (work / data_path.name).stat().st_size:
                (work / data_path.name).replace(data_path)
            (work / output.name).replace(output)
    except OSError as error:
        raise ExportError(f"Can't write {output}: {first_line(error)}. Check the disk.") from error
    return output
