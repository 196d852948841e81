"""A denoiser cut into stages that share no weights, so that a step can leave some of them out."""

import copy

from ortdiffusion.export.graph.builder import Dimensions, Graph


def cut_into_stages(graph: Graph) -> dict[str, Graph]:
    """Return the stages by name. Work on shapes is repeated in each one that needs it."""
    handed = {name: each for values in graph.handovers.values() for name, each in values.items()}
    stages = {}
    for name, outputs in (graph.handovers | {"last": graph.outputs}).items():
        given = {key: each for key, each in (graph.inputs | handed).items() if key not in outputs}
        nodes = graph.nodes_for(outputs, given)
        needed = {name for node in nodes for name in node.input}
        stage = stages[name] = copy.copy(graph)
        stage.name, stage.nodes = f"{graph.name}.{name}", nodes
        stage.inputs = _own_batches({key: each for key, each in given.items() if key in needed})
        stage.outputs = _own_batches(outputs)
        stage.weights = {key: weight for key, weight in graph.weights.items() if key in needed}
    return stages


def _own_batches(values: dict[str, Dimensions]) -> dict[str, Dimensions]:
    """Name each value's batch apart, since one row of latents may meet two of prompts."""
    return {
        name: [batch if isinstance(batch, int) else f"{name}.batch", *rest]
        for name, (batch, *rest) in values.items()
    }
