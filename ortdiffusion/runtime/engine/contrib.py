"""Moving standard operators to ONNX Runtime's own domain, where a provider has their kernels."""

from collections.abc import Collection

from ortdiffusion.onnxgraph.protobuf import Message, field

_CONTRIB = "com.microsoft"
# Field numbers, from onnx.proto.
_GRAPH, _OPSET, _NODE = 7, 8, 1
_OPERATOR, _ATTRIBUTE, _DOMAIN = 4, 5, 7
_TEXT = 4  # of an attribute


def with_contrib_operators(serialised: bytes, operators: Collection[str]) -> bytes:
    """Return the model with these operators moved, but for nodes whose attributes it lacks."""
    model, pieces = Message.of(serialised), []
    for entry in model.first(_GRAPH).fields():
        node = entry.value
        is_wanted = entry.number == _NODE and node.first(_OPERATOR).text() in operators
        if is_wanted and (operator := _contrib_name(node)):
            changed = (_OPERATOR, _ATTRIBUTE, _DOMAIN)
            kept = [each.encoded() for each in node.fields() if each.number not in changed]
            kept += [field(_OPERATOR, operator), field(_DOMAIN, _CONTRIB)]
            pieces.append(field(_NODE, b"".join(kept)))
        else:
            pieces.append(entry.encoded())
    rest = [each.encoded() for each in model.fields() if each.number != _GRAPH]
    if all(opset.first(1).text() != _CONTRIB for opset in model.all(_OPSET)):
        rest.append(field(_OPSET, field(1, _CONTRIB) + field(2, 1)))
    return b"".join([*rest, field(_GRAPH, b"".join(pieces))])


def _contrib_name(node: Message) -> str | None:
    operator = node.first(_OPERATOR).text()
    attributes = [each.first(_TEXT).text() for each in node.all(_ATTRIBUTE)]
    if (operator, attributes) == ("Gelu", ["tanh"]):
        return "FastGelu"
    return None if attributes else operator
