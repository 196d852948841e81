"""The options that each graph runs fastest with, on each provider."""

import importlib.util
import json
import logging
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.manifest import is_qdq
from ortdiffusion.onnxgraph import Edit
from ortdiffusion.onnxgraph.provider_edits import AlignKeys, UseContribOperators
from ortdiffusion.runtime.engine import binding
from ortdiffusion.runtime.engine.binding import Device
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.machine import has_bf16
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.engine.selection import onnxruntime, open_session

log = logging.getLogger(__name__)

CACHE_VARIABLE = "ORTDIFFUSION_CACHE"


@dataclass(frozen=True)
class Overrides:
    """An application's own options for ONNX Runtime, which win over ours."""

    provider: dict[str, Any] = field(default_factory=dict)
    # Attributes of ONNX Runtime's `SessionOptions`, or with a dot in the name its config entries.
    session: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.session:
            self.apply(onnxruntime().SessionOptions())  # to refuse a wrong one early

    def apply(self, options: Any) -> None:
        known = [name for name, item in vars(type(options)).items() if isinstance(item, property)]
        for name, value in self.session.items():
            if "." not in str(name):
                check_choice("session option", name, known)
                try:
                    setattr(options, name, value)
                except TypeError:
                    kind = type(getattr(options, name)).__name__
                    raise InputError(f"The session option {name} must be a {kind}.") from None

    @property
    def provider_settings(self) -> dict[str, str]:
        return {name: _as_text(value) for name, value in self.provider.items()}

    @property
    def entries(self) -> dict[str, str]:
        return {name: _as_text(value) for name, value in self.session.items() if "." in name}


@dataclass(frozen=True)
class SessionFactory:
    """Opens a pipeline's sessions."""

    provider: Provider
    threads: int | None
    exact: bool  # keeps a provider from lowering the precision of its own accord
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def card(self) -> int:
        """The number of the NVIDIA card."""
        chosen = self.overrides.provider_settings.get("device_id", 0)
        return int(chosen) if self.provider.is_nvidia else 0

    @property
    def device(self) -> Device | None:
        return Device(self.provider.device, self.card) if self.provider.device else None

    def open(self, graph: GraphFile, more: dict[str, str]) -> Any:
        """Return a session of ONNX Runtime for the graph. `more` are options for the provider."""
        options = onnxruntime().SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        # A memory pattern is a second copy of the working memory, for every shape seen.
        options.enable_mem_pattern = False
        # Each session has its own threads, which would spin on while the next stage runs.
        entries = {"session.force_spinning_stop": "1"}
        disabled, edits = [], list[Edit]()
        if self.provider.name == "cpu":
            entries |= binding.sharing()
            disabled = _tune_for_cpu(graph, options, entries)
        else:
            options.enable_cpu_mem_arena = not graph.is_vae
        settings = provider_options(self.provider, graph, self.threads, self.exact)
        if self.provider.name == "cuda":
            settings |= _tune_for_cuda(graph, options, entries)
            # A Split into unequal parts copies four tables to the card at every run.
            disabled = ["GatherSliceToSplitFusion"]
            edits += [AlignKeys()] * graph.has_oblong_masks
        if operators := self.provider.contrib_operators:
            edits.append(UseContribOperators(operators))
        model = graph.changed(*edits) or str(graph.path)
        if isinstance(model, bytes):
            entries["session.model_external_initializers_file_folder_path"] = str(graph.path.parent)
        for dimension, size in graph.sizes.items():
            options.add_free_dimension_override_by_name(dimension, size)
        self.overrides.apply(options)
        for name, value in (entries | self.overrides.entries).items():
            options.add_session_config_entry(name, value)
        settings |= more | self.overrides.provider_settings
        return open_session(model, self.provider, options, settings, disabled)


def provider_options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    if provider.ort_name == PROVIDERS["openvino"].ort_name:
        return _openvino_options(provider, graph, threads, exact)
    if provider.cache_options and (folder := _cache_folder(provider.name, graph)):
        return {name: value.format(folder) for name, value in provider.cache_options.items()}
    return {}


def can_read_cache(ort: Any) -> bool:
    """Return whether OpenVINO has its IR front end. Without it, a cache is only ever written."""
    plugin = importlib.util.find_spec(str(PROVIDERS["openvino"].plugin))
    files = (ort.__file__, plugin and plugin.origin)
    folders = (Path(file).parent for file in files if file)
    names = " ".join(
        path.name for folder in folders for path in folder.rglob("*openvino*frontend*")
    )
    return "ir_frontend" in names or not names  # with none bundled, it uses a whole installation


def _cache_folder(provider: str, graph: GraphFile) -> str | None:
    """Return a folder named by content: providers' own keys overlook weights in a data file."""
    try:
        folder = _cache_root() / provider / onnxruntime().__version__ / graph.digest
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        log.warning("Compiled graphs can't be kept (%s). Set %s.", error, CACHE_VARIABLE)
        return None
    return str(folder)


def _cache_root() -> Path:
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "ortdiffusion"


def _openvino_options(
    provider: Provider, graph: GraphFile, threads: int | None, exact: bool
) -> dict[str, str]:
    # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
    is_coarse = graph.has_convolutions and (graph.is_vae or graph.stage is not None)
    may_round = is_coarse and not exact and has_bf16()
    config = {
        "CPU": {"INFERENCE_PRECISION_HINT": "bf16" if may_round else "f32"}
        | ({"INFERENCE_NUM_THREADS": str(threads)} if threads else {}),
        "GPU": {"EXECUTION_MODE_HINT": "ACCURACY"},  # keep the graph's own types
        "NPU": {},  # it has only fp16
    }[provider.hardware or "CPU"]
    if can_read_cache(onnxruntime()) and (cache := _cache_folder(provider.name, graph)):
        config["CACHE_DIR"] = cache
    return {"load_config": json.dumps({provider.hardware: config})} if config else {}


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _tune_for_cpu(graph: GraphFile, options: Any, entries: dict[str, str]) -> list[str]:
    """Set the options and entries, and return the optimisers to leave out."""
    # As written, nodes hold the fewest large values at once. In int8 many are added while loading.
    # In QDQ, all weights would be dequantised first.
    has_qdq = is_qdq(graph.part.precision, graph.part.target)
    if graph.part.int8_share is None and graph.part.replaced_by is None and not has_qdq:
        options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    if graph.is_mapped:
        entries["session.disable_prepacking"] = "1"
    # int8's few fp32 convolutions would each copy their maps to another layout and back.
    return ["NchwcTransformer"] if graph.is_mapped or graph.part.int8_share else []


def _tune_for_cuda(graph: GraphFile, options: Any, entries: dict[str, str]) -> dict[str, str]:
    """Set the options and entries, and return options for the provider."""
    entries |= binding.WEIGHTS_APART
    if graph.is_vae and graph.part.written_for_cuda:
        options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    # Without TF32, no convolution gets tensor cores. It has fp16's ten bits, and fp32's range.
    return {"use_tf32": "1"} if graph.has_convolutions and graph.part.precision == "fp16" else {}
