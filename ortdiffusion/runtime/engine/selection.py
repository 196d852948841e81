"""Execution providers: choosing one, and making sure that it is the one that runs."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import io
import logging
import os
import pkgutil
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ortdiffusion.errors import InputError, SetupError, first_line, install_command, suggestion
from ortdiffusion.manifest import ATTENTION_NODE, Part
from ortdiffusion.messages import Message, option
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.engine import machine
from ortdiffusion.runtime.engine.providers import (
    AUTO_ORDER,
    PROVIDERS,
    WINDOWS_ML,
    Provider,
    add_row,
    devices,
    providers_for,
)

log = logging.getLogger(__name__)

# A serialised model: y = Conv(Expand(x)), with x of [1]. CUDA loads cuDNN only to run a Conv.
PROBE_MODEL = bytes.fromhex(
    "08073a85010a110a01780a017312016d2206457870616e640a0f0a016d0a01771201792204436f6e761201702a0d"
    "080410073a04010104044201732a1f080108010802080210014201774a100000803f0000803f0000803f0000803f"
    "5a0f0a0178120a0a08080112040a020801621b0a017912160a14080112100a0208010a0208010a0208030a020803"
    "42040a00100e"
)
# A serialised model: y = MultiHeadAttention(x, x, x), with one head and x of [1, 64, 16].
_ATTENTION_MODEL = bytes.fromhex(
    "08073a780a410a01780a01780a017812017922124d756c746948656164417474656e74696f6e2a100a096e756d"
    "5f68656164731801a001023a0d636f6d2e6d6963726f736f66741201705a170a017812120a100801120c0a0208"
    "010a0208400a02081062170a017912120a100801120c0a0208010a0208400a02081042040a00100e42110a0d63"
    "6f6d2e6d6963726f736f66741001"
)
_MAX_ATTENTION_NODES = 500  # SDXL's UNet has 140, and an option holds 8,192 characters
_PLUGIN_PREFIX = "onnxruntime_ep_"  # of a plugin's module, by ONNX Runtime's convention
_REMOTE = "AzureExecutionProvider"  # most wheels list it, but it runs none of a graph's nodes
_tested: dict[tuple[str, str], dict[str, str]] = {}  # each device's `_attention_options`


def installed_wheels() -> list[str]:
    """Return the distributions that have put their files in the `onnxruntime` folder."""
    spec = importlib.util.find_spec("onnxruntime")
    records = (
        Path(spec.origin).parents[1].glob("*.dist-info/RECORD") if spec and spec.origin else ()
    )
    return sorted(
        record.parent.name.partition("-")[0].replace("_", "-")
        for record in records
        if record.parent.name.startswith(("onnxruntime", "ort"))
        and re.search(rb"^onnxruntime/__init__\.py,", record.read_bytes(), re.MULTILINE)
    )


@functools.cache
def onnxruntime() -> Any:
    """Import ONNX Runtime, and refuse an installation that is missing or mixed."""
    wheels = installed_wheels()
    remedy = (
        f"Run {install_command('cpu', wheels)}. "
        "For a GPU, write gpu (NVIDIA), directml, openvino or webgpu in place of cpu."
    )
    if len(wheels) > 1:
        names = " and ".join(wheels)
        raise SetupError(f"{names} are both installed, and overwrite each other. {remedy}")
    try:
        import onnxruntime
    except ImportError as error:
        reason = first_line(error)
        raise SetupError(f"ONNX Runtime can't be imported ({reason}). {remedy}") from error
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # older versions don't read the variable
    return onnxruntime


def choose_provider(
    name: str,
    allowed: Collection[str] = PROVIDERS,
    settings: dict[str, str] | None = None,
    for_qdq: bool = False,
) -> Provider:
    """Return a provider that starts with the user's `settings`. `auto` tries only `allowed`."""
    if name != "auto":
        provider = find_provider(name)
        check_starts(provider, settings)
        return provider
    chosen = PROVIDERS["cpu"]
    for candidate in (PROVIDERS[name] for name in AUTO_ORDER if name in allowed):
        try:
            if is_automatic(candidate, for_qdq):
                check_starts(candidate, settings)
                chosen = candidate
                break
        except SetupError as error:
            log.warning(Message(error.template))
    log.info("Provider: %s (chosen automatically)", chosen.name)
    return chosen


def automatic_choices(parts: Collection[Part], allows_kernels: bool = True) -> list[str]:
    """Return the providers that `auto` may take for these parts.

    The kernels are faster than OpenVINO on a CPU, unless that has AMX, which they don't use.
    """
    usable = providers_for(parts)
    is_packed = any(part.is_packed and part.role == "step" for part in parts)
    has_both = {"cpu", "openvino"} <= set(usable) and is_installed(PROVIDERS["openvino"])
    may_win = has_both and is_packed and allows_kernels and "AMX" not in machine.instruction_sets()
    if may_win and kernels.available().instructions:
        return [name for name in usable if name != "openvino"]
    return usable


