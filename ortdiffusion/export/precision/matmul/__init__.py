"""Reduced precision for large transformers: their products shrink, and all else stays fp32."""

from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.precision.matmul.cuda import CudaInt4Layers, CudaInt8Layers
from ortdiffusion.export.precision.matmul.floats import BFloat16Layers, Float16Layers
from ortdiffusion.export.precision.matmul.integers import Int4Layers, Int8Layers

LAYERS: dict[str, type[Layers]] = {
    "fp32": Layers,
    "fp16": Float16Layers,
    "bf16": BFloat16Layers,
    "int8": Int8Layers,
    "int4": Int4Layers,
}
CUDA_LAYERS = LAYERS | {"int8": CudaInt8Layers, "int4": CudaInt4Layers}
