"""What the merged model declares, if the two agree well enough."""

import copy

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from ortdiffusion.export.merge.sides import Side, conflict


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
