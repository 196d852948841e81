"""A graph from another tool: whether it fits, what precision it has, and copying it in."""

import math
from collections.abc import Iterator
from pathlib import Path

from onnx import TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import uses_external_data

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import DATA_FILE, GRAPH_FILE
from ortdiffusion.onnxgraph.files import OnnxFile, append_tensor
from ortdiffusion.runtime.adapters.splice import SITES_KEY

STANDARD_DOMAINS = ("", "ai.onnx")
# The runtime converts between the types of each group.
_ALIKE = ({TensorProto.FLOAT, TensorProto.FLOAT16}, {TensorProto.INT32, TensorProto.INT64})
# From the least exact: the types of weights that give each precision away.
_WEIGHT_TYPES = {
    "int4": {TensorProto.INT4, TensorProto.UINT4},
    "int8": {TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2},
    "bf16": {TensorProto.BFLOAT16},
    "fp16": {TensorProto.FLOAT16},
}


def check_interface(new: OnnxFile, present: OnnxFile, part: str, unread: set[str]) -> None:
    """Raise unless `new` takes all that `present` takes, and gives what is read of it."""
    outputs, wanted = ({v.name: v for v in each.model.graph.output} for each in (new, present))
    wanted = {name: v for name, v in wanted.items() if name in outputs or name not in unread}
    # Some tools list weights as inputs too, which then need no value.
    optional = {tensor.name for tensor in new.model.graph.initializer}
    faults = [
        *_differences("input", new.inputs, present.inputs),
        *(f"it needs the input {name}" for name in new.inputs.keys() - present.inputs - optional),
        *_differences("output", outputs, wanted),
    ]
    if faults:
        raise InputError(
            f"{new.path} doesn't fit as the {part}: {'; '.join(faults)}. Keep the inputs and "
            f"outputs of {present.path}, which `ortdiffusion info --json` lists."
        )


def _differences(
    side: str, given: dict[str, ValueInfoProto], wanted: dict[str, ValueInfoProto]
) -> Iterator[str]:
    for name, value in wanted.items():
        if name not in given:
            yield f"it lacks the {side} {name}"
            continue
        kinds = {each.type.tensor_type.elem_type for each in (given[name], value)}
        shape, expected = _shape(given[name]), _shape(value) or []
        # An open size may stand for a fixed one. An unknown shape shows when the graph runs.
        pairs = zip(shape or [], expected, strict=False)
        fits = shape is None or (
            len(shape) == len(expected) and all(isinstance(a, str) or a == b for a, b in pairs)
        )
        if not (fits and (len(kinds) == 1 or kinds in _ALIKE)):
            yield f"its {side} {name} is {_describe(given[name])}, not {_describe(value)}"


def _shape(value: ValueInfoProto) -> list[int | str] | None:
    tensor = value.type.tensor_type
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim]
    return sizes if tensor.HasField("shape") else None


def _describe(value: ValueInfoProto) -> str:
    kind = TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
    return f"{kind} [{', '.join(map(str, _shape(value) or []))}]"


def precision_of(file: OnnxFile) -> str:
    """Return the least exact precision that its weights have."""
    nodes = [node for graph in file.graphs() for node in graph.node]
    packed = (node for node in nodes if node.op_type == "MatMulNBits")
    if any(all(a.name != "bits" or a.i < 8 for a in node.attribute) for node in packed):
        return "int4"
    kinds = {tensor.data_type for tensor in file.tensors()}
    return next((name for name, types in _WEIGHT_TYPES.items() if kinds & types), "fp32")


def activation_bits(file: OnnxFile) -> int | None:
    """Return the most bits that its QuantizeLinear nodes have, if it has any."""
    nodes = [node for graph in file.graphs() for node in graph.node]
    zeros = {name for node in nodes if node.op_type == "QuantizeLinear" for name in node.input[2:]}
    kinds = {tensor.data_type for tensor in file.tensors() if tensor.name in zeros}
    return 16 if kinds & {TensorProto.INT16, TensorProto.UINT16} else 8 if kinds else None


def opset_of(file: OnnxFile) -> int:
    imports = file.model.opset_import
    return max((each.version for each in imports if each.domain in STANDARD_DOMAINS), default=0)


def is_portable(file: OnnxFile) -> bool:
    return all(node.domain in STANDARD_DOMAINS for graph in file.graphs() for node in graph.node)


def weight_bytes(file: OnnxFile) -> int:
    sizes = (
        helper.tensor_dtype_to_np_dtype(t.data_type).itemsize * math.prod(t.dims)
        for t in file.tensors()
    )
    return int(sum(sizes))


def copy_into(file: OnnxFile, folder: Path) -> None:
    """Write it as a part's graph, and point all of its external data to one file there."""
    if external := [tensor for tensor in file.tensors() if uses_external_data(tensor)]:
        with (folder / DATA_FILE).open("wb") as data:
            for each in external:
                content = file.loaded(each).raw_data
                each.CopyFrom(append_tensor(data, each.name, each.data_type, each.dims, content))
    # A LoRA's sites name values that the other tool may have given another meaning.
    kept = [entry for entry in file.model.metadata_props if entry.key != SITES_KEY]
    del file.model.metadata_props[:]
    file.model.metadata_props.extend(kept)
    (folder / GRAPH_FILE).write_bytes(file.model.SerializeToString())
