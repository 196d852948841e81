"""Opening a graph with the options that suit its provider, and running it on any batch."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Values
from ortdiffusion.errors import InputError, about, check_choice
from ortdiffusion.files import CACHE_VARIABLE, cache_root
from ortdiffusion.manifest import is_qdq
from ortdiffusion.onnxgraph import Edit, reading
from ortdiffusion.onnxgraph.provider_edits import AlignKeys, LookUpBf16, UseContribOperators
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.adapters.branches import ADDED
from ortdiffusion.runtime.engine import binding
from ortdiffusion.runtime.engine.binding import Binding, Device, layout
from ortdiffusion.runtime.engine.cuda_graphs import Replays
from ortdiffusion.runtime.engine.graph_files import GraphFile
from ortdiffusion.runtime.engine.machine import has_bf16
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.engine.selection import onnxruntime, open_session

log = logging.getLogger(__name__)

_DTYPES: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
# Of one graph with fixed shapes. Each has its own copy of the weights. One image can need two,
# with guidance and without.
_MOST_SESSIONS = 2
_CAPTURE_REFUSED = re.compile(r"graph capture", re.IGNORECASE)
# Older wheels record a Concat's copy from a host buffer, and then use that buffer for other runs.
_FIRST_TO_KEEP_HOST_BUFFERS = (1, 30)

# Takes a graph's key, and each run's inputs exactly as the graph gets them.
Observer: TypeAlias = Callable[[Path, Values], None] | None


@dataclass(frozen=True)
class Overrides:
    """An application's own options for ONNX Runtime, which win over ours."""

    provider: dict[str, Any] = field(default_factory=dict)
    # Attributes of ONNX Runtime's `SessionOptions`, or with a dot in the name its config entries.
    session: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.session:
            with about("session_options"):
                self.apply(onnxruntime().SessionOptions(), {})  # to refuse a wrong one early

    def apply(self, options: Any, entries: dict[str, str]) -> None:
        """Set the attributes of a session's `options`, and update its config `entries`."""
        known = [name for name, item in vars(type(options)).items() if isinstance(item, property)]
        for name, value in self.session.items():
            if "." in str(name):
                entries[name] = _as_text(value)
                continue
            check_choice("session option", name, known)
            try:
                setattr(options, name, value)
            except TypeError:
                kind = type(getattr(options, name)).__name__
                raise InputError(f"The session option {name} must be a {kind}.") from None

    @property
    def provider_settings(self) -> dict[str, str]:
        return {name: _as_text(value) for name, value in self.provider.items()}


@dataclass(frozen=True)
class SessionFactory:
    """The settings that all of a pipeline's sessions are opened with."""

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

    def open(self, graph: GraphFile, extra_settings: dict[str, str]) -> Any:
        """Return a session of ONNX Runtime for the graph. `extra_settings` go to the provider."""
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
        settings = self.provider_options(graph)
        if self.provider.name == "cuda":
            settings |= _tune_for_cuda(graph, options, entries)
            # A Split into unequal parts copies four tables to the card at every run.
            disabled = ["GatherSliceToSplitFusion"]
            edits += [AlignKeys()] * graph.has_oblong_masks
        if self.provider.optimises and graph.part.is_packed:  # ONNX Runtime then folds nothing
            edits.append(LookUpBf16())
        if operators := self.provider.contrib_operators:
            edits.append(UseContribOperators(operators))
        fuse = self._add_kernels(graph, options) if graph.has_kernels else None
        model = graph.changed(*edits, finish=fuse) or str(graph.path)
        if isinstance(model, bytes):
            entries["session.model_external_initializers_file_folder_path"] = str(graph.path.parent)
        for dimension, size in graph.sizes.items():
            options.add_free_dimension_override_by_name(dimension, size)
        self.overrides.apply(options, entries)
        for name, value in entries.items():
            options.add_session_config_entry(name, value)
        settings |= extra_settings | self.overrides.provider_settings
        return open_session(model, self.provider, options, settings, disabled)

    def _add_kernels(self, graph: GraphFile, options: Any) -> Callable[[Any], None]:
        """Give the options the CPU kernels, and return the change that makes a graph call them."""
        from ortdiffusion.runtime.kernels import fusion, loading

        library = kernels.library_for(graph.part)
        instructions = kernels.loaded(library).instructions
        assert instructions is not None
        loading.register(options, instructions, library)
        threads = self.threads or os.cpu_count() or 1
        return partial(fusion.fuse, threads=threads, is_vae=graph.is_vae)

    def provider_options(self, graph: GraphFile) -> dict[str, str]:
        provider = self.provider
        if provider.ort_name == PROVIDERS["openvino"].ort_name:
            return self._openvino_options(graph)
        if provider.cache_options and (folder := _cache_folder(provider.name, graph)):
            return {name: value.format(folder) for name, value in provider.cache_options.items()}
        return {}

    def _openvino_options(self, graph: GraphFile) -> dict[str, str]:
        # bf16 can't tell timesteps, rotary angles or the text encoders' outliers apart.
        is_coarse = graph.has_convolutions and (graph.is_vae or graph.stage is not None)
        may_round = is_coarse and not self.exact and has_bf16()
        config = {
            "CPU": {"INFERENCE_PRECISION_HINT": "bf16" if may_round else "f32"}
            | ({"INFERENCE_NUM_THREADS": str(self.threads)} if self.threads else {}),
            "GPU": {"EXECUTION_MODE_HINT": "ACCURACY"},  # keep the graph's own types
            "NPU": {},  # it has only fp16
        }[self.provider.hardware or "CPU"]
        if can_read_cache() and (cache := _cache_folder(self.provider.name, graph)):
            config["CACHE_DIR"] = cache
        return {"load_config": json.dumps({self.provider.hardware: config})} if config else {}


