"""An ONNX file's inputs, outputs and operators, read without the onnx package or the weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.onnxgraph.protobuf import Message, mapped

# Field numbers from onnx.proto, a line for each message.
_IR_VERSION, _GRAPH, _OPSET = 1, 7, 8
_OPSET_DOMAIN, _OPSET_VERSION = 1, 2
_NODE, _INITIALIZER, _INPUT, _OUTPUT = 1, 5, 11, 12
_OPERATOR, _ATTRIBUTE, _DOMAIN = 4, 5, 7
_SUBGRAPHS = (6, 11)
_INITIALIZER_NAME = 8
_NAME, _TYPE = 1, 2
_TENSOR, _OPTIONAL, _OTHER_KINDS = 1, 9, {4: "sequence", 5: "map", 8: "sparse tensor"}
_ELEMENT, _SHAPE = 1, 2
_DIMENSION = 1
_DIMENSION_SIZE, _DIMENSION_NAME = 1, 2

_ELEMENTS = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Value:
    name: str
    type: str
    shape: list[int | str | None] | None  # None for an unknown size, or an unknown rank
    optional: bool


@dataclass(frozen=True)
class GraphSummary:
    inputs: list[Value]
    outputs: list[Value]
    opset: int | None
    other_opsets: dict[str, int]  # by domain
    operators: dict[str, int]  # the most frequent first


def summarise(path: Path) -> GraphSummary:
    try:
        with mapped(path) as model:
            return _summary(model)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"Can't read {path} as ONNX: {first_line(error)}. Copy or export the model again."
        ) from error


def _summary(model: Message) -> GraphSummary:
    graph = model.first(_GRAPH)
    outputs = [_value(entry, set()) for entry in graph.all(_OUTPUT)]
    if not outputs:
        raise ValueError("it has no outputs")
    stored = {tensor.first(_INITIALIZER_NAME).text() for tensor in graph.all(_INITIALIZER)}
    inputs = [_value(entry, stored) for entry in graph.all(_INPUT)]
    if model.first(_IR_VERSION).integer() < 4:  # every weight had to be listed as an input
        inputs = [value for value in inputs if value.name not in stored]
    opsets = {
        entry.first(_OPSET_DOMAIN).text(): entry.first(_OPSET_VERSION).integer()
        for entry in model.all(_OPSET)
    }
    standard = [opsets.pop(domain) for domain in _STANDARD_DOMAINS if domain in opsets]
    operators = dict(Counter(_operators(graph)).most_common())
    return GraphSummary(inputs, outputs, max(standard, default=None), opsets, operators)


def _operators(graph: Message) -> Iterator[str]:
    """Yield each node's operator, those of subgraphs too, with its domain unless it is standard."""
    for node in graph.all(_NODE):
        name, domain = node.first(_OPERATOR).text(), node.first(_DOMAIN).text()
        yield name if domain in _STANDARD_DOMAINS else f"{domain}.{name}"
        for entry in (each for attribute in node.all(_ATTRIBUTE) for each in attribute.fields()):
            if entry.number in _SUBGRAPHS:
                yield from _operators(entry.value)


def _value(entry: Message, with_defaults: set[str]) -> Value:
    name, kind = entry.first(_NAME).text(), entry.first(_TYPE)
    optional = name in with_defaults
    if kind.has(_OPTIONAL):
        optional, kind = True, kind.first(_OPTIONAL, _ELEMENT)
    if not kind.has(_TENSOR):
        label = next((label for n, label in _OTHER_KINDS.items() if kind.has(n)), "unknown")
        return Value(name, label, None, optional)
    tensor = kind.first(_TENSOR)
    element = tensor.first(_ELEMENT).integer()
    shape = list(map(_size, tensor.first(_SHAPE).all(_DIMENSION))) if tensor.has(_SHAPE) else None
    return Value(name, _ELEMENTS.get(element, f"ONNX type {element}"), shape, optional)


def _size(dimension: Message) -> int | str | None:
    if not dimension.has(_DIMENSION_SIZE):
        return dimension.first(_DIMENSION_NAME).text() or None
    size = dimension.first(_DIMENSION_SIZE).integer()
    return size if size < 2**63 else None  # some tools write -1
