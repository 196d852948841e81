"""Turning an export's kernel nodes into the fused operators that run.

This is the last edit of a graph. A value that a LoRA or an add-on reads or adds to has more than
one reader by then, so it is simply left unfused.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ortdiffusion.onnxgraph import KERNELS_DOMAIN, STANDARD_DOMAINS
from ortdiffusion.onnxgraph.builder import make_node, pb
from ortdiffusion.onnxgraph.editor import GraphEditor
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.onnxgraph.wiring import Wiring, attributes_of, inputs_of
from ortdiffusion.runtime.kernels.signatures import (
    DOMAIN,
    LAYER_ATTRIBUTES,
    MOST_RESERVED,
    LayerInput,
    Output,
)

_I = LayerInput
_CONV_INPUTS = (_I.X, _I.WEIGHT, _I.BIAS, _I.BALANCE, _I.WEIGHT_STEPS, _I.WEIGHT_SUMS, _I.SIDES)
_NORM_INPUTS = (_I.X, _I.GAIN, _I.SHIFT)
_AS_GATE = {
    _I.WEIGHT: _I.GATE_WEIGHT,
    _I.BIAS: _I.GATE_BIAS,
    _I.WEIGHT_STEPS: _I.GATE_STEPS,
    _I.WEIGHT_SUMS: _I.GATE_SUMS,
}
_LIVE_MAPS = 3  # as large as the largest, at a VAE's peak
_ADDENDS = (_I.ADDEND, _I.ADDEND2)
_MOMENTS = {_I.X: _I.MOMENTS, _I.X2: _I.MOMENTS2}


def fuse(file: OnnxFile, threads: int, is_vae: bool = False) -> None:
    """Change a graph in memory. `threads` is the most that may work on one node."""
    editor, outputs = GraphEditor(file, "fused"), [value.name for value in file.model.graph.output]
    fusion = _Fusion(editor.wiring.nodes, outputs, threads)
    if is_vae:
        fusion.reserve(editor.wiring.nodes)
    editor.wiring.nodes = []
    for node in Wiring(fusion.nodes()).upstream(outputs)[0]:
        editor.wiring.nodes.append(node)
        # ONNX Runtime frees a value after its last reader, and one with none only when a run ends.
        if node.domain == DOMAIN:
            workspace = node.output[Output.WORKSPACE]
            editor.wiring.nodes.append(make_node("Shape", [workspace], f"{workspace}/freed"))
            editor.kept.append(f"{workspace}/freed")
    editor.finish()


@dataclass
class _Layer:
    output: str
    inputs: dict[LayerInput, str]
    attributes: dict[str, Any]

    @property
    def takes_ending(self) -> bool:
        """Whether more can be done to its sums before they are stored."""
        is_product = _I.WEIGHT in self.inputs and _I.SIDES not in self.inputs
        return is_product and not self.attributes.get("relu")

    def continued(self, output: str, inputs: dict[LayerInput, str], **attributes: Any) -> _Layer:
        return _Layer(output, self.inputs | inputs, self.attributes | attributes)


class _Fusion:
    """A pass over the nodes in order. A fused node takes the place of the last that it replaces."""

    def __init__(self, nodes: list[pb.NodeProto], outputs: list[str], threads: int) -> None:
        self._threads, self._made = threads, dict[str, "_Layer | pb.NodeProto"]()
        self._written: list[_Layer | pb.NodeProto] = []
        self._readers: dict[str, list[pb.NodeProto | None]] = defaultdict(list)
        for name in outputs:
            self._readers[name].append(None)
        for node in nodes:
            for name in inputs_of(node):
                self._readers[name].append(node)
        for node in nodes:
            self._write(self._fused(node) or node)

    def nodes(self) -> list[pb.NodeProto]:
        return [self._as_node(n) if isinstance(n, _Layer) else n for n in self._written]

    def reserve(self, nodes: list[pb.NodeProto]) -> None:
        """Have the first layer ask for room for the largest maps of this chain of layers.

        The arena then has one region that all maps fit in. It would otherwise grow with the maps,
        and touch twice the memory.
        """
        area, channels = 1.0, 0.0
        convs = [node for node in nodes if node.op_type == "PackedConv"]
        for node in convs:
            settings, upsamples = _settings(node), _I.SIDES in _named(_CONV_INPUTS, node)
            area *= 4 if upsamples else settings.get("stride", 1) ** -2
            channels = max(channels, area * settings["channels"])
        for first in (self._made[node.output[0]] for node in convs[:1]):
            assert isinstance(first, _Layer)
            first.attributes["reserve"] = min(round(4 * channels * _LIVE_MAPS), MOST_RESERVED)

    def _write(self, node: _Layer | pb.NodeProto) -> str:
        names = [node.output] if isinstance(node, _Layer) else node.output
        self._written.append(node)
        self._made |= dict.fromkeys(names, node)
        return names[0]

    def _fused(self, node: pb.NodeProto) -> _Layer | pb.NodeProto | None:
        if node.domain == KERNELS_DOMAIN:
            forms = {"PackedConv": self._conv, "GroupNorm": self._norm}
            return (forms | {"MultiHeadAttention": self._attention})[node.op_type](node)
        endings = {"Add": self._sum, "Mul": self._gated, "Relu": self._rectified}
        ending = endings.get(node.op_type) if node.domain in STANDARD_DOMAINS else None
        return ending(node) if ending else None

    def _attention(self, node: pb.NodeProto) -> pb.NodeProto:
        return self._operator("Attention", [*node.input], node.output[0], _settings(node), 2)

    def _norm(self, node: pb.NodeProto) -> _Layer:
        settings = _settings(node)
        settings["silu"] = settings.pop("activation")
        norm = self._joining(_Layer(node.output[0], _named(_NORM_INPUTS, node), settings))
        for source, moments in _MOMENTS.items():
            maker = self._made.get(self._unshaped(norm.inputs.get(source, "")))
            if isinstance(maker, _Layer) and maker.takes_ending:
                maker.attributes["keeps_moments"] = 1
                norm.inputs[moments] = _further_output(maker.output, Output.MOMENTS)
        return norm

    def _conv(self, node: pb.NodeProto) -> _Layer:
        layer = _Layer(node.output[0], _named(_CONV_INPUTS, node), _settings(node))
        readers = self._readers[node.input[0]]
        if all(reader and reader.op_type == "PackedConv" for reader in readers):
            layer = self._with_group_norm(layer) or self._with_layer_norm(layer) or layer
        return layer if _I.GAIN in layer.inputs else self._joining(layer)

    def _with_group_norm(self, layer: _Layer) -> _Layer | None:
        x = layer.inputs[_I.X]
        reshape = self._standard(x, "Reshape")  # of pixels to tokens, which a norm doesn't mind
        norm = self._made.get(reshape.input[0] if reshape else x)
        if not isinstance(norm, _Layer) or _I.WEIGHT in norm.inputs:
            return None
        inputs = dict(norm.inputs)
        if reshape:
            if _I.X2 in inputs or len(self._readers[norm.output]) > 1:
                return None
            operands = [inputs[_I.X], reshape.input[1]]
            inputs[_I.X] = self._write(make_node("Reshape", operands, f"{layer.output}/tokens"))
        return layer.continued(layer.output, inputs, **norm.attributes)

    def _with_layer_norm(self, layer: _Layer) -> _Layer | None:
        norm = self._standard(layer.inputs[_I.X], "LayerNormalization")
        if not norm or len(norm.input) != 3:
            return None
        epsilon = _settings(norm)["epsilon"]
        return layer.continued(layer.output, _named(_NORM_INPUTS, norm), epsilon=epsilon)

    def _joining(self, layer: _Layer) -> _Layer:
        """Return the layer, reading two maps itself if its input is their concatenation."""
        joined = self._standard(layer.inputs[_I.X], "Concat")
        if not joined or len(joined.input) != 2 or _settings(joined)["axis"] != 3:
            return layer
        return layer.continued(layer.output, _named((_I.X, _I.X2), joined))

    def _sum(self, node: pb.NodeProto) -> _Layer | pb.NodeProto | None:
        first, second = node.input
        for own, other in (second, first), (first, second):
            reshape = self._standard(own, "Reshape") if len(self._readers[own]) == 1 else None
            layer = self._open_layer(reshape.input[0] if reshape else own)
            if layer and (free := [index for index in _ADDENDS if index not in layer.inputs]):
                if not reshape:
                    return layer.continued(node.output[0], {free[0]: other})
                tokens = self._write(layer.continued(f"{node.output[0]}/tokens", {free[0]: other}))
                return make_node("Reshape", [tokens, reshape.input[1]], node.output[0])
        return None

    def _gated(self, node: pb.NodeProto) -> _Layer | None:
        values, gelu = self._open_layer(node.input[0]), self._standard(node.input[1], "Gelu")
        gate = self._open_layer(gelu.input[0]) if gelu and not gelu.attribute else None
        if not (values and gate and values.attributes == gate.attributes):
            return None
        shared = [{i: n for i, n in x.inputs.items() if i not in _AS_GATE} for x in (values, gate)]
        if shared[0] != shared[1] or not shared[0].keys().isdisjoint(_ADDENDS):
            return None
        own = {_AS_GATE[index]: name for index, name in gate.inputs.items() if index in _AS_GATE}
        return values.continued(node.output[0], own)

    def _rectified(self, node: pb.NodeProto) -> _Layer | None:
        layer = self._open_layer(node.input[0])
        return layer and layer.continued(node.output[0], {}, relu=1)

    def _open_layer(self, value: str) -> _Layer | None:
        """Return the layer that makes a value, if only one node reads it."""
        layer = self._made.get(value)
        is_open = isinstance(layer, _Layer) and layer.takes_ending
        return layer if is_open and len(self._readers[value]) == 1 else None

    def _standard(self, value: str, operator: str) -> pb.NodeProto | None:
        node = self._made.get(value)
        if not isinstance(node, pb.NodeProto):
            return None
        return node if node.op_type == operator and node.domain in STANDARD_DOMAINS else None

    def _unshaped(self, value: str) -> str:
        node = self._standard(value, "Reshape") or self._standard(value, "Identity")
        return self._unshaped(node.input[0]) if node else value

    def _as_node(self, layer: _Layer) -> pb.NodeProto:
        inputs = [layer.inputs.get(index, "") for index in LayerInput]
        attributes = LAYER_ATTRIBUTES | layer.attributes
        return self._operator("Layer", inputs, layer.output, attributes, len(Output))

    def _operator(
        self, name: str, inputs: list[str], output: str, attributes: dict[str, Any], outputs: int
    ) -> pb.NodeProto:
        node = make_node(name, inputs, output, DOMAIN, **attributes | {"threads": self._threads})
        node.output.extend(_further_output(output, Output(n)) for n in range(1, outputs))
        return node


def _further_output(first: str, index: Output) -> str:
    return f"{first}/{index.name.lower()}"


def _named(indices: tuple[LayerInput, ...], node: pb.NodeProto) -> dict[LayerInput, str]:
    return {index: name for index, name in zip(indices, node.input, strict=False) if name}


def _settings(node: pb.NodeProto) -> dict[str, Any]:
    attributes = attributes_of(node).items()
    return {name: value.f if value.HasField("f") else value.i for name, value in attributes}