def find_provider(name: str) -> Provider:
    """Return the row for our name of a provider, or for ONNX Runtime's."""
    if row := _row_of(name):
        if not is_installed(row) and (module := _unknown_plugins().get(_key(row.name))):
            return dataclasses.replace(row, plugin=module)  # it has become a plugin since
        return _resolve_catalog(row) if row.candidates and is_installed(row) else row
    key = _key(name)
    for ort_name in _unknown_built_ins():
        if key == _key(ort_name):
            return add_row(key, ort_name)
    modules = _unknown_plugins()
    # Only a plugin can tell its own name. One that is named directly leaves the others unloaded.
    for plugin_name, module in ({key: modules[key]} if key in modules else modules).items():
        try:
            ort_name = importlib.import_module(module).get_ep_name()
        except Exception as error:  # its code may raise anything
            if key == plugin_name:
                raise _not_started(Provider(plugin_name, ""), first_line(error)) from error
        else:
            if key in (plugin_name, _key(ort_name)):
                return add_row(plugin_name, ort_name, module)
    choices = dict.fromkeys(("auto", *PROVIDERS, *installed_providers()))
    raise InputError(f"Unknown provider {name!r}. {suggestion(name, choices)}", field="provider")


def name_of(name: str) -> str:
    """Return our name for a provider. A plugin is imported only if nothing else can tell."""
    if row := _row_of(name):
        return row.name
    return _key(name) if _key(name) in installed_providers() else find_provider(name).name


def installed_providers() -> list[str]:
    """Return the installed providers' names, in the table or not. No plugin is loaded."""
    rows = [name for name, row in PROVIDERS.items() if is_installed(row)]
    return list(dict.fromkeys([*rows, *map(_key, _unknown_built_ins()), *_unknown_plugins()]))


def is_installed(provider: Provider) -> bool:
    is_listed = provider.ort_name in onnxruntime().get_available_providers()
    return is_listed or bool(provider.plugin and importlib.util.find_spec(provider.plugin))


def is_automatic(provider: Provider, for_qdq: bool = False) -> bool:
    """Return whether `auto` tries a provider. A software adapter is slower than the CPU."""
    if provider.name not in AUTO_ORDER or not is_installed(provider):
        return False
    if not provider.is_gpu:  # OpenVINO's lead comes from bf16, and from its kernels for QDQ
        return for_qdq or machine.has_bf16()
    if not provider.plugin:
        return True
    return any(found.device.type.name == "GPU" for found in _plugin_devices(provider) or ())


def check_starts(provider: Provider, settings: dict[str, str] | None = None) -> None:
    if not is_installed(provider):
        remedy = provider.how_to_get or f"Run {install_command(provider.extra, installed_wheels())}"
        raise SetupError(
            f"The {provider.name} provider isn't installed. {remedy}.", field="provider"
        )
    try:
        options = onnxruntime().SessionOptions()
        options.enable_mem_pattern = False  # as for every graph; DirectML refuses it
        session = open_session(PROBE_MODEL, provider, options, settings)
        session.run(None, {"x": np.ones(1, np.float32)})
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise _not_started(provider, first_line(error)) from error


def open_session(
    model: str | bytes,
    provider: Provider,
    options: Any,
    settings: dict[str, str] | None = None,
    disabled_optimizers: Collection[str] = (),
) -> Any:
    ort = onnxruntime()
    if options.log_severity_level < 0:  # not set
        options.log_severity_level = 4  # failures reach us as exceptions
    if provider.optimises:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # onnxruntime-rocm is too old to tell where nodes run.
    can_log = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
    if logs_nodes := can_log and model is not PROBE_MODEL and log.isEnabledFor(logging.DEBUG):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = provider.options | (settings or {})
    if provider.may_miscompute_attention and model is not _ATTENTION_MODEL:
        device_id = settings.get("device_id", "0")
        if (provider.name, device_id) not in _tested:
            _tested[provider.name, device_id] = _attention_options(provider, device_id)
        settings = _tested[provider.name, device_id] | settings
    session = ort.InferenceSession(
        model,
        options,
        providers=_attach(provider, options, settings),
        enable_fallback=False,
        disabled_optimizers=set(disabled_optimizers),
    )
    if provider.ort_name not in session.get_providers():
        raise _not_started(provider, "ONNX Runtime couldn't load it")
    if logs_nodes:
        _log_nodes(session)
    return session


def _attach(
    provider: Provider, options: Any, settings: dict[str, str]
) -> list[tuple[str, dict[str, str]]] | None:
    """Return a session's `providers`. A plugin goes into `options`, and any list would drop it."""
    if (found := _plugin_devices(provider)) is not None:
        if not found:
            raise _not_started(provider, f"its plugin found no {provider.hardware or 'device'}")
        numbered = {str(number): device for number, device in enumerate(found)}
        if (number := settings.pop("device_id", "0")) not in numbered:
            raise SetupError(
                f"The {provider.name} provider has no device_id {number}. "
                f"Choose from: {', '.join(numbered)}."
            )
        options.add_provider_for_devices([numbered[number]], settings)
        return None
    if provider.is_nvidia:
        _preload_cuda()
    if provider.libraries and importlib.util.find_spec(provider.libraries):
        importlib.import_module(provider.libraries)
    providers = [(provider.ort_name, provider.built_in_options | settings)]
    if provider.fallback:
        other = PROVIDERS[provider.fallback]
        same_card = {"device_id": settings.get("device_id", "0")}
        providers.append((other.ort_name, other.options | same_card))
    return providers


