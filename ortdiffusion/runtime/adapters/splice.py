"""Adding branches to a serialised graph, at the sites that it lists."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.onnxgraph.protobuf import Message, field, mapped
from ortdiffusion.onnxgraph.sites import Site
from ortdiffusion.runtime.adapters.branches import Branch, Nodes, Pieces, Sizes, by_layer

SITES_KEY = "ortdiffusion.sites"

# Field numbers, from onnx.proto.
GRAPH, _METADATA = 7, 14
NODE, _INITIALIZER = 1, 5
NODE_INPUT, NODE_OUTPUT, _NODE_NAME, NODE_KIND = 1, 2, 3, 4
_DIMENSION, _TYPE, _TENSOR_NAME = 1, 2, 8


def with_branches(path: Path, sizes: Sizes, edited: bytes | None = None) -> bytes:
    """Return the graph, or its `edited` copy, with a branch at each layer that `sizes` names."""
    with reading_graph(path):
        return _with_branches(Message.of(edited or path.read_bytes()), path, by_layer(sizes))


def check_has_sites(path: Path) -> None:
    with reading_graph(path), mapped(path) as model:
        _sites(model, path)


def listed_sites(model: Message, path: Path) -> list[Site]:
    return [Site(**each) for each in json.loads(_sites(model, path).text())]


@contextmanager
def reading_graph(path: Path) -> Iterator[None]:
    """Turn whatever a damaged graph leads to into our error."""
    try:
        yield
    except ModelError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise ModelError(
            f"Can't read {path}: {first_line(error)}. Check it with `ortdiffusion info --verify`."
        ) from error


def _with_branches(model: Message, path: Path, layers: Mapping[str, Pieces]) -> bytes:
    graph, added = model.first(GRAPH), Nodes()
    listed = listed_sites(model, path)
    sites = {site.y: site for site in listed if site.layer in layers}
    others = {name: layers[name] for name in layers.keys() - {site.layer for site in listed}}
    rest = [
        field(_INITIALIZER, _initializer(entry.value, others, added))
        if entry.number == _INITIALIZER and others
        else entry.encoded()
        for entry in graph.fields()
        if entry.number != NODE
    ]
    nodes = list(graph.all(NODE))
    copies = _Copies(nodes, added)
    for node in nodes:
        if site := sites.get(node.first(NODE_OUTPUT).text()):
            _write_site(node, site, Branch(site, layers[site.layer], added), copies, added)
        else:
            added.written.append(node.encoded())
    pieces = [field(NODE, node) for node in copies.without_unused(added.written)]
    outer = (each.encoded() for each in model.fields() if each.number not in (GRAPH, _METADATA))
    return b"".join([*outer, field(GRAPH, b"".join([*pieces, *rest, *added.inputs.values()]))])


def _sites(model: Message, path: Path) -> Message:
    for entry in model.all(_METADATA):
        if entry.first(1).text() == SITES_KEY:
            return entry.first(2)
    raise ModelError(
        f"{path} can't take a LoRA, an embedding, a ControlNet or an IP-Adapter. Export the model "
        "again with ortdiffusion, without --no-external-data, and don't `replace` that graph."
    )


def _write_site(node: Message, site: Site, branch: Branch, copies: "_Copies", added: Nodes) -> None:
    base, scaled_base = f"{site.y}/base", None
    added.written.append(renamed(node, [NODE_OUTPUT], {site.y: base}))
    if scaled := branch.scaled_input():
        scaled_base = copies.write(site, scaled)
        copies.originals.add(base)
    # CUDA's GEGLU adds the bias later, in a node of its own.
    branch.write(base, scaled_base, has_bias=node.first(NODE_KIND).text() != "MatMul")


def _initializer(tensor: Message, changed: Mapping[str, Pieces], added: Nodes) -> bytes:
    """Return an initializer. If it is changed, a new node takes over its name."""
    name = tensor.first(_TENSOR_NAME).text()
    layer, _, attribute = name.rpartition(".")
    pieces = changed.get(layer, {})
    is_changed = {
        "bias": "bias" in pieces.get("vectors", {}),
        "weight": pieces.keys() - {"vectors"},
    }
    if not is_changed.get(attribute):
        return tensor.encoded()
    shape, base = [each.integer() for each in tensor.all(_DIMENSION)], f"{name}/base"
    added.add_to_parameter(name, base, pieces, shape, tensor.first(_TYPE).integer())
    return renamed(tensor, [_TENSOR_NAME], {name: base})


class _Copies:
    """Copies of a layer's nodes that read another value, at whatever precision they have.

    The originals can't be changed, since layers with one input may share the nodes that round it.
    """

    def __init__(self, nodes: list[Message], added: Nodes) -> None:
        self._nodes, self._added = nodes, added
        self._makers: dict[str, int] = {}
        self._written: set[tuple[str, int]] = set()
        self.originals: set[str] = set()  # the outputs of the nodes that were copied

    def write(self, site: Site, x: str) -> str:
        """Copy the nodes between the site's `x` and `y`, and return the new `y`."""
        if not self._makers:
            outputs = enumerate(_names(node, NODE_OUTPUT) for node in self._nodes)
            self._makers = {name: at for at, names in outputs for name in names}
        names = {site.x: x}
        for at in sorted(self._ancestors(site.y, after=self._makers.get(site.x, -1))):
            node = self._nodes[at]
            if not names.keys().isdisjoint(_names(node, NODE_INPUT)):
                outputs_of_node = list(_names(node, NODE_OUTPUT))
                names |= {name: f"{site.layer}/scaled/{name}" for name in outputs_of_node}
                if (site.layer, at) not in self._written:
                    self._written.add((site.layer, at))
                    self.originals.update(set(outputs_of_node) - {site.y})
                    copy = renamed(node, [NODE_INPUT, NODE_OUTPUT], names)
                    # Names must differ, and a field's last value is the one that counts.
                    self._added.written.append(copy + field(_NODE_NAME, names[outputs_of_node[0]]))
        return names[site.y]

    def without_unused(self, nodes: list[bytes]) -> list[bytes]:
        if not self.originals:
            return nodes
        needed, kept = set[str](), []
        for node in map(Message.of, reversed(nodes)):
            outputs = set(_names(node, NODE_OUTPUT))
            if outputs & needed or not outputs <= self.originals:
                needed.update(_names(node, NODE_INPUT))
                kept.append(node.encoded())
        return kept[::-1]

    def _ancestors(self, name: str, after: int) -> set[int]:
        found, waiting = set(), [name]
        while waiting:
            if (at := self._makers.get(waiting.pop(), -1)) > after and at not in found:
                found.add(at)
                waiting += _names(self._nodes[at], NODE_INPUT)
        return found


def _names(node: Message, number: int) -> Iterator[str]:
    return (each.text() for each in node.all(number))


def renamed(message: Message, numbers: Collection[int], names: Mapping[str, str]) -> bytes:
    return b"".join(
        field(each.number, names[each.value.text()])
        if each.number in numbers and each.value.text() in names
        else each.encoded()
        for each in message.fields()
    )
