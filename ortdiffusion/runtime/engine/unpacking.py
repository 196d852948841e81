"""Unpacking the weights of a standard graph whose part is packed for the CPU kernels.

ONNX Runtime would work out those nodes itself as it loads, but it would hold every value on the
way, which is three times the weights. Run as a graph of their own, they hold only their results.
"""

import copy
from typing import Any

from ortdiffusion.onnxgraph import FOLDER_ENTRY
from ortdiffusion.onnxgraph.builder import pb
from ortdiffusion.onnxgraph.editor import GraphEditor
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.onnxgraph.layouts import PACKED_RANK
from ortdiffusion.onnxgraph.wiring import inputs_of
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.engine.selection import onnxruntime, open_session


def unpack_weights(file: OnnxFile, options: Any) -> list[Any]:
    """Replace the nodes that unpack weights by their results, which go into a session's options.

    Return those results. They must be kept until the session has opened, and copied them.
    """
    if not (names := _unpacked_values(file.model.graph)):
        return []
    values = _computed(OnnxFile(file.path, copy.deepcopy(file.model)), names)
    for name, value in zip(names, values, strict=True):
        tensor = pb.TensorProto(name=name, data_type=value.element_type(), dims=value.shape())
        tensor.data_location = pb.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="unpacked")  # which is never read
        file.model.graph.initializer.append(tensor)
    editor, replaced = GraphEditor(file, "unpacked"), set(names)
    editor.wiring.nodes = [node for node in editor.wiring.nodes if node.output[0] not in replaced]
    editor.finish()
    options.add_external_initializers(names, values)
    return values


def _unpacked_values(graph: pb.GraphProto) -> list[str]:
    """Return the constant values that come from packed weights, and that computing nodes read."""
    constant = {tensor.name for tensor in graph.initializer} - {value.name for value in graph.input}
    packed = {tensor.name for tensor in graph.initializer if len(tensor.dims) == PACKED_RANK}
    derived, read = set[str](), list[str]()
    for node in graph.node:
        if not constant.issuperset(inputs := inputs_of(node)):
            read += filter(derived.__contains__, inputs)
            continue
        constant.update(node.output)
        if not (packed.isdisjoint(inputs) and derived.isdisjoint(inputs)):
            derived.update(node.output)
    return list(dict.fromkeys(read))


def _computed(file: OnnxFile, names: list[str]) -> list[Any]:
    editor = GraphEditor(file, "unpacking")
    editor.cut_to({name: name for name in names})
    editor.finish()
    options = onnxruntime().SessionOptions()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry(FOLDER_ENTRY, str(file.path.parent))
    session = open_session(file.serialised(), PROVIDERS["cpu"], options)
    return list(map(onnxruntime().OrtValue.ortvalue_from_numpy, session.run(names, {})))
