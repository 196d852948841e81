"""Generation from an export folder. Nothing here imports torch, transformers, diffusers or onnx."""

from ortdiffusion.runtime.pipeline import Pipeline
from ortdiffusion.runtime.request import Request
from ortdiffusion.runtime.results import Result, Step

__all__ = ["Pipeline", "Request", "Result", "Step"]
