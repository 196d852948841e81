"""A graph from another tool: whether it fits, what precision it has, and copying it in."""

import math
from collections.abc import Iterator
from pathlib import Path

from onnx import TensorProto, ValueInfoProto, helper

from ortdiffusion.errors import InputError
from ortdiffusion.manifest import DATA_FILE, GRAPH_FILE
from ortdiffusion.onnxgraph import STANDARD_DOMAINS
from ortdiffusion.onnxgraph.files import OnnxFile, append_tensor, is_external
from ortdiffusion.onnxgraph.summary import Value

# The runtime converts between the types of each group.
_ALIKE = ({"float32", "float16"}, {"int32", "int64"})
# From the least exact: the types of weights that give each precision away.
_WEIGHT_TYPES = {
    "int4": {TensorProto.INT4, TensorProto.UINT4},
    "int8": {TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2},
    "bf16": {TensorProto.BFLOAT16},
    "fp16": {TensorProto.FLOAT16},
}


def check_interface(new: OnnxFile, present: OnnxFile, part: str, unread: set[str]) -> None:
    """Raise unless `new` takes all that `present` takes, and gives what is read of it."""
    outputs, wanted = ({v.name: v for v in file.model.graph.output} for file in (new, present))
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
        actual, expected = Value.of(given[name]), Value.of(value)
        types, sizes = {actual.type, expected.type}, expected.shape or []
        # An open size may stand for a fixed one. An unknown shape shows when the graph runs.
        pairs = zip(actual.shape or [], sizes, strict=False)
        fits = actual.shape is None or (
            len(actual.shape) == len(sizes)
            and all(not size or isinstance(size, str) or size == other for size, other in pairs)
        )
        if not (fits and (len(types) == 1 or types in _ALIKE)):
            yield f"its {side} {name} is {_describe(actual)}, not {_describe(expected)}"


def _describe(value: Value) -> str:
    return f"{value.type} [{', '.join(str(size or '?') for size in value.shape or [])}]"


def precision_of(file: OnnxFile) -> str:
    """Return the least exact precision that the file's weights have."""
    packed = (node for node in file.nodes() if node.op_type == "MatMulNBits")
    if any(all(a.name != "bits" or a.i < 8 for a in node.attribute) for node in packed):
        return "int4"
    kinds = {tensor.data_type for tensor in file.tensors()}
    return next((name for name, types in _WEIGHT_TYPES.items() if kinds & types), "fp32")


def activation_bits(file: OnnxFile) -> int | None:
    """Return the most bits that the file's QuantizeLinear nodes have, if it has any."""
    rounding = (node for node in file.nodes() if node.op_type == "QuantizeLinear")
    zeros = {name for node in rounding for name in node.input[2:]}
    kinds = {tensor.data_type for tensor in file.tensors() if tensor.name in zeros}
    return 16 if kinds & {TensorProto.INT16, TensorProto.UINT16} else 8 if kinds else None


def is_portable(file: OnnxFile) -> bool:
    return all(node.domain in STANDARD_DOMAINS for node in file.nodes())


def weight_bytes(file: OnnxFile) -> int:
    sizes = (
        helper.tensor_dtype_to_np_dtype(t.data_type).itemsize * math.prod(t.dims)
        for t in file.tensors()
    )
    return int(sum(sizes))


def copy_into(file: OnnxFile, folder: Path) -> None:
    """Write the file as a part's graph, with all of its external data in one file beside it."""
    if external := list(filter(is_external, file.tensors())):
        with (folder / DATA_FILE).open("wb") as data:
            for tensor in external:
                content = file.loaded(tensor).raw_data
                tensor.CopyFrom(
                    append_tensor(data, tensor.name, tensor.data_type, tensor.dims, content)
                )
    (folder / GRAPH_FILE).write_bytes(file.serialised())
