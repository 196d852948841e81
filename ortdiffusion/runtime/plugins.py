"""Providers that come as packages of their own, and are registered before use."""

import functools
import importlib
import importlib.util
from typing import Any


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def devices(ort: Any, module: str) -> list[Any]:
    plugin = importlib.import_module(module)
    if all(device.ep_name != plugin.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(module, plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
