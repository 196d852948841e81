"""The options that each graph runs fastest with, on each provider."""

from dataclasses import dataclass, field
from typing import Any

from ortdiffusion.runtime import arena, openvino
from ortdiffusion.runtime.adapters.splice import with_branches
from ortdiffusion.runtime.caches import cache_folder
from ortdiffusion.runtime.graph_files import GraphFile
from ortdiffusion.runtime.overrides import Overrides
from ortdiffusion.runtime.providers import Provider, onnxruntime, open_session


@dataclass(frozen=True)
class Tuning:
    provider: Provider
    threads: int | None
    exact: bool
    overrides: Overrides = field(default_factory=Overrides)

    def open(self, graph: GraphFile, more: dict[str, str]) -> Any:
        """`more` are options for the provider."""
        options = onnxruntime().SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        # A memory pattern is a second copy of the working memory, for every shape seen.
        options.enable_mem_pattern = False
        # Each session has its own threads, which would spin on while the next stage runs.
        entries = {"session.force_spinning_stop": "1"}
        disabled = []
        if self.provider.name == "cpu":
            entries |= arena.sharing()
            disabled = _tune_for_cpu(graph, options, entries)
        else:
            options.enable_cpu_mem_arena = not graph.is_vae
        model: str | bytes = str(graph.path)
        if graph.branches:
            model = with_branches(graph.path, graph.branches)
            entries["session.model_external_initializers_file_folder_path"] = str(graph.path.parent)
        self.overrides.apply(options)
        for name, value in (entries | self.overrides.entries).items():
            options.add_session_config_entry(name, value)
        settings = self._provider_options(graph) | more | self.overrides.provider_settings
        return open_session(model, self.provider, options, settings, disabled)

    def _provider_options(self, graph: GraphFile) -> dict[str, str]:
        if self.provider.name == "tensorrt":
            cache = cache_folder("tensorrt", graph)
            cached = {"trt_engine_cache_enable": "True", "trt_timing_cache_enable": "True"}
            return cached | {"trt_engine_cache_path": cache} if cache else {}
        if self.provider.name == "openvino":
            # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
            is_coarse = graph.name == "unet" and graph.is_steps_work and graph.group.name == "stage"
            may_round = (is_coarse or graph.is_vae) and not self.exact
            is_cached = openvino.can_read_cache(onnxruntime())
            cache = cache_folder("openvino", graph) if is_cached else None
            return openvino.options(cache, self.threads, may_round)
        return {}


def _tune_for_cpu(graph: GraphFile, options: Any, entries: dict[str, str]) -> list[str]:
    """Returns the optimisers to leave out."""
    # As written, nodes hold the fewest large values at once. In int8 many are added while loading.
    if graph.part.int8_share is None:
        options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    if graph.is_mapped:
        entries["session.disable_prepacking"] = "1"
    # int8's few fp32 convolutions would each copy their maps to another layout and back.
    return ["NchwcTransformer"] if graph.is_mapped or graph.part.int8_share else []