class Session:
    """One session of ONNX Runtime, whose inputs are fitted to the graph's types and batch."""

    def __init__(self, graph: GraphFile, factory: SessionFactory) -> None:
        self.graph = graph
        self._session, self._on_device = _open(graph, factory)
        entries = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._inputs = [entry.name for entry in entries]
        # What an earlier stage or an adapter made has a dot in its name, and needs no conversion.
        self._own_inputs = [
            (e.name, _DTYPES[e.type], e.shape) for e in entries if "." not in e.name
        ]
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        self._first = entries[0].name
        self._batch = entries[0].shape[0] if isinstance(entries[0].shape[0], int) else None

    def run(self, values: Values, keep: bool, observer: Observer, options: Any) -> Values:
        """Run on the inputs among `values`. Outputs to `keep` stay as and where they are made."""
        batches, runs = self._batches(values[self._first]), []
        for rows in batches:
            feeds = self._feeds(values, rows)
            if observer:
                observer(self.graph.key, feeds)
            if self._on_device is None:
                runs.append(self._session.run(self._outputs, feeds, options))
            elif options.terminate:  # a bound run has options of its own
                raise RuntimeError("terminated")
            else:
                runs.append(self._on_device.run(feeds, keep and rows is None))
        outputs = runs[0]
        if batches[0] is not None:
            count = len(values[self._first])
            outputs = [np.concatenate(pieces)[:count] for pieces in zip(*runs, strict=True)]
        if not keep:
            # A result that lasts is copied, or it would pin its region of the arena.
            as_float = np.asarray if self.graph.computes_steps else np.array
            outputs = [as_float(output, np.float32) for output in outputs]
        return dict(zip(self._outputs, outputs, strict=True))

    def shrink(self) -> None:
        """Free the working memory on a card, unless a recording will write there again."""
        if isinstance(self._on_device, Binding):
            self._on_device.shrink()

    def _feeds(self, values: Values, rows: Array | None) -> Values:
        feeds = {name: values[name] for name in self._inputs if name in values}
        if rows is not None:
            batched = (n for n, value in feeds.items() if value.ndim and not n.startswith(ADDED))
            feeds |= {name: feeds[name][rows] for name in batched}
        for name, dtype, shape in self._own_inputs:
            if (value := feeds.get(name)) is not None:
                if name == "timestep":
                    value = _timestep(value, dtype, shape)
                feeds[name] = np.asarray(value, dtype, order="C")
        return feeds

    def _batches(self, first: Any) -> list[Array | None]:
        """Return the rows of each run, or None for all. The last row fills a static batch."""
        if self._batch is None or not isinstance(first, np.ndarray) or len(first) == self._batch:
            return [None]
        order = np.minimum(np.arange(len(first) + -len(first) % self._batch), len(first) - 1)
        return list(order.reshape(-1, self._batch))


