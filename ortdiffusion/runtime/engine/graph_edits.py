"""Changing a graph's bytes as it loads, so that a denoiser takes an add-on's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ortdiffusion.runtime.adapters.branches import Nodes, Sizes
from ortdiffusion.runtime.adapters.splice import (
    GRAPH,
    NODE,
    NODE_OUTPUT,
    listed_sites,
    reading_graph,
    renamed,
    with_branches,
)
from ortdiffusion.runtime.protobuf import Message, field


class GraphEditor:
    """One graph of a part: the whole network, or one of its stages."""

    def __init__(self, model: Message, path: Path, label: str) -> None:
        self.model, self.label = model, label
        self.sites = {site.layer: site for site in listed_sites(model, path)}  # of this graph
        self.added = Nodes(label)
        self._after: dict[str, list[bytes]] = {}  # the new nodes that follow each value

    def plain(self, value: str) -> str:
        """Return the name that a value has before `add_to` changes it."""
        return f"{value}/before_{self.label}"

    def add_to(self, value: str, addend: str) -> None:
        """Add to a value for all of its readers. The nodes written so far run right after it."""
        self.added.op("Add", self.plain(value), addend, output=value)
        self._after[value], self.added.written = self.added.written, []

    def encoded(self) -> bytes:
        graph, nodes = self.model.first(GRAPH), []
        for node in graph.all(NODE):
            if (value := node.first(NODE_OUTPUT).text()) in self._after:
                nodes.append(renamed(node, [NODE_OUTPUT], {value: self.plain(value)}))
                nodes += self._after.pop(value)
            else:
                nodes.append(node.encoded())
        if self._after:
            raise ValueError(f"no node makes {next(iter(self._after))}")
        rest = (each.encoded() for each in graph.fields() if each.number != NODE)
        body = [*(field(NODE, node) for node in nodes), *rest, *self.added.inputs.values()]
        outer = (each.encoded() for each in self.model.fields() if each.number != GRAPH)
        return b"".join([*outer, field(GRAPH, b"".join(body))])


class Edit(Protocol):
    """A frozen dataclass. Equal ones give equal graphs, so they share a session."""

    def apply(self, editor: GraphEditor) -> None: ...


def edited(path: Path, edits: Sequence[Edit], branches: Sizes) -> bytes:
    """Return the graph with these edits, and then with the branches of LoRAs."""
    with reading_graph(path):
        model = path.read_bytes()
        for number, edit in enumerate(edits):
            editor = GraphEditor(Message.of(model), path, f"edit_{number}")
            edit.apply(editor)
            model = editor.encoded()
    return with_branches(path, branches, model) if branches else model
