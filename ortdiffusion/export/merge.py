"""Joining two ONNX models under one `If`, with equal weights stored once."""

import copy
import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.files import check_writable
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph import STANDARD_DOMAINS
from ortdiffusion.onnxgraph.files import OnnxFile, append_tensor
from ortdiffusion.onnxgraph.wiring import attributes_of, rename, subgraphs
from ortdiffusion.version import __version__

_FLAG = "use_first"
_OPTIONAL_OPSET = 15
# The first IR versions in which weights needn't be inputs, and with the optional type.
_FLAG_IR_VERSION, _OPTIONAL_IR_VERSION = 4, 8
# Shapes and axes must be inside the graph file, where shape inference can read them.
_LARGEST_INLINE_BYTES = 1024


def merge(
    first: Path, second: Path, output: Path, force: bool, if_given: str | None = None
) -> Path:
    """Write the joined model. It runs `first` if the added input `use_first` is true.

    With `if_given`, it runs the model that has that input whenever the input is given.
    """
    data_path = output.with_name(f"{output.name}.data")
    check_writable(output.parent)
    sides = [OnnxFile.open(first), OnnxFile.open(second)]
    sources = {path.resolve() for side in sides for path in side.files()}
    for path in (output, data_path):
        elsewhere = f"another {option('output')}"
        if path.resolve() in sources or path.is_dir():
            cause = f"{path} is a folder or one of the graphs' own files"
            raise InputError(f"{cause}. Use {elsewhere}.", field="output")
        if path.exists() and not force:
            remedy = f"Replace it with {option('force', True)}, or use {elsewhere}"
            raise InputError(f"{path} exists. {remedy}.", field="output")
    joint = _Joint(sides, if_given)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".merge-", dir=output.parent) as name:
            work = Path(name)
            with (work / data_path.name).open("wb") as data:
                model = joint.model(_WeightStore(data))
            (work / output.name).write_bytes(model.SerializeToString())
            if (work / data_path.name).stat().st_size:
                (work / data_path.name).replace(data_path)
            (work / output.name).replace(output)
    except OSError as error:
        raise ExportError(f"Can't write {output}: {first_line(error)}. Check the disk.") from error
    return output


class _Joint:
    """The interface that two models share. Its constructor raises if they can't be joined."""

    def __init__(self, sides: list[OnnxFile], if_given: str | None) -> None:
        self._sides, self._if_given = sides, if_given
        self._opsets, self._inputs = _joint_opsets(sides), _joint_inputs(sides)
        self._outputs, self._functions = _joint_outputs(sides), _joint_functions(sides)
        if if_given is not None:
            _check_can_choose(sides, if_given)
        elif any(value.name == _FLAG for value in (*self._inputs, *self._outputs)):
            raise _conflict(f"the name {_FLAG} is taken", "Rename it")

    def model(self, store: "_WeightStore") -> onnx.ModelProto:
        sides, inputs, given = self._sides, self._inputs, self._if_given
        defaults = _input_defaults(sides, [value for value in inputs if value.name != given])
        labelled = zip(sides, ("first", "second"), strict=True)
        in_order = sorted(labelled, key=lambda pair: given not in pair[0].inputs)
        then, other = (_as_branch(side, label, store) for side, label in in_order)
        if given is None:
            condition, nodes, ir_version = _FLAG, [], _FLAG_IR_VERSION
            inputs.insert(0, helper.make_tensor_value_info(_FLAG, TensorProto.BOOL, []))
        else:  # by the optional type, since a default would have to reserve a value for "absent"
            condition, ir_version = f"{given}.is_given", _OPTIONAL_IR_VERSION
            nodes = [helper.make_node("OptionalHasElement", [given], [condition])]
            (value,) = (value for value in inputs if value.name == given)
            value.type.CopyFrom(helper.make_optional_type_proto(value.type))
            rename(then.node, {given: f"{given}.value"})
            then.node.insert(0, helper.make_node("OptionalGetElement", [given], [f"{given}.value"]))
        names = [value.name for value in self._outputs]
        nodes += [helper.make_node("If", [condition], names, then_branch=then, else_branch=other)]
        initializers = [*store.tensors.values(), *defaults]
        return helper.make_model(
            helper.make_graph(nodes, "merged", inputs, self._outputs, initializers),
            opset_imports=self._opsets,
            functions=self._functions,
            ir_version=max(ir_version, *(side.model.ir_version for side in sides)),
            producer_name="ortdiffusion",
            producer_version=__version__,
        )


def _conflict(reason: str, remedy: str) -> InputError:
    return InputError(f"The graphs can't be merged: {reason}. {remedy}.")


def _joint_opsets(sides: list[OnnxFile]) -> list[onnx.OperatorSetIdProto]:
    versions: dict[str, int] = {}
    for side in sides:
        for opset in side.model.opset_import:
            domain = "" if opset.domain in STANDARD_DOMAINS else opset.domain
            if versions.setdefault(domain, opset.version) != opset.version:
                raise _conflict(
                    f"they use opsets {versions[domain]} and {opset.version} of {domain or 'ONNX'}",
                    "Export both with the same opset",
                )
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def _joint_functions(sides: list[OnnxFile]) -> list[onnx.FunctionProto]:
    known: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for function in (function for side in sides for function in side.model.functions):
        key = (function.domain, function.name, function.overload)
        if known.setdefault(key, function) != function:
            raise _conflict(f"they define {function.name} differently", "Inline their functions")
    return list(known.values())


