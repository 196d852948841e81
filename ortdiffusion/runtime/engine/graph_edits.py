"""Changing a graph's bytes as it loads, such as to give a denoiser an add-on's inputs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from ortdiffusion.onnxgraph.protobuf import Message, field
from ortdiffusion.onnxgraph.sites import FLOAT, Site
from ortdiffusion.runtime.adapters.branches import Nodes, Sizes
from ortdiffusion.runtime.adapters.splice import (
    GRAPH,
    NODE,
    NODE_INPUT,
    NODE_OUTPUT,
    listed_sites,
    reading_graph,
    renamed,
    with_branches,
)

# Field numbers, from onnx.proto.
_INITIALIZER, _INPUT, _OUTPUT, _VALUE_INFO = 5, 11, 12, 13
_NAME_IN = {_INITIALIZER: 8, _INPUT: 1, _VALUE_INFO: 1}


class GraphEditor:
    """One graph of a part: the whole network, or one of its stages."""

    def __init__(self, model: Message, path: Path, label: str) -> None:
        self.model, self._path, self.label = model, path, label
        self.added = Nodes(label)
        self._after: dict[str, list[bytes]] = {}  # the new nodes that follow each value
        self._before: dict[str, tuple[list[bytes], Mapping[str, str]]] = {}  # with its new inputs
        self._outputs: Mapping[str, str] = {}

    @cached_property
    def sites(self) -> dict[str, Site]:
        """The sites where this graph takes a LoRA or an add-on, by layer."""
        return {site.layer: site for site in listed_sites(self.model, self._path)}

    def replace_graph(self, graph: bytes) -> None:
        outer = (each.encoded() for each in self.model.fields() if each.number != GRAPH)
        self.model = Message.of(b"".join([*outer, field(GRAPH, graph)]))

    def read_by(self, module: str) -> str:
        """Return the value that a module's first node takes. Its submodules' nodes don't count."""
        return self._scopes[module][0].first(NODE_INPUT).text()

    def made_by(self, module: str) -> str:
        """Return the value that a module's last node gives."""
        return self._scopes[module][-1].first(NODE_OUTPUT).text()

    def cut_to(self, outputs: Mapping[str, str]) -> None:
        """Keep only what these fp32 values need, and make them the outputs, under new names."""
        self._outputs = outputs

    @cached_property
    def _scopes(self) -> dict[str, list[Message]]:
        """Each module's nodes, whose outputs are named MODULE/OPERATOR."""
        scopes: dict[str, list[Message]] = {}
        for node in self.model.first(GRAPH).all(NODE):
            scopes.setdefault(node.first(NODE_OUTPUT).text().rpartition("/")[0], []).append(node)
        return scopes

    def plain(self, value: str) -> str:
        """Return the name that a value has before `add_to` changes it."""
        return f"{value}/before_{self.label}"

    def add_to(self, value: str, addend: str) -> None:
        """Add to a value for all of its readers. The nodes written so far run right after it."""
        self.added.op("Add", self.plain(value), addend, output=value)
        self._after[value], self.added.written = self.added.written, []

    def replace_inputs(self, value: str, names: Mapping[str, str]) -> None:
        """Give a value's node other inputs. The nodes written so far run right before it."""
        self._before[value], self.added.written = (self.added.written, names), []

    def encoded(self) -> bytes:
        graph, nodes = self.model.first(GRAPH), []
        for node in graph.all(NODE):
            if (value := node.first(NODE_OUTPUT).text()) in self._after:
                nodes.append(renamed(node, [NODE_OUTPUT], {value: self.plain(value)}))
                nodes += self._after.pop(value)
            elif value in self._before:
                written, names = self._before[value]
                nodes += [*written, renamed(node, [NODE_INPUT], names)]
            else:
                nodes.append(node.encoded())
        if self._after:
            raise ValueError(f"no node makes {next(iter(self._after))}")
        rest = (each.encoded() for each in graph.fields() if each.number != NODE)
        body = b"".join([*(field(NODE, n) for n in nodes), *rest, *self.added.inputs.values()])
        self.replace_graph(_cut(Message.of(body), self._outputs) if self._outputs else body)
        return self.model.encoded()


def _cut(graph: Message, outputs: Mapping[str, str]) -> bytes:
    needed, nodes, ends = set(outputs.values()), [], Nodes()
    for node in reversed(list(graph.all(NODE))):
        if any(each.text() in needed for each in node.all(NODE_OUTPUT)):
            needed.update(each.text() for each in node.all(NODE_INPUT))
            nodes.append(node.encoded())
    for name, value in outputs.items():
        ends.op("Identity", value, output=name)
    kept = [field(NODE, node) for node in (*nodes[::-1], *ends.written)]
    for each in graph.fields():
        name_field = _NAME_IN.get(each.number)
        is_needed = not name_field or each.value.first(name_field).text() in needed
        if is_needed and each.number not in (NODE, _OUTPUT):
            kept.append(each.encoded())
    of_floats = field(2, field(1, field(1, FLOAT)))
    return b"".join([*kept, *(field(_OUTPUT, field(1, name) + of_floats) for name in outputs)])


class Edit(Protocol):
    """A frozen dataclass. Equal ones give equal graphs, so they share a session."""

    def apply(self, editor: GraphEditor) -> None: ...


class Excerpt(Edit, Protocol):
    """An edit that cuts out some of a graph's layers, for an add-on that borrows them."""

    @property
    def name(self) -> str: ...


def edited(path: Path, edits: Sequence[Edit], branches: Sizes) -> bytes:
    """Return the graph with these edits, and then with the branches of LoRAs."""
    with reading_graph(path):
        model = path.read_bytes()
        for number, edit in enumerate(edits):
            editor = GraphEditor(Message.of(model), path, f"edit_{number}")
            edit.apply(editor)
            model = editor.encoded()
    return with_branches(path, branches, model) if branches else model
