"""Generating images from an export, on ONNX Runtime alone."""

from ortdiffusion.request import Request
from ortdiffusion.runtime.capabilities import Capabilities
from ortdiffusion.runtime.generation.adapter_cache import named_files
from ortdiffusion.runtime.library import AddOnInfo, ModelInfo, add_on_info, list_add_ons, model_info
from ortdiffusion.runtime.packing import pack_model
from ortdiffusion.runtime.pipeline import Pipeline, Stream
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.settings import Settings
from ortdiffusion.runtime.upscaling import Upscaled, upscale

__all__ = [
    "AddOnInfo",
    "Capabilities",
    "ModelInfo",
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
