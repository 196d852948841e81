"""A graph that reports the largest magnitude of each of its values."""

from onnx import helper

from ortdiffusion.export.graph.builder import FLOAT, Graph

PEAKS_OUTPUT = "peaks"


def report_peaks(graph: Graph) -> list[str]:
    """Add the output `peaks`, in place. Returns the names of the values that it lists."""
    names: list[str] = []
    nodes, graph.nodes = graph.nodes, []

    def watch(name: str) -> None:
        # Right after its value, so that the value can be freed as early as it always was.
        if graph.dtypes[name] == FLOAT:
            names.append(name)
            with graph.scope(f"peak/{name}"):
                peak = graph.op("ReduceMax", graph.op("Abs", name), keepdims=0)
                graph.op("Reshape", peak, [1], name=f"peak/{name}")

    for name in graph.inputs:
        watch(name)
    for node in nodes:
        graph.nodes.append(node)
        watch(node.name)
    sources = [f"peak/{name}" for name in names]
    graph.nodes.append(helper.make_node("Concat", sources, [PEAKS_OUTPUT], PEAKS_OUTPUT, axis=0))
    graph.dtypes[PEAKS_OUTPUT] = FLOAT
    graph.outputs = {PEAKS_OUTPUT: [len(names)]}
    return names
