"""Listing, in a graph's metadata, where the runtime can add a LoRA's branches."""

import json

import onnx

from ortdiffusion.export.graph.builder import Graph
from ortdiffusion.export.passes.guidance import INNER
from ortdiffusion.runtime.adapters.splice import SITES_KEY


def list_sites(model: onnx.ModelProto, graph: Graph) -> None:
    """`model` is all of `graph`, or a stage of it. It isn't slimmed, which would lose names."""
    made = {name for node in model.graph.node for name in node.output}
    sites = []
    for site in graph.sites:
        if site.y in made:
            x = INNER.format(site.x) if INNER.format(site.x) in made else site.x
            types = {"x_type": graph.dtypes[site.x], "y_type": graph.dtypes[site.y]}
            stated = vars(site) | types | {"x": x}
            sites.append({key: value for key, value in stated.items() if value})
    model.metadata_props.add(key=SITES_KEY, value=json.dumps(sites, separators=(",", ":")))
