"""What chooses between the two branches: a boolean input, or whether an input is given."""

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortdiffusion.errors import InputError
from ortdiffusion.export.graph.reader import subgraphs
from ortdiffusion.export.merge.sides import Side, conflict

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
