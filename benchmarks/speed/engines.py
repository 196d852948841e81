"""The engines under test. Each runs in a process of its own, and imports only what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.speed import ours, plain, stock
from benchmarks.speed.job import Draw, Job

_SD, _UNETS, _Z_IMAGE = ("sd",), ("sd", "sdxl"), ("z-image",)


@dataclass(frozen=True)
class Engine:
    open: Callable[[Job], Draw]
    families: tuple[str, ...]
    prepare: Callable[[Job], None] | None = None
    is_ours: bool = False
    on_gpu: bool = False
    is_uneven: bool = False  # its steps differ, so a few can't stand for the rest


def _ours(
    precision: str, families: tuple[str, ...], provider: str = "cpu", fast: bool = False
) -> Engine:
    opener = partial(ours.open_pipeline, precision, provider, fast)
    prepare = partial(ours.export, precision)
    return Engine(opener, families, prepare, True, provider == "cuda", fast)


_ON_GPU = partial(stock.open_pipeline, "float16", on_gpu=True)
ENGINES = {
    "ours-fp32": _ours("fp32", _UNETS),
    "plain-export": Engine(plain.open_on_onnxruntime, _SD, plain.export),
    "ours-int8": _ours("int8", _UNETS + _Z_IMAGE),
    "openvino": Engine(plain.open_on_openvino, _SD, plain.export),
    "ours-int8-fast": _ours("int8", _SD, fast=True),
    "diffusers-fp32": Engine(partial(stock.open_pipeline, "float32"), _UNETS),
    "ours-openvino": _ours("fp32", _SD, "openvino"),
    "ours-int4": _ours("int4", _Z_IMAGE),
    "diffusers-bf16": Engine(partial(stock.open_pipeline, "bfloat16"), _UNETS + _Z_IMAGE),
    "ours-cuda": _ours("fp16", _UNETS, "cuda"),
    "diffusers-fp16": Engine(_ON_GPU, _UNETS, on_gpu=True),
    "diffusers-compiled": Engine(partial(_ON_GPU, compiled=True), _UNETS, on_gpu=True),
}
