"""The options that each graph runs fastest with, on each provider."""

import logging
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.manifest import DENOISERS, Part
from ortdiffusion.runtime import arena, openvino
from ortdiffusion.runtime.adapters.splice import with_branches
from ortdiffusion.runtime.providers import Provider, onnxruntime, open_session

log = logging.getLogger(__name__)

CACHE_VARIABLE = "ORTDIFFUSION_CACHE"
_LARGE_WEIGHTS = 256 << 20
_PREPARING = ("stage.prompt.", "stage.time.")


@dataclass(frozen=True)
class GraphFile:
    path: Path
    part: Part
    digest: str  # of the graph, its weights and its branches
    branches: dict[str, int | None] = field(default_factory=dict)  # to add, with their ranks

    @cached_property
    def name(self) -> str:
        return self.path.parent.name

    @cached_property
    def group(self) -> Path:
        """The stages of a denoiser are one group, and any other graph is its own."""
        return self.path.with_name(self.path.name.partition(".")[0])

    @cached_property
    def is_vae(self) -> bool:
        return self.name.startswith("vae")

    @cached_property
    def reads_prompts(self) -> bool:
        return self.name.startswith("text_encoder") or self.path.name.startswith("stage.prompt.")

    @property
    def is_mapped(self) -> bool:
        """Whether the CPU uses its weights straight from the file.

        Reordering or packing large ones takes many seconds, and makes steps no faster.
        """
        is_left_in_fp32 = self.reads_prompts and self.part.int8_share is not None
        is_fp32 = self.part.precision == "fp32" or is_left_in_fp32
        is_tuned_fp32 = is_fp32 and self.part.target != "portable"
        return is_tuned_fp32 and self.part.weight_bytes.get("fp32", 0) >= _LARGE_WEIGHTS

    @cached_property
    def is_steps_work(self) -> bool:
        return self.name in DENOISERS and not self.path.name.startswith(_PREPARING)


@dataclass(frozen=True)
class Overrides:
    """An application's own options, which win over ours."""

    provider: dict[str, Any] = field(default_factory=dict)
    # Attributes of ONNX Runtime's `SessionOptions`, or with a dot in the name its config entries.
    session: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.session:
            self.apply(onnxruntime().SessionOptions())

    def apply(self, options: Any) -> None:
        known = [name for name, each in vars(type(options)).items() if isinstance(each, property)]
        for name, value in self.session.items():
            if "." not in str(name):
                check_choice("session option", name, known)
                try:
                    setattr(options, name, value)
                except TypeError:
                    kind = type(getattr(options, name)).__name__
                    raise InputError(f"The session option {name} must be a {kind}.") from None

    @property
    def entries(self) -> dict[str, str]:
        return {name: _spelt(value) for name, value in self.session.items() if "." in name}


def _spelt(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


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
        own = {name: _spelt(value) for name, value in self.overrides.provider.items()}
        settings = self._provider_options(graph) | more | own
        return open_session(model, self.provider, options, settings, disabled)

    def _provider_options(self, graph: GraphFile) -> dict[str, str]:
        if self.provider.name == "tensorrt":
            cache = _cache_folder("tensorrt", graph)
            cached = {"trt_engine_cache_enable": "True", "trt_timing_cache_enable": "True"}
            return cached | {"trt_engine_cache_path": cache} if cache else {}
        if self.provider.name == "openvino":
            # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
            is_coarse = graph.name == "unet" and graph.is_steps_work and graph.group.name == "stage"
            may_round = (is_coarse or graph.is_vae) and not self.exact
            is_cached = openvino.can_read_cache(onnxruntime())
            cache = _cache_folder("openvino", graph) if is_cached else None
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


def _cache_folder(provider: str, graph: GraphFile) -> str | None:
    """Named by content: the providers' own keys overlook weights that are in a data file."""
    try:
        folder = _cache_root() / provider / onnxruntime().__version__ / graph.digest
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        log.warning("Compiled graphs can't be kept (%s). Set %s.", error, CACHE_VARIABLE)
        return None
    return str(folder)


def _cache_root() -> Path:
    if stated := os.environ.get(CACHE_VARIABLE):
        return Path(stated).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "ortdiffusion"
