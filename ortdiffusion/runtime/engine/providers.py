"""What is known of each execution provider, and which graphs it can run."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ortdiffusion.errors import install_command
from ortdiffusion.manifest import PRECISIONS, Part, is_qdq

WINDOWS_ML = "windowsml"  # not a plugin, but a catalog of those that suit the machine
_PREFERRED = ("NPU", "GPU", "CPU")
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
    may_miscompute_attention: bool = False  # so each of its devices is tested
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
        if target == "cuda" and self.name != "cuda":
            return False
        if only is not None:
            return self.name in only
        return is_qdq(precision, target) or precision in ("auto", *self.precisions)


# A compiler takes standard operators and static shapes, and may choose its own precision.
_compiler = partial(Provider, rounds=True, variant="unfused", static_shapes=True)
_qnn = partial(
    _compiler,
    ort_name="QNNExecutionProvider",
    extra="qnn",
    remedy="It needs a Snapdragon processor and its driver",
    plugin="onnxruntime_qnn",
)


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
    _qnn("qnn", options={"backend_type": "htp"}),
    _qnn("qnn-gpu", options={"backend_type": "gpu"}, hardware="GPU"),
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        "webgpu",
        remedy="It needs a graphics adapter with a Vulkan, Direct3D 12 or Metal driver",
        plugin="onnxruntime_ep_webgpu",
        precisions=_WITH_QUANTISED,
        may_miscompute_attention=True,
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
        if all(
            row.can_run(p.needed_precision, p.target, p.providers.get(p.precision)) for p in parts
        )
    ]


def devices(ort: Any, name: str, hardware: str | None = None) -> list[Any]:
    """Return a provider's devices, accelerators first. An unregistered plugin has none."""
    found = [device for device in ort.get_ep_devices() if device.ep_name == name]
    found = [device for device in found if hardware in (None, device.device.type.name)]
    return sorted(found, key=lambda device: _PREFERRED.index(device.device.type.name))