def _common(first: ValueInfoProto, second: ValueInfoProto) -> ValueInfoProto:
    """Return a declaration that admits the values of both."""
    if first.type == second.type:
        return copy.deepcopy(first)
    kinds = [value.type.tensor_type for value in (first, second)]
    if kinds[0].elem_type != kinds[1].elem_type or not first.type.HasField("tensor_type"):
        types = " and ".join(TensorProto.DataType.Name(kind.elem_type).lower() for kind in kinds)
        raise _conflict(f"{first.name} has the types {types}", "Give it one type in both")
    if len(kinds[0].shape.dim) != len(kinds[1].shape.dim):
        raise _conflict(f"{first.name} has different ranks", "Give it one rank in both")
    common = copy.deepcopy(first)
    for ours, theirs in zip(common.type.tensor_type.shape.dim, kinds[1].shape.dim, strict=True):
        if ours != theirs:
            ours.Clear()
    return common


def _joint_inputs(sides: list[OnnxFile]) -> list[ValueInfoProto]:
    first, second = (side.inputs for side in sides)
    union = first | second
    if clash := union.keys() & {value.name for value in sides[0].model.graph.output}:
        raise _conflict(f"{clash.pop()} is both an input and an output", "Rename one")
    for name in union.keys() - (first.keys() & second.keys()):
        if not union[name].type.HasField("tensor_type"):
            raise _conflict(f"only one has {name}, which isn't a tensor", "Add it to both")
    return [_common(first.get(name, value), value) for name, value in union.items()]


def _joint_outputs(sides: list[OnnxFile]) -> list[ValueInfoProto]:
    """Return the outputs, matched by name where the names agree and otherwise by position."""
    first, second = (side.model.graph.output for side in sides)
    if len(first) != len(second):
        raise _conflict(f"they have {len(first)} and {len(second)} outputs", "Give both the same")
    names = [value.name for value in first]
    if set(names) == {value.name for value in second}:
        second.sort(key=lambda value: names.index(value.name))
    return [_common(ours, theirs) for ours, theirs in zip(first, second, strict=True)]


def _input_defaults(sides: list[OnnxFile], inputs: list[ValueInfoProto]) -> list[TensorProto]:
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
            raise _conflict(f"their defaults for {value.name} differ", "Rename one")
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


def _check_can_choose(sides: list[OnnxFile], name: str) -> None:
    """Raise unless just one side has this input, and their opset lets it be optional."""
    first, second = (side.inputs.keys() for side in sides)
    if name not in first ^ second:
        cause = f"Both graphs have the input {name!r}, so it can't choose between them."
        if name not in first:
            cause = f"Neither graph has an input {name!r}."
        remedy = "Export one with a tensor for that input, and one with None."
        if choices := sorted(first ^ second):
            remedy = f"Name one that only one graph has: {', '.join(choices)}."
        raise InputError(f"{cause} {remedy}", field="if_given")
    if (opset := max(side.opset for side in sides)) < _OPTIONAL_OPSET:
        raise _conflict(
            f"an optional input needs opset {_OPTIONAL_OPSET}, and they use {opset}",
            f"Export both with opset {_OPTIONAL_OPSET} or later",
        )


class _WeightStore:
    """The joint model's initializers. Large ones go to a data file."""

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


def _as_branch(side: OnnxFile, label: str, store: _WeightStore) -> GraphProto:
    """Return the side's graph with its weights moved out, and its own names under a prefix."""
    names = {"": "", **{name: name for name in side.inputs}}
    graph = side.model.graph
    _move_out(graph, names, side, label, store)
    # A branch must produce its outputs itself, even one that is an input or a weight.
    for position, value in enumerate(graph.output):
        result = f"{label}.output_{position}"
        graph.node.append(helper.make_node("Identity", [value.name], [result]))
        value.name = result
    return helper.make_graph(graph.node, label, [], graph.output)


def _move_out(
    graph: GraphProto, outer: dict[str, str], side: OnnxFile, label: str, store: _WeightStore
) -> None:
    """Move weights to the store, and put `label` before each name. `outer` has those in scope."""
    names = dict(outer)
    is_top = graph is side.model.graph
    for tensor in graph.initializer:
        if not (is_top and tensor.name in outer):
            stored = f"{label}/{tensor.name}" + ("" if is_top else f"/{len(store.tensors)}")
            names[tensor.name] = store.add(stored, side.loaded(tensor))
    if not is_top:
        for value in graph.input:
            names[value.name] = f"{label}/{value.name}"
            value.name = names[value.name]
    for node in graph.node:
        node.name = node.name and f"{label}/{node.name}"
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            _move_out(inner, names, side, label, store)
        if node.op_type == "Constant" and (constant := attributes_of(node).get("value")):
            stored = f"{label}.constant_{len(store.tensors)}"
            node.input.append(store.add(stored, side.loaded(constant.t)))
            node.op_type = "Identity"
            del node.attribute[:]
        names |= {name: f"{label}/{name}" for name in node.output if name}
        node.output[:] = [names[name] for name in node.output]
    for value in graph.output:
        if not is_top and value.name in {tensor.name for tensor in graph.initializer}:
            result = f"{label}/{value.name}"
            graph.node.append(helper.make_node("Identity", [names[value.name]], [result]))
            names[value.name] = result
        value.name = names.get(value.name, value.name)
    del graph.initializer[:], graph.value_info[:]
