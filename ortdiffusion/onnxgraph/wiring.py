"""How nodes are connected: walking graphs, following values through them, and renaming values."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ortdiffusion.onnxgraph import KERNELS_DOMAIN

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, NodeProto


class Wiring:
    """An index of nodes by the values that they make. Results keep the nodes' order."""

    def __init__(self, nodes: Iterable[NodeProto]) -> None:
        self.nodes = list(nodes)
        self.positions = {name: at for at, node in enumerate(self.nodes) for name in node.output}
        self.positions.pop("", None)  # an optional output that is left out

    def producer(self, value: str) -> NodeProto:
        if value not in self.positions:
            raise ValueError(f"no node makes {value}")
        return self.nodes[self.positions[value]]

    def upstream(
        self, values: Iterable[str], given: Container[str] = ()
    ) -> tuple[list[NodeProto], set[str]]:
        """Return the nodes that compute `values` from `given` ones, and every value involved."""
        waiting, involved, found = list(values), set(), set()
        while waiting:
            if (name := waiting.pop()) not in involved:
                involved.add(name)
                if name in self.positions and name not in given:
                    found.add(at := self.positions[name])
                    waiting += inputs_of(self.nodes[at])
        return [self.nodes[at] for at in sorted(found)], involved


def downstream(value: str, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes that read a value, directly or through earlier ones among `nodes`."""
    reached = {value}
    for node in nodes:
        if not reached.isdisjoint(inputs_of(node)):
            reached.update(filter(None, node.output))
            yield node


def inputs_of(node: NodeProto) -> list[str]:
    """Return the values that a node reads, and those that the nodes of its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in inputs_of(inner)]
    return names


def subgraphs(node: NodeProto) -> list[GraphProto]:
    if node.domain.startswith(KERNELS_DOMAIN):  # such nodes have many attributes, and no graph
        return []
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield each node, followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def attributes_of(node: NodeProto) -> dict[str, AttributeProto]:
    return {attribute.name: attribute for attribute in node.attribute}


def rename(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Rename values in place, wherever these nodes or their subgraphs read or make them."""
    for node in all_nodes(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def assign(field: Any, messages: Iterable[object]) -> None:
    """Set a repeated field, which protobuf doesn't allow. `messages` may come from it."""
    messages = list(messages)
    del field[:]
    field.extend(messages)