class StaticSessions:
    """A `Session` for each of the latest sets of shapes, for a provider that needs them fixed."""

    def __init__(self, graph: GraphFile, factory: SessionFactory) -> None:
        self.graph, self._factory = graph, factory
        self._sessions: dict[str, Session] = {}  # the most recently used last
        self._most = _MOST_SESSIONS
        with reading(graph.path, graph.all_edits()) as file:
            self._dimensions = {  # by input. A dimension of fixed size has an empty name.
                name: [dimension.dim_param for dimension in value.type.tensor_type.shape.dim]
                for name, value in file.inputs.items()
            }

    def run(self, values: Values, keep: bool, observer: Observer, options: Any) -> Values:
        sizes = self._sizes(values)
        key = repr(sizes)
        session = self._sessions.pop(key) if key in self._sessions else self._load(sizes)
        self._sessions[key] = session
        return session.run(values, keep, observer, options)

    def shrink(self) -> None:
        for session in self._sessions.values():
            session.shrink()

    def _sizes(self, values: Values) -> dict[str, int]:
        """Return each named dimension's size, unless the inputs disagree on it."""
        seen: dict[str, set[int]] = {}
        for name, dimensions in self._dimensions.items():
            shape = layout(values[name])[0] if name in values else ()
            for dimension, size in zip(dimensions, shape, strict=False):
                seen.setdefault(dimension, set()).add(size)
        return {name: min(sizes) for name, sizes in seen.items() if name and len(sizes) == 1}

    def _load(self, sizes: dict[str, int]) -> Session:
        if len(self._sessions) == self._most:
            del self._sessions[next(iter(self._sessions))]
        if self.graph.computes_steps and self.graph.stage not in ("first", "last"):
            log.info("Preparing the %s for this size, which can take minutes.", self.graph.name)
        digest = hashlib.sha256(f"{self.graph.digest} {sizes}".encode()).hexdigest()[:32]
        graph = dataclasses.replace(self.graph, digest=digest, sizes=sizes)
        if self._sessions:
            with contextlib.suppress(Exception):  # perhaps two copies don't fit
                return Session(graph, self._factory)
            self._sessions.clear()
            self._most = 1
        return Session(graph, self._factory)


def can_read_cache() -> bool:
    """Return whether OpenVINO has its IR front end. Without it, a cache is only ever written."""
    plugin = importlib.util.find_spec(str(PROVIDERS["openvino"].plugin))
    files = (onnxruntime().__file__, plugin and plugin.origin)
    folders = (Path(file).parent for file in files if file)
    names = " ".join(
        path.name for folder in folders for path in folder.rglob("*openvino*frontend*")
    )
    return "ir_frontend" in names or not names  # with none bundled, it uses a whole installation


def _cache_folder(provider: str, graph: GraphFile) -> str | None:
    """Return a folder named by content: providers' own keys overlook weights in a data file."""
    try:
        folder = cache_root() / provider / onnxruntime().__version__ / graph.digest
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        log.warning("Compiled graphs can't be kept (%s). Set %s.", error, CACHE_VARIABLE)
        return None
    return str(folder)


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _tune_for_cpu(graph: GraphFile, options: Any, entries: dict[str, str]) -> list[str]:
    """Set the options and entries, and return the optimisers to leave out."""
    # As written, nodes hold the fewest large values at once. In int8 many are added while loading.
    # In QDQ, all weights would be dequantised first.
    has_qdq = is_qdq(graph.part.precision, graph.part.target)
    is_as_written = graph.part.int8_share is None and graph.part.replaced_by is None and not has_qdq
    if is_as_written or graph.has_kernels:
        options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    if graph.is_mapped or graph.has_kernels:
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


def _timestep(values: Array, dtype: type[np.generic], shape: list[Any]) -> Array:
    """Fit timesteps to a graph that takes one for the whole batch, or only whole numbers."""
    values = values.ravel()[:1].reshape(shape) if shape in ([], [1]) else values
    return values.round() if dtype in (np.int32, np.int64) else values


def _open(graph: GraphFile, factory: SessionFactory) -> tuple[Any, Binding | Replays | None]:
    provider, device = factory.provider, factory.device
    if device and provider.capture and graph.computes_steps:
        if reason := _why_not_recorded(graph):
            log.info("No CUDA graphs for the %s's %s: %s.", graph.name, graph.path.name, reason)
        else:
            try:
                session = factory.open(graph, {provider.capture: "1"})
                return session, Replays(session, device)
            except Exception as error:  # ONNX Runtime's exceptions share no base class
                if not _CAPTURE_REFUSED.search(str(error)):
                    raise
                log.info("No CUDA graphs for %s: some of it runs on the host.", graph.path.name)
    session = factory.open(graph, {})
    return session, Binding(session, device) if device else None


def _why_not_recorded(graph: GraphFile) -> str | None:
    if graph.part.cfg == "if" and graph.stage is None:
        return "they can't hold the If of --cfg if"
    if not graph.has_padded_prompts:
        return "each length of prompt would take several steps to record, and keep its buffers"
    version = tuple(map(int, onnxruntime().__version__.split(".")[:2]))
    if version < _FIRST_TO_KEEP_HOST_BUFFERS and not graph.part.written_for_cuda:
        return "this export needs onnxruntime-gpu 1.30 for them"
    return None
