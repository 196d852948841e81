"""Providers that come as packages of their own, and are registered before use."""

import functools
import importlib
import importlib.util
import logging
import pkgutil
from typing import Any

from ortdiffusion.errors import first_line

log = logging.getLogger(__name__)

PREFIX = "onnxruntime_ep_"  # of a plugin's module, by ONNX Runtime's convention
WINDOWS_ML = "windowsml"  # not a plugin, but a catalog of those that suit the machine
_PREFERRED = ("NPU", "GPU", "CPU")


def is_installed(module: str | None) -> bool:
    return module is not None and importlib.util.find_spec(module) is not None


def installed() -> list[str]:
    """Return the modules that are named like plugins, without importing them."""
    return sorted({each.name for each in pkgutil.iter_modules() if each.name.startswith(PREFIX)})


def ort_name(module: str) -> str:
    return str(importlib.import_module(module).get_ep_name())


def devices(ort: Any, name: str, hardware: str | None = None) -> list[Any]:
    """Return a provider's devices, accelerators first. An unregistered plugin has none."""
    found = [each for each in ort.get_ep_devices() if each.ep_name == name]
    found = [each for each in found if hardware in (None, each.device.type.name)]
    return sorted(found, key=lambda each: _PREFERRED.index(each.device.type.name))


def is_registered(ort: Any, name: str) -> bool:
    return any("library_path" in each.ep_metadata for each in devices(ort, name))


@functools.cache
def register(ort: Any, module: str) -> None:
    plugin = importlib.import_module(module)
    if module == WINDOWS_ML:
        _register_catalog(ort, plugin.EpCatalog())
    elif not devices(ort, plugin.get_ep_name()):  # or else the application has registered it
        # QNN names its provider after the registration.
        ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())


def _register_catalog(ort: Any, catalog: Any) -> None:
    for entry in catalog.find_all_providers():
        try:
            log.info("Windows ML is preparing %s, and downloads it if need be.", entry.name)
            entry.ensure_ready()
            if entry.library_path and not devices(ort, entry.name):
                ort.register_execution_provider_library(entry.name, entry.library_path)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            log.warning("Windows ML can't provide %s: %s.", entry.name, first_line(error))
