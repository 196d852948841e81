"""fp16 inputs and outputs around a graph that is fp32 between its products."""

from onnx import helper

from ortdiffusion.export.graph.builder import FLOAT, FLOAT16, Graph


def narrow_io(graph: Graph) -> None:
    wide = {
        name: f"{name}/fp32"
        for name in graph.inputs
        if graph.dtypes[name] == FLOAT and name not in graph.precise
    }
    for node in graph.nodes:
        if node.op_type != "Shape":
            node.input[:] = [wide.get(name, name) for name in node.input]
        if node.name in graph.outputs:
            node.CopyFrom(helper.make_node("Cast", node.input, node.output, node.name, to=FLOAT16))
    graph.nodes[:0] = [helper.make_node("Cast", [n], [w], w, to=FLOAT) for n, w in wide.items()]
    graph.dtypes |= dict.fromkeys([*wide, *graph.outputs], FLOAT16)
