"""Diffusion models on ONNX Runtime, without PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING

from ortdiffusion.errors import OrtDiffusionError
from ortdiffusion.version import __version__ as __version__

if TYPE_CHECKING:
    from ortdiffusion.runtime import (
        AddOnInfo,
        Capabilities,
        ModelInfo,
        Pipeline,
        Request,
        Result,
        Settings,
        Step,
        Stream,
        Upscaled,
        add_on_info,
        list_add_ons,
        model_info,
        named_files,
        pack_model,
        upscale,
    )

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

# ONNX Runtime reads this once, as it is imported, and onnxslim imports it too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # Late, so that `--help` doesn't wait for numpy.
    if name in __all__:
        return getattr(importlib.import_module("ortdiffusion.runtime"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
