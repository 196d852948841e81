"""Turning an export's kernel nodes into the fused operators that run.

This is the last edit of a graph. A value that a LoRA or an add-on reads or adds to has more than
one reader by then, so it is simply left unfused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ortdiffusion.onnxgraph import KERNELS_DOMAIN, RMS_NORM, STANDARD_DOMAINS
from ortdiffusion.onnxgraph.builder import make_node, pb
from ortdiffusion.onnxgraph.editor import GraphEditor
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.onnxgraph.wiring import Wiring, attributes_of, inputs_of
from ortdiffusion.runtime.kernels.signatures import (
    DOMAIN,
    LAYER_ATTRIBUTES,
    MOST_MAPS,
    MOST_RESERVED,
    ROTARY_ATTRIBUTES,
    Activation,
    LayerInput,
    Output,
)

_I = LayerInput
_SHARED_INPUTS = (_I.X, _I.WEIGHT, _I.BIAS, _I.BALANCE, _I.WEIGHT_STEPS)
_CONV_INPUTS = (*_SHARED_INPUTS, _I.WEIGHT_SUMS, _I.SIDES)
_PRODUCTS = {"PackedConv": _CONV_INPUTS, "Linear": (*_SHARED_INPUTS, _I.WEIGHT_SCALES)}
_NORM_INPUTS = (_I.X, _I.GAIN, _I.SHIFT)
_AS_GATE = {
    _I.WEIGHT: _I.GATE_WEIGHT,
    _I.BIAS: _I.GATE_BIAS,
    _I.WEIGHT_STEPS: _I.GATE_STEPS,
    _I.WEIGHT_SUMS: _I.GATE_SUMS,
    _I.WEIGHT_SCALES: _I.GATE_SCALES,
}
_LIVE_MAPS = 3  # as large as the largest, at a VAE's peak
_ADDENDS = (_I.ADDEND, _I.ADDEND2)
_MOMENTS = {_I.X: _I.MOMENTS, _I.X2: _I.MOMENTS2}


def fuse(file: OnnxFile, threads: int, is_vae: bool = False) -> None:
    """Change a graph in memory. `threads` is the most that may work on one node."""
    editor, outputs = GraphEditor(file, "fused"), [value.name for value in file.model.graph.output]
    fusion = _Fusion(editor.wiring.nodes, outputs, threads, editor.added.constant)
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

    def takes(self, index: LayerInput) -> bool:
        """Return whether this input can be added. Inputs act in the order of their numbers."""
        if index < _I.WEIGHT:
            is_ended = self.attributes.get("groups") or self.attributes.get("silu")
            return max(self.inputs) < index and not is_ended
        return _I.WEIGHT <= max(self.inputs) < index

    @property
    def is_bare(self) -> bool:
        """Whether the layer is a product with no activation, gate or operand after it."""
        return self.takes(_I.GATE_WEIGHT) and not self.attributes.get("activation")

    def continued(self, output: str, inputs: dict[LayerInput, str], **attributes: Any) -> _Layer:
        return _Layer(output, self.inputs | inputs, self.attributes | attributes)


class _Fusion:
    """A pass over the nodes in order. A fused node takes the place of the last that it replaces."""

    def __init__(
        self,
        nodes: list[pb.NodeProto],
        outputs: list[str],
        threads: int,
        constant: Callable[[Any], str],
    ) -> None:
        self._constant = constant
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
        forms: dict[str, Callable[[pb.NodeProto], _Layer | pb.NodeProto | None]]
        if node.domain == KERNELS_DOMAIN:
            forms = {"MultiHeadAttention": self._attention, "RotaryNorm": self._rotary_norm}
            forms |= {"GroupNorm": self._group_norm} | dict.fromkeys(_PRODUCTS, self._product)
            return forms[node.op_type](node)
        forms = {"Add": self._sum, "Mul": self._multiplied, "Gelu": self._gelu}
        forms |= dict.fromkeys(("LayerNormalization", RMS_NORM), self._layer_norm)
        forms |= dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), self._rectified)
        form = forms.get(node.op_type) if node.domain in STANDARD_DOMAINS else None
        return form(node) if form else None

    def _rotary_norm(self, node: pb.NodeProto) -> pb.NodeProto:
        settings = ROTARY_ATTRIBUTES | _settings(node)
        return self._operator("RotaryNorm", [*node.input], node.output[0], settings, 2)

    def _attention(self, node: pb.NodeProto) -> pb.NodeProto:
        query, key, *others = node.input
        inputs, settings = [query, "", "", "", key, "", "", ""], ROTARY_ATTRIBUTES
        first, second = (self._made.get(x) if self._is_only(x) else None for x in (query, key))
        if (
            isinstance(first, pb.NodeProto)
            and isinstance(second, pb.NodeProto)
            and first.op_type == second.op_type == "RotaryNorm"
            and _settings(first) == _settings(second)
        ):
            inputs, settings = [*first.input, *second.input], _settings(first)
        return self._operator(
            "Attention", [*inputs, *others], node.output[0], settings | _settings(node), 2
        )

    def _group_norm(self, node: pb.NodeProto) -> _Layer:
        settings = _settings(node)
        settings["silu"] = settings.pop("activation")
        norm = self._joining(_Layer(node.output[0], _named(_NORM_INPUTS, node), settings))
        for source, moments in _MOMENTS.items():
            maker = self._made.get(self._unshaped(norm.inputs.get(source, "")))
            if isinstance(maker, _Layer) and maker.takes(_I.SIDES):
                maker.attributes["keeps_moments"] = 1
                norm.inputs[moments] = _further_output(maker.output, Output.MOMENTS)
        return norm

    def _layer_norm(self, node: pb.NodeProto) -> _Layer:
        settings = {"epsilon": _settings(node)["epsilon"], "rms": int(node.op_type == RMS_NORM)}
        return _Layer(node.output[0], _named(_NORM_INPUTS, node), settings)

    def _product(self, node: pb.NodeProto) -> _Layer:
        layer = _Layer(node.output[0], _named(_PRODUCTS[node.op_type], node), _settings(node))
        if all(reader and reader.op_type in _PRODUCTS for reader in self._readers[node.input[0]]):
            layer = self._with_norm(layer) or layer
        return layer if _I.GAIN in layer.inputs else self._joining(layer, node.op_type == "Linear")

    def _with_norm(self, layer: _Layer) -> _Layer | None:
        x = layer.inputs[_I.X]
        reshape = self._standard(x, "Reshape")  # of pixels to tokens, which a group norm allows
        norm = self._made.get(reshape.input[0] if reshape else x)
        if not isinstance(norm, _Layer) or _I.WEIGHT in norm.inputs:
            return None
        inputs = dict(norm.inputs)
        if reshape:
            if _I.X2 in inputs or "groups" not in norm.attributes or not self._is_only(norm.output):
                return None
            operands = [inputs[_I.X], reshape.input[1]]
            inputs[_I.X] = self._write(make_node("Reshape", operands, f"{layer.output}/tokens"))
        return layer.continued(layer.output, inputs, **norm.attributes)

    def _joining(self, layer: _Layer, takes_tokens: bool = False) -> _Layer:
        """Return the layer, reading its inputs itself if it takes their joined channels."""
        maps = [layer.inputs[_I.X]]
        while len(maps) < MOST_MAPS and (joined := self._standard(maps[0], "Concat")):
            if len(joined.input) != 2 or _settings(joined)["axis"] != 3 - takes_tokens:
                break
            maps[:1] = joined.input
        return layer.continued(layer.output, dict(zip(LayerInput, maps, strict=False)))

    def _sum(self, node: pb.NodeProto) -> _Layer | pb.NodeProto | None:
        first, second = node.input
        for own, other in (second, first), (first, second):
            if layer := self._with_operand(own, other, node.output[0], _I.TERM, *_ADDENDS):
                return layer
            reshape = self._standard(own, "Reshape") if self._is_only(own) else None
            name = f"{node.output[0]}/tokens"
            if reshape and (layer := self._with_operand(reshape.input[0], other, name, *_ADDENDS)):
                return make_node("Reshape", [self._write(layer), reshape.input[1]], node.output[0])
        return None

    def _multiplied(self, node: pb.NodeProto) -> _Layer | None:
        (first, second), output = node.input, node.output[0]
        if (sigmoid := self._standard(second, "Sigmoid")) and sigmoid.input[0] == first:
            return self._activated(first, output, Activation.SILU, readers=2)
        return (
            self._gated(first, second, output)
            or self._gated(second, first, output)
            or self._with_operand(first, second, output, _I.FACTOR, _I.MULTIPLIER)
        )

    def _gelu(self, node: pb.NodeProto) -> _Layer | None:
        is_tanh = any(attribute.s == b"tanh" for attribute in node.attribute)
        kind = Activation.TANH_GELU if is_tanh else Activation.GELU
        return self._activated(node.input[0], node.output[0], kind)

    def _activated(self, x: str, output: str, kind: Activation, readers: int = 1) -> _Layer | None:
        layer = self._open_layer(x, readers)
        if layer and kind == Activation.SILU and layer.takes(_I.BALANCE):  # a norm
            return layer.continued(output, {}, silu=1)
        return layer.continued(output, {}, activation=kind) if layer and layer.is_bare else None

    def _gated(self, first: str, second: str, output: str) -> _Layer | None:
        values, gate = self._open_layer(first), self._open_layer(second)
        if not (values and gate and values.is_bare and gate.takes(_I.GATE_WEIGHT)) or gate.is_bare:
            return None
        own = {"first": values.attributes.get("first", 0), "activation": 0}
        shared = [{i: n for i, n in x.inputs.items() if i not in _AS_GATE} for x in (values, gate)]
        if shared[0] != shared[1] or values.attributes | own != gate.attributes | own:
            return None
        inputs = {_AS_GATE[index]: name for index, name in gate.inputs.items() if index in _AS_GATE}
        kind, gate_first = gate.attributes["activation"], gate.attributes.get("first", 0)
        return values.continued(output, inputs, activation=kind, gate_first=gate_first)

    def _rectified(self, node: pb.NodeProto) -> _Layer | None:
        x, *slopes = node.input
        slopes = slopes or [self._constant([_settings(node).get("alpha", 0.0)])]
        return self._with_operand(x, slopes[0], node.output[0], _I.SLOPES)

    def _with_operand(
        self, value: str, operand: str, output: str, *indices: LayerInput
    ) -> _Layer | None:
        """Return the layer that makes a value, with the operand in the first place it allows."""
        if layer := self._open_layer(value):
            for index in filter(layer.takes, indices):
                return layer.continued(output, {index: operand})
        return None

    def _open_layer(self, value: str, readers: int = 1) -> _Layer | None:
        """Return the layer that makes a value, if no more nodes than these read it."""
        layer = self._made.get(value)
        return layer if isinstance(layer, _Layer) and len(self._readers[value]) == readers else None

    def _is_only(self, value: str) -> bool:
        """Return whether a value has only one reader."""
        return len(self._readers[value]) == 1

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
        node = make_node(name, inputs, output, DOMAIN)
        node.MergeFromString(_serialised(**attributes | {"threads": self._threads}))
        node.output.extend(_further_output(output, Output(n)) for n in range(1, outputs))
        return node


@lru_cache(256, typed=True)
def _serialised(**attributes: Any) -> bytes:
    """Return a node that has only these attributes, which many layers share."""
    node = pb.NodeProto(attribute=make_node("", [], "", **attributes).attribute)
    return bytes(node.SerializeToString())


def _further_output(first: str, index: Output) -> str:
    return f"{first}/{index.name.lower()}"


def _named(indices: tuple[LayerInput, ...], node: pb.NodeProto) -> dict[LayerInput, str]:
    return {index: name for index, name in zip(indices, node.input, strict=False) if name}


def _settings(node: pb.NodeProto) -> dict[str, Any]:
    attributes = attributes_of(node).items()
    return {name: value.f if value.HasField("f") else value.i for name, value in attributes}
