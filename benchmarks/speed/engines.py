"""The engines under test. Each runs in a process of its own, and imports only what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.speed import intel, intel_klein, ours, plain, sdcpp, stock
from benchmarks.speed.job import Draw, Job

_SD, _UNETS, _Z_IMAGE, _KLEIN = ("sd",), ("sd", "sdxl"), ("z-image",), ("flux2",)
_ALL = _UNETS + _Z_IMAGE + _KLEIN


@dataclass(frozen=True)
class Engine:
    open: Callable[[Job], Draw]
    families: tuple[str, ...]
    bits: int  # of most of its arithmetic, where the CPU has bf16
    prepare: Callable[[Job], None] | None = None
    provider: str | None = None  # if it is ours
    on_gpu: bool = False
    step_families: tuple[str, ...] = ()  # of which it runs only the steps
    is_fast: bool = False  # its steps differ, so a few can't stand for the rest
    is_slow: bool = False  # so far behind that a few steps always stand for the rest


def _ours(
    precision: str,
    bits: int,
    families: tuple[str, ...],
    provider: str = "cpu",
    fast: bool = False,
    kernels: bool = True,
) -> Engine:
    opener = partial(ours.open_pipeline, precision, provider, fast, kernels)
    prepare = partial(ours.export, precision)
    return Engine(opener, families, bits, prepare, provider, provider == "cuda", is_fast=fast)


def _openvino(precision: str, bits: int) -> Engine:
    opener, of_steps = partial(intel.open_graphs, precision), _UNETS if precision == "int8" else ()
    return Engine(opener, _SD, bits, intel.convert, step_families=of_steps)


_ON_GPU = partial(stock.open_pipeline, "float16", on_gpu=True)
# Those that are compared most closely are neighbours, since a shared machine's speed drifts.
ENGINES = {
    "ours-fp32": _ours("fp32", 32, _UNETS),
    "openvino-fp32": _openvino("fp32", 32),
    "ours-int8-fast": _ours("int8", 8, _SD, fast=True),
    "ours-int8": _ours("int8", 8, _ALL),
    "openvino-int8": _openvino("int8", 8),
    **{
        f"openvino-dynamic-{group}": Engine(
            partial(intel_klein.open_graph, group), (), 8, intel_klein.convert, step_families=_KLEIN
        )
        for group in (32, 128)  # its default, and a faster one
    },
    "ours-int8-plain": _ours("int8", 8, _SD + _KLEIN, kernels=False),
    "ours-int8-openvino": _ours("int8", 8, _SD, "openvino"),
    "ours-fp32-openvino": _ours("fp32", 16, _SD, "openvino"),
    "ours-bf16": _ours("bf16", 16, _ALL),
    "openvino-bf16": _openvino("bf16", 16),
    "diffusers-bf16": Engine(partial(stock.open_pipeline, "bfloat16"), _ALL, 16, stock.encode),
    "ours-int4": _ours("int4", 4, _Z_IMAGE + _KLEIN),
    "sd.cpp-f16": Engine(sdcpp.open_model, _SD, 16, is_slow=True),
    "sd.cpp-q8": Engine(sdcpp.open_model, _Z_IMAGE, 8, sdcpp.convert, is_slow=True),
    "plain-export": Engine(plain.open_graphs, _SD, 32, plain.export, is_slow=True),
    "diffusers-fp32": Engine(
        partial(stock.open_pipeline, "float32"), _ALL, 32, stock.encode, is_slow=True
    ),
    "ours-cuda": _ours("fp16", 16, _UNETS, "cuda"),
    "diffusers-fp16": Engine(_ON_GPU, _UNETS, 16, on_gpu=True),
    "diffusers-compiled": Engine(partial(_ON_GPU, compiled=True), _UNETS, 16, on_gpu=True),
}
