"""The options that a provider gets for one graph."""

from ortdiffusion.runtime.engine import openvino
from ortdiffusion.runtime.engine.caches import cache_folder
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.providers.table import Provider

# Options that a row can't state, since they depend on the graph and the processor.
_COMPUTED = {"OpenVINOExecutionProvider": openvino.options}


def provider_options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    if compute := _COMPUTED.get(provider.ort_name):
        return compute(provider, graph, threads, exact)
    if provider.cache_options and (folder := cache_folder(provider.name, graph)):
        return {name: value.format(folder) for name, value in provider.cache_options.items()}
    return {}
