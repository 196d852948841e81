"""What is known of each execution provider, and which graphs it can run."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ortdiffusion.errors import install_command
from ortdiffusion.manifest import ATTENTION_NODE, PRECISIONS, Part, is_qdq

log = logging.getLogger(__name__)

WINDOWS_ML = "windowsml"  # not a plugin, but a catalog of those that suit the machine
_PREFERRED = ("NPU", "GPU", "CPU")
# A serialised model: y = MultiHeadAttention(x, x, x), with one head and x of [1, 64, 16].
_ATTENTION_MODEL = bytes.fromhex(
    "08073a780a410a01780a01780a017812017922124d756c746948656164417474656e74696f6e2a100a096e756d"
    "5f68656164731801a001023a0d636f6d2e6d6963726f736f66741201705a170a017812120a100801120c0a0208"
    "010a0208400a02081062170a017912120a100801120c0a0208010a0208400a02081042040a00100e42110a0d63"
    "6f6d2e6d6963726f736f66741001"
)
_MAX_ATTENTION_NODES = 500  # SDXL's UNet has 140, and an option holds 8,192 characters
# Elsewhere a bf16 graph doesn't load, and MatMulNBits falls back to the CPU.
_FLOATS = ("fp32", "fp16")
_WITH_QUANTISED = (*_FLOATS, "int8", "int4")


@dataclass(frozen=True)
class Provider:
    """A row of the table of providers."""

    name: str
    ort_name: str

    # How it is installed.
    extra: str = ""  # the extra of ortdiffusion that installs it
    how_to_get: str = ""  # what to tell the user, if no extra has it
    remedy: str = "Check its driver and libraries"  # what to tell the user if it doesn't start
    plugin: str | None = None  # the module that has it, unless ONNX Runtime's wheel does
    hardware: str | None = None  # which of a plugin's devices to take: CPU, GPU or NPU
    candidates: tuple[str, ...] = ()  # it stands for the first of these providers that has a device
    is_nvidia: bool = False
    libraries: str | None = None  # a module that loads its libraries when imported

    # What it runs.
    is_gpu: bool = True  # or another device that has its own copy of the weights
    precisions: tuple[str, ...] = _FLOATS
    rounds: bool = False  # it may compute an fp32 graph in fewer bits
    variant: str | None = None  # the variant of each graph that it runs, if the export has it
    takes_shared_bias: bool = True  # in fused attention: one bias for all heads
    contrib_operators: tuple[str, ...] = ()  # it knows these only in ONNX Runtime's domain
    static_shapes: bool = False  # a graph is loaded for the shapes of its inputs
    static_int8: bool = False  # so is a calibrated int8 graph, unless it is 8-bit QDQ
    fallback: str | None = None  # the provider that takes the nodes which it can't
    fallback_precisions: tuple[str, ...] = ()  # in these, the fallback gets nearly all the work

    # How it runs.
    options: dict[str, str] = field(default_factory=dict)
    built_in_options: dict[str, str] = field(default_factory=dict)  # not for its plugin
    cache_options: dict[str, str] = field(default_factory=dict)  # "{}" stands for the folder
    # Options that depend on a test of the device. It is given a function that opens a model.
    tested_options: Callable[[Callable[[bytes], Any]], dict[str, str]] | None = None
    optimises: bool = False  # it does so itself, and wouldn't know ONNX Runtime's fused nodes
    device: str | None = None  # where IO binding keeps values between graphs
    capture: str | None = None  # the option that records a graph's kernels, to replay them

    @property
    def compiles(self) -> bool:
        return self.variant == "unfused" or self.static_shapes

    def fixes_shapes(self, part: Part) -> bool:
        is_calibrated = part.int8_share is not None or part.activation_bits == 16
        is_wanted = self.static_int8 and is_calibrated and part.activation_bits != 8
        return self.static_shapes or is_wanted

    def variant_for(self, part: Part) -> str | None:
        return "unfused" if part.has_attention_bias and not self.takes_shared_bias else self.variant

    def can_run(self, precision: str, target: str, only: Collection[str] | None = None) -> bool:
        """Return whether a graph runs here. `only` names the providers with its operators."""
        if only is not None and self.name not in only:
            return False
        if is_qdq(precision, target):  # which is standard ONNX
            return True
        return precision in ("auto", *self.precisions) and (target != "cuda" or self.name == "cuda")


# A compiler takes standard operators and static shapes, and may choose its own precision.
_compiler = partial(Provider, rounds=True, variant="unfused", static_shapes=True)


def _attention_options(open_model: Callable[[bytes], Any]) -> dict[str, str]:
    """Return options that move attention to the CPU, if the adapter gets it wrong.

    On lavapipe it is off by several percent, once the keys outnumber a subgroup.
    """
    x = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    (actual,) = open_model(_ATTENTION_MODEL).run(None, {"x": x[None]})
    scores = np.exp(x @ x.T / 4)
    if np.allclose(actual[0], scores / scores.sum(1, keepdims=True) @ x, atol=1e-3):
        return {}
    log.warning(
        "This WebGPU adapter gets fused attention wrong, so attention runs on the CPU. "
        "To keep it on the adapter, export with --target portable."
    )
    names = map(ATTENTION_NODE.format, range(_MAX_ATTENTION_NODES))
    return {"forceCpuNodeNames": "\n".join(names)}


def _openvino(name: str, hardware: str, options: dict[str, str], **more: Any) -> Provider:
    more.setdefault("remedy", f"It needs an Intel {hardware} and its driver")
    return Provider(
        name,
        "OpenVINOExecutionProvider",
        "openvino",
        plugin="onnxruntime_ep_openvino",
        hardware=hardware,
        rounds=True,
        variant="unfused",
        built_in_options={"device_type": hardware, **options},
        optimises=True,
        # With open shapes, int8 is a tenth slower, and 2025.4 is far off in 16-bit QDQ.
        static_int8=True,
        **more,
    )


def _qnn(name: str, backend: str, **more: Any) -> Provider:
    return _compiler(
        name,
        "QNNExecutionProvider",
        "qnn",
        remedy="It needs a Snapdragon processor and its driver",
        plugin="onnxruntime_qnn",
        options={"backend_type": backend},
        **more,
    )


_ROWS = (
    Provider(
        "cpu",
        "CPUExecutionProvider",
        "cpu",
        is_gpu=False,
        precisions=_WITH_QUANTISED,
        variant="cpu",
    ),
    Provider(
        "cuda",
        "CUDAExecutionProvider",
        "gpu",
        remedy=(
            "It needs NVIDIA's driver, CUDA and cuDNN 9. For the last two, run "
            + install_command("gpu")
        ),
        is_nvidia=True,
        precisions=PRECISIONS,
        variant="cuda",
        options={"use_tf32": "0"},  # TF32 would round fp32 graphs to ten bits
        device="cuda",
        capture="enable_cuda_graph",
    ),
    _compiler(
        "tensorrt",
        "TensorrtExecutionProvider",
        "gpu",
        remedy=(
            "It needs all that cuda does, and TensorRT 10, not 11. Run `pip install "
            '"tensorrt-cu13<11"` (cu12 for a CUDA 12 wheel, such as onnxruntime-gpu 1.26)'
        ),
        is_nvidia=True,
        libraries="tensorrt_libs",
        precisions=PRECISIONS,
        fallback="cuda",
        fallback_precisions=("int8", "int4"),  # it has no MatMulNBits
        cache_options={
            "trt_engine_cache_enable": "True",
            "trt_timing_cache_enable": "True",
            "trt_engine_cache_path": "{}",
        },
        device="cuda",
    ),
    _compiler(
        "tensorrt-rtx",
        "NvTensorRTRTXExecutionProvider",
        "tensorrt-rtx",
        remedy="It needs an RTX 30 card or a later one, and a driver for CUDA 13",
        plugin="onnxruntime_ep_nv_tensorrt_rtx",
        is_nvidia=True,
        cache_options={"nv_runtime_cache_path": "{}"},
    ),
    Provider(
        "migraphx",
        "MIGraphXExecutionProvider",
        how_to_get=(
            "Remove the present ONNX Runtime with `pip uninstall onnxruntime`, then run "
            "`pip install onnxruntime-migraphx`, in the version that AMD built for your ROCm"
        ),
        remedy="It needs an AMD card, and the ROCm and MIGraphX that its wheel was built for",
        variant="unfused",
        static_shapes=True,
        cache_options={"migraphx_model_cache_dir": "{}"},
    ),
    Provider(
        "rocm",
        "ROCMExecutionProvider",
        how_to_get="Its wheel, onnxruntime-rocm, ended at 1.22. Use migraphx, which took its place",
        remedy="It needs an AMD card, and the ROCm that its wheel was built for",
    ),
    _openvino(
        "openvino",
        "CPU",
        {},
        remedy=(
            "The plugin takes only Intel's CPUs. For another, run "
            + install_command("openvino", ["onnxruntime", "onnxruntime-ep-openvino"])
        ),
        is_gpu=False,
        precisions=_WITH_QUANTISED,
    ),
    # By default the GPU computes everything in fp16, even what the export keeps in fp32.
    _openvino("openvino-gpu", "GPU", {"precision": "ACCURACY"}, precisions=_WITH_QUANTISED),
    _openvino("openvino-npu", "NPU", {}, static_shapes=True),
    _qnn("qnn", "htp"),
    _qnn("qnn-gpu", "gpu", hardware="GPU"),
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        "webgpu",
        remedy="It needs a graphics adapter with a Vulkan, Direct3D 12 or Metal driver",
        plugin="onnxruntime_ep_webgpu",
        precisions=_WITH_QUANTISED,
        tested_options=_attention_options,
        device="webgpu",
    ),
    Provider(
        "directml",
        "DmlExecutionProvider",
        "directml",
        remedy="It needs a graphics adapter with a Direct3D 12 driver",
        precisions=_WITH_QUANTISED,
        takes_shared_bias=False,
        contrib_operators=("Gelu",),
        static_shapes=True,
    ),
    Provider(
        "windowsml",
        "",
        "windowsml",
        plugin=WINDOWS_ML,
        candidates=("tensorrt-rtx", "migraphx", "openvino-gpu", "qnn", "directml"),
    ),
    _compiler(
        "coreml",
        "CoreMLExecutionProvider",
        how_to_get=f"It exists only on macOS. There, run {install_command('cpu')}",
        options={"ModelFormat": "MLProgram"},
        cache_options={"ModelCacheDirectory": "{}"},
    ),
)
PROVIDERS = {row.name: row for row in _ROWS}
# The others compile for minutes, so they run only when asked for.
AUTO_ORDER = ("cuda", "rocm", "directml", "openvino", "webgpu")


def add_row(name: str, ort_name: str, plugin: str | None = None) -> Provider:
    """Add a row for an unknown provider, which is treated as a compiler, and return it."""
    return PROVIDERS.setdefault(name, _compiler(name, ort_name, plugin=plugin, is_gpu=False))


def providers_for(parts: Collection[Part]) -> list[str]:
    """Return the names of the providers that can run all of these parts."""
    return [
        name
        for name, row in PROVIDERS.items()
        if all(row.can_run(p.precision, p.target, p.providers.get(p.precision)) for p in parts)
    ]


def devices(ort: Any, name: str, hardware: str | None = None) -> list[Any]:
    """Return a provider's devices, accelerators first. An unregistered plugin has none."""
    found = [device for device in ort.get_ep_devices() if device.ep_name == name]
    found = [device for device in found if hardware in (None, device.device.type.name)]
    return sorted(found, key=lambda device: _PREFERRED.index(device.device.type.name))