def _plugin_devices(provider: Provider) -> list[Any] | None:
    """Return a plugin's devices, or None if no plugin is used. A built-in copy comes first."""
    ort = onnxruntime()
    if not provider.plugin:
        return None
    if provider.ort_name not in ort.get_available_providers():
        try:
            _register(provider.plugin)
        except Exception as error:  # its code may raise anything
            raise _not_started(provider, first_line(error)) from error
    elif not any("library_path" in d.ep_metadata for d in devices(ort, provider.ort_name)):
        return None
    return devices(ort, provider.ort_name, provider.hardware)


@functools.cache
def _register(module: str) -> None:
    """Register a plugin's library, or all of a catalog's, unless the application has done so."""
    ort, plugin = onnxruntime(), importlib.import_module(module)
    if module != WINDOWS_ML:
        if not devices(ort, name := plugin.get_ep_name()):  # QNN's provider takes this name
            ort.register_execution_provider_library(name, plugin.get_library_path())
        return
    catalog = plugin.EpCatalog()
    for entry in catalog.find_all_providers():
        try:
            log.info("Windows ML is preparing %s, and downloads it if need be.", entry.name)
            entry.ensure_ready()
            if entry.library_path and not devices(ort, entry.name):
                ort.register_execution_provider_library(entry.name, entry.library_path)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            log.warning("Windows ML can't provide %s: %s.", entry.name, first_line(error))


def _resolve_catalog(catalog: Provider) -> Provider:
    """Return the row that a catalog stands for on this machine, under the catalog's name."""
    _plugin_devices(catalog)  # registers all that it has
    rows = [PROVIDERS[name] for name in catalog.candidates]
    usable = (row for row in rows if devices(onnxruntime(), row.ort_name, row.hardware))
    row = next(usable, rows[-1])
    log.info("%s runs %s here.", catalog.name, row.name)
    kept = ("name", "extra", "how_to_get", "plugin", "precisions")
    return dataclasses.replace(row, **{name: getattr(catalog, name) for name in kept})


def _attention_options(provider: Provider, device_id: str) -> dict[str, str]:
    """Return options that move attention to the CPU, if the adapter gets it wrong.

    On lavapipe it is off by several percent, once the keys outnumber a subgroup.
    """
    options = onnxruntime().SessionOptions()
    session = open_session(_ATTENTION_MODEL, provider, options, {"device_id": device_id})
    x = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    (actual,) = session.run(None, {"x": x[None]})
    scores = np.exp(x @ x.T / 4)
    if np.allclose(actual[0], scores / scores.sum(1, keepdims=True) @ x, atol=1e-3):
        return {}
    log.warning(
        "This WebGPU adapter gets fused attention wrong, so attention runs on the CPU. "
        "To keep it on the adapter, export with --target portable."
    )
    names = map(ATTENTION_NODE.format, range(_MAX_ATTENTION_NODES))
    return {"forceCpuNodeNames": "\n".join(names)}


def _row_of(name: str) -> Provider | None:
    rows = (row for row in PROVIDERS.values() if _key(name) in map(_key, (row.name, row.ort_name)))
    return next(rows, None) if _key(name) else None


def _key(name: object) -> str:
    return re.sub(r"[-_ ]|executionprovider$", "", str(name).lower())


def _unknown_built_ins() -> list[str]:
    known = {_REMOTE, *(row.ort_name for row in PROVIDERS.values())}
    return [name for name in onnxruntime().get_available_providers() if name not in known]


def _unknown_plugins() -> dict[str, str]:
    """Return the modules that are named like plugins and have no row, without importing them."""
    modules = {module.name for module in pkgutil.iter_modules()}
    unknown = sorted(modules - {row.plugin for row in PROVIDERS.values()})
    plugins = (module for module in unknown if module.startswith(_PLUGIN_PREFIX))
    return {_key(module.removeprefix(_PLUGIN_PREFIX)): module for module in plugins}


def _log_nodes(session: Any) -> None:
    nodes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for subgraph in session.get_provider_graph_assignment_info():
        nodes[subgraph.ep_name].update(node.op_type for node in subgraph.get_nodes())
    totals = {name: counts.total() for name, counts in nodes.items()}
    log.debug("Nodes on each provider: %s", totals, extra={"nodes": dict(nodes)})


def _not_started(provider: Provider, reason: str) -> SetupError:
    return SetupError(
        f"The {provider.name} provider didn't start: {reason}. {provider.remedy}, "
        f"or use {option('provider', 'cpu')}.",
        field="provider",
    )


@functools.cache
def _preload_cuda() -> None:
    # Without torch nothing else loads the CUDA wheels' libraries. This prints its failures.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime().preload_dlls()
    if printed.getvalue():
        log.warning("%s", printed.getvalue().strip())
