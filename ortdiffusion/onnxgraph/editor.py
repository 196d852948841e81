"""Changing a saved graph in memory, such as to give a denoiser an add-on's inputs."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ortdiffusion.onnxgraph import STANDARD_DOMAINS, Site
from ortdiffusion.onnxgraph.builder import Graph, make_tensor, pb
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.onnxgraph.wiring import Wiring, assign, downstream, rename


class Additions(Graph):
    """The nodes, inputs and constants that an edit adds. Equal nodes are written once."""

    def __init__(self, label: str, opset: int) -> None:
        super().__init__(label, opset, fused=False)
        self._scope, self._constant_prefix = label, f"{label}/constant"
        self.dtypes = defaultdict(int)  # a saved graph doesn't state its values' types
        self._written: dict[str, str] = {}

    def op(self, op_type: str, *inputs: Any, **keywords: Any) -> str:
        names = self.names_of(inputs)
        if (key := repr((op_type, names, keywords))) not in self._written:
            self._written[key] = super().op(op_type, *names, **keywords)
            self.nodes[-1].ClearField("name")  # the node that first made this value may have it
        return self._written[key]

    def cast(self, value: str, dtype: int, wanted: int) -> str:
        return value if dtype == wanted else self.op("Cast", value, to=wanted)


class GraphEditor:
    """One edit of a graph. Nodes are written with `added`, and then given their place.

    The nodes of `wiring` may be changed directly. Whatever no output needs is dropped at the end.
    An added input with the name of one of the graph's values takes that value's place.
    """

    def __init__(self, file: OnnxFile, label: str) -> None:
        self.file, self._graph = file, file.model.graph
        self.wiring, self.added = Wiring(self._graph.node), Additions(label, file.opset)
        self._following: dict[int, list[pb.NodeProto]] = defaultdict(list)  # by a node's position
        self._copies: set[str] = set()
        self._is_cut = False
        self.kept: list[str] = []  # values that are computed though no output needs them

    @cached_property
    def sites(self) -> dict[str, Site]:
        """The sites where this graph takes a LoRA or an add-on, by layer."""
        return {site.layer: site for site in self.file.sites()}

    @cached_property
    def initializers(self) -> dict[str, pb.TensorProto]:
        return {tensor.name: tensor for tensor in self._graph.initializer}

    def read_by(self, module: str) -> str:
        """Return the value that a module's first node takes. Its submodules' nodes don't count."""
        return str(self.wiring.producer(self._scopes[module][0]).input[0])

    def made_by(self, module: str) -> str:
        """Return the value that a module's last node gives."""
        return self._scopes[module][-1]

    @contextmanager
    def rewriting(self, value: str) -> Iterator[str]:
        """Yield a new name for a node's output or a weight. The block must write `value` anew.

        The nodes that are written by the block's end run right after the original.
        """
        original = f"{value}/before_{self.added.name}"
        if value in self.initializers:
            self.initializers[value].name = original
        else:
            rename([self.wiring.producer(value)], {value: original})
        yield original
        self._place_after(self.wiring.positions.get(value, -1))

    def add_to(self, value: str, addend: str) -> None:
        """Add to a value, for all of its readers."""
        with self.rewriting(value) as original:
            self.added.op("Add", original, addend, name=value)

    def replace_inputs(self, node: pb.NodeProto, names: Mapping[str, str]) -> None:
        """Give one node other inputs. The nodes that are written so far run right before it."""
        rename([node], names)
        self._place_after(self.wiring.positions[node.output[0]] - 1)

    def copy_between(self, x: str, y: str, other_x: str) -> str:
        """Copy the nodes that lead from `x` to `y`, to read `other_x`. Return the copy of `y`."""
        names = {x: other_x}
        for node in downstream(x, self.wiring.upstream([y], given=[x])[0]):
            names |= {name: f"{other_x}/{name}" for name in node.output}
            if (name := names[node.output[0]]) not in self._copies:
                self._copies.add(name)
                self.added.nodes.append(twin := copy.deepcopy(node))
                twin.name = name
                rename([twin], names)
        return names[self.wiring.producer(y).output[0]]

    def cut_to(self, outputs: Mapping[str, str]) -> None:
        """Cut the graph to `outputs`, which maps names to values, and drop unneeded inputs."""
        for name, value in outputs.items():
            if name != value:
                self.added.op("Identity", value, name=name)
        assign(self._graph.output, (pb.ValueInfoProto(name=name) for name in outputs))
        del self._graph.value_info[:]
        self._is_cut = True

    def finish(self) -> None:
        """Write the edit into the file's model."""
        graph, added, nodes = self._graph, self.added, self._following[-1]
        for at, node in enumerate(self.wiring.nodes):
            nodes += [node, *self._following.get(at, ())]
        outputs = [*(value.name for value in graph.output), *self.kept]
        nodes, needed = Wiring([*nodes, *added.nodes]).upstream(outputs, given=added.inputs)
        if not self._is_cut:
            needed |= {value.name for value in graph.input}
        inputs = (v for v in graph.input if v.name in needed and v.name not in added.inputs)
        constants = (make_tensor(name, array) for name, array in added.constants.items())
        assign(graph.node, nodes)
        assign(graph.input, [*inputs, *added.declared(added.inputs)])
        assign(graph.initializer, (t for t in (*graph.initializer, *constants) if t.name in needed))
        imports = self.file.model.opset_import
        known = {*STANDARD_DOMAINS, *(opset.domain for opset in imports)}
        for domain in sorted({node.domain for node in nodes} - known):
            imports.add(domain=domain, version=1)

    def _place_after(self, position: int) -> None:
        self._following[position] += self.added.nodes
        self.added.nodes = []

    @cached_property
    def _scopes(self) -> dict[str, list[str]]:
        """Each module's values, which are named MODULE/OPERATOR."""
        scopes: dict[str, list[str]] = {}
        for value in self.wiring.positions:
            scopes.setdefault(value.rpartition("/")[0], []).append(value)
        return scopes
