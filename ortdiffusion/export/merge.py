"""Joining two ONNX models under one `If`, with equal weights stored once."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from ortdiffusion import __version__
from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.writer import DataFile
from ortdiffusion.runtime.images import check_writable

SWITCH = "use_first"
# Shapes and axes must be inside the graph file, where shape inference can read them.
_LARGEST_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Side:
    label: str
    path: Path
    model: onnx.ModelProto

    @property
    def inputs(self) -> dict[str, ValueInfoProto]:
        graph = self.model.graph
        # Before IR version 4, every weight had to be listed as an input.
        weights = {t.name for t in graph.initializer} if self.model.ir_version < 4 else set()
        return {value.name: value for value in graph.input if value.name not in weights}


def merge(first: Path, second: Path, output: Path, force: bool) -> Path:
    data_path = output.with_name(f"{output.name}.data")
    check_writable(output.parent)
    sides = [_open("first", first), _open("second", second)]
    sources = {path.resolve() for side in sides for path in _files(side)}
    for path in (output, data_path):
        if path.resolve() in sources or path.is_dir():
            raise InputError(f"{path} is a folder or one of the graphs' own files. Use another -o.")
        if path.exists() and not force:
            raise InputError(f"{path} exists. Replace it with --force, or use another -o.")
    opsets, inputs, outputs = _opsets(sides), _inputs(sides), _outputs(sides)
    functions = _functions(sides)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            work = Path(
                stack.enter_context(TemporaryDirectory(prefix=".merge-", dir=output.parent))
            )
            with DataFile(work / data_path.name) as data:
                store = _WeightStore(data)
                defaults = _defaults(sides, inputs)
                branches = [_branch(side, store) for side in sides]
            switch = helper.make_node(
                "If",
                [SWITCH],
                [value.name for value in outputs],
                then_branch=branches[0],
                else_branch=branches[1],
            )
            flag = helper.make_tensor_value_info(SWITCH, TensorProto.BOOL, [])
            initializers = [*store.tensors.values(), *defaults]
            model = helper.make_model(
                helper.make_graph([switch], "merged", [flag, *inputs], outputs, initializers),
                opset_imports=opsets,
                functions=functions,
                ir_version=max(4, *(side.model.ir_version for side in sides)),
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


def _open(label: str, path: Path) -> Side:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output:
            raise ValueError("it has no outputs")
    except Exception as error:  # protobuf's DecodeError, among others
        raise InputError(f"Can't read {path} as ONNX: {first_line(error)}. Check it.") from error
    side = Side(label, path, model)
    if any(graph.sparse_initializer for graph in _graphs(model.graph)):
        raise _conflict(f"{path} has sparse weights", "Make them dense")
    for file in _files(side):
        if not file.is_file():
            raise InputError(f"{path} keeps its weights in {file}, which is missing. Restore it.")
    return side


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else ())):
                yield from _graphs(inner)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for each in _graphs(graph):
        yield from each.initializer
        yield from (a.t for node in each.node for a in node.attribute if a.HasField("t"))


def _files(side: Side) -> set[Path]:
    entries = (entry for tensor in _tensors(side.model.graph) for entry in tensor.external_data)
    return {side.path, *(side.path.parent / e.value for e in entries if e.key == "location")}


def _conflict(reason: str, remedy: str) -> InputError:
    return InputError(f"The graphs can't be merged: {reason}. {remedy}.")


def _opsets(sides: list[Side]) -> list[onnx.OperatorSetIdProto]:
    versions: dict[str, int] = {}
    for side in sides:
        for opset in side.model.opset_import:
            domain = "" if opset.domain == "ai.onnx" else opset.domain
            if versions.setdefault(domain, opset.version) != opset.version:
                raise _conflict(
                    f"they use opsets {versions[domain]} and {opset.version} of {domain or 'ONNX'}",
                    "Export both with the same opset",
                )
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def _functions(sides: list[Side]) -> list[onnx.FunctionProto]:
    known: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for function in (function for side in sides for function in side.model.functions):
        if (
            known.setdefault((function.domain, function.name, function.overload), function)
            != function
        ):
            raise _conflict(f"they define {function.name} differently", "Inline their functions")
    return list(known.values())


def _common(first: ValueInfoProto, second: ValueInfoProto) -> ValueInfoProto:
    """A declaration that admits the values of both."""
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


def _inputs(sides: list[Side]) -> list[ValueInfoProto]:
    first, second = (side.inputs for side in sides)
    union = first | second
    if SWITCH in union or any(v.name == SWITCH for v in sides[0].model.graph.output):
        raise _conflict(f"the name {SWITCH} is taken", "Rename it")
    if clash := union.keys() & {value.name for value in sides[0].model.graph.output}:
        raise _conflict(f"{clash.pop()} is both an input and an output", "Rename one")
    for name in union.keys() - (first.keys() & second.keys()):
        if not union[name].type.HasField("tensor_type"):
            raise _conflict(f"only one has {name}, which isn't a tensor", "Add it to both")
    return [_common(first.get(name, value), value) for name, value in union.items()]


def _outputs(sides: list[Side]) -> list[ValueInfoProto]:
    """Matched by name where the names agree, and otherwise by position."""
    first, second = (side.model.graph.output for side in sides)
    if len(first) != len(second):
        raise _conflict(f"they have {len(first)} and {len(second)} outputs", "Give both the same")
    names = [value.name for value in first]
    if set(names) == {value.name for value in second}:
        second.sort(key=lambda value: names.index(value.name))
    return [_common(ours, theirs) for ours, theirs in zip(first, second, strict=True)]


def _defaults(sides: list[Side], inputs: list[ValueInfoProto]) -> list[TensorProto]:
    """Values for inputs that may be left out: a graph's own, or a filler for the other branch."""
    defaults = []
    for value in inputs:
        users = [side for side in sides if value.name in side.inputs]
        own = [
            numpy_helper.to_array(_loaded(tensor, side))
            for side in users
            for tensor in side.model.graph.initializer
            if tensor.name == value.name
        ]
        if len(own) == 2 and not np.array_equal(own[0], own[1]):
            raise _conflict(f"their defaults for {value.name} differ", "Rename one")
        if own:
            defaults.append(numpy_helper.from_array(own[0], value.name))
        elif len(users) == 1:
            # Empty, to take no room. A scalar can't be, so it is NaN if its type allows.
            tensor = value.type.tensor_type
            if tensor.shape.dim:
                tensor.shape.dim[0].Clear()
            shape = [dimension.dim_value for dimension in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            filler = np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
            defaults.append(numpy_helper.from_array(filler, value.name))
    return defaults


def _loaded(tensor: TensorProto, side: Side) -> TensorProto:
    if not uses_external_data(tensor):
        return tensor
    whole = copy.deepcopy(tensor)
    try:
        load_external_data_for_tensor(whole, str(side.path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(
            f"Can't read the weights of {side.path}: {first_line(error)}. Restore its data file."
        ) from error
    whole.data_location = TensorProto.DEFAULT
    del whole.external_data[:]
    return whole


class _WeightStore:
    def __init__(self, data: DataFile) -> None:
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
                stored = self._data.append(name, tensor.data_type, tensor.dims, memoryview(data))
            else:
                stored = copy.deepcopy(tensor)
                stored.name = name
            self.tensors[key] = stored
        return self.tensors[key].name


def _branch(side: Side, store: _WeightStore) -> GraphProto:
    """The side's graph with its weights moved out, and its own names under a prefix."""
    names = {"": "", **{name: name for name in side.inputs}}
    graph = side.model.graph
    _move_out(graph, names, side, store)
    # A branch must produce its outputs itself, even one that is an input or a weight.
    for position, value in enumerate(graph.output):
        result = f"{side.label}.output_{position}"
        graph.node.append(helper.make_node("Identity", [value.name], [result]))
        value.name = result
    return helper.make_graph(graph.node, side.label, [], graph.output)


def _move_out(graph: GraphProto, outer: dict[str, str], side: Side, store: _WeightStore) -> None:
    names = dict(outer)
    is_top = graph is side.model.graph
    for tensor in graph.initializer:
        if not (is_top and tensor.name in outer):
            label = f"{side.label}/{tensor.name}" + ("" if is_top else f"/{len(store.tensors)}")
            names[tensor.name] = store.add(label, _loaded(tensor, side))
    if not is_top:
        for value in graph.input:
            names[value.name] = f"{side.label}/{value.name}"
            value.name = names[value.name]
    for node in graph.node:
        node.name = node.name and f"{side.label}/{node.name}"
        node.input[:] = [names[name] for name in node.input]
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else ())):
                _move_out(inner, names, side, store)
            if node.op_type == "Constant" and attribute.HasField("t"):
                label = f"{side.label}.constant_{len(store.tensors)}"
                node.input.append(store.add(label, _loaded(attribute.t, side)))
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
