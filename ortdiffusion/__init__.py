"""Diffusion models on ONNX Runtime, without PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING

from ortdiffusion.errors import OrtDiffusionError
from ortdiffusion.version import __version__ as __version__

if TYPE_CHECKING:
    from ortdiffusion.request import Request
    from ortdiffusion.runtime.capabilities import Capabilities
    from ortdiffusion.runtime.library import (
        AddOnInfo,
        ModelInfo,
        add_on_info,
        list_add_ons,
        model_info,
    )
    from ortdiffusion.runtime.library.adapter_files import named_files
    from ortdiffusion.runtime.packing import pack_model
    from ortdiffusion.runtime.pipeline import Pipeline, Stream
    from ortdiffusion.runtime.results import Result, Step
    from ortdiffusion.runtime.settings import Settings
    from ortdiffusion.runtime.upscaling import Upscaled, upscale

__all__ = [
    "AddOnInfo",
    "Capabilities",
    "ModelInfo",
    "OrtDiffusionError",
    "Pipeline",
    "Request",
    "Result",
    "Settings",
    "Step",
    "Stream",
    "Upscaled",
    "add_on_info",
    "list_add_ons",
    "model_info",
    "named_files",
    "pack_model",
    "upscale",
]
# The modules of `runtime` that have those names.
_HOMES = ("pipeline", "library", "library.adapter_files", "settings", "upscaling", "packing")

# ONNX Runtime reads this once, as it is imported, and onnxslim imports it too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # Late, so that `--help` doesn't wait for numpy.
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"ortdiffusion.runtime.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
