"""The versions and hardware that a bug report needs."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ortdiffusion import __version__
from ortdiffusion.errors import install_command, size_text
from ortdiffusion.export.libraries import LIBRARIES
from ortdiffusion.runtime import catalog
from ortdiffusion.runtime.providers import selection
from ortdiffusion.runtime.providers.host import free_host_memory, usable_threads

_PROVIDER_PACKAGES = re.compile(
    r"onnxruntime|windowsml|openvino|tensorrt|nvidia.(cudnn|cuda.runtime)", re.IGNORECASE
)


def describe() -> Iterator[tuple[str, str]]:
    python = f"Python {platform.python_version()}"
    yield "ortdiffusion", f"{__version__}, {python}, {platform.platform()}"
    yield "Processor", f"{_processor()}, {usable_threads() or os.cpu_count()} threads"
    for card in _nvidia_cards():
        yield "NVIDIA card", card
    yield "Free memory", size_text(free_host_memory())
    yield "Models", f"{len(catalog.local_exports())} exported"
    try:
        yield "Export", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in LIBRARIES)
    except importlib.metadata.PackageNotFoundError:
        yield "Export", f"not installed; run {install_command('export')}"
    packages = (each.metadata for each in importlib.metadata.distributions())
    versions = {f"{each['Name']} {each['Version']}" for each in packages}
    yield "Packages", ", ".join(sorted(filter(_PROVIDER_PACKAGES.match, versions))) or "none"
    yield "ONNX Runtime", selection.onnxruntime().__version__
    is_off = os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
    yield "Telemetry", "off" if is_off else "on, by your setting"


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def _nvidia_cards() -> list[str]:
    fields = "name,memory.total,driver_version"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        printed = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [re.sub(r", ([\d.]+)$", r", driver \1", line) for line in printed.strip().splitlines()]
